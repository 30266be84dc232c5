"""Array, the public face of a View."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpurt import dtypes, layout
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints
from gpurt.runtime.arrays import copies, exporting, importing, views
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core import captures, current, devices
from gpurt.runtime.core.current import StreamLike
from gpurt.runtime.core.devices import Device, DeviceLike
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.stream_state import StreamState


def _of_view(name: str) -> Any:
    return property(operator.attrgetter(f"internal.{name}"), doc=f"The array's {name.partition('.')[0]}.")


class Array:
    """A strided view of memory on one ``device``. Get one from ``asarray``, ``empty``, ``zeros`` or an op.

    ``shape``, ``dtype``, ``ndim``, ``size``, ``itemsize``, ``nbytes`` and ``strides``, which are in bytes, mean what
    they do in NumPy. Indexing with integers, slices, None and ``...`` gives a view. An Array has no arithmetic. Other
    frameworks take it without a copy, through DLPack or ``__cuda_array_interface__``.
    """

    __slots__ = ("__weakref__", "internal")

    device: Device = _of_view("device")
    shape: Ints = _of_view("shape")
    strides: Ints = _of_view("strides")
    dtype: np.dtype[Any] = _of_view("dtype.numpy")
    itemsize: int = _of_view("itemsize")
    ndim: int = _of_view("ndim")
    size: int = _of_view("size")
    nbytes: int = _of_view("nbytes")

    def __init__(self, view: View) -> None:
        self.internal = view

    @property
    def ptr(self) -> int:
        """The address of the element at index zero. It raises ValueError if the array's buffer is closed."""
        self.internal.memory.check_open()
        return self.internal.address

    @property
    def T(self) -> Array:  # noqa: N802
        """The view with the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Array:  # noqa: N802
        """The view with the last two axes swapped. It raises ValueError if there are fewer than two."""
        return Array(self.internal.mT)

    def transpose(self, *axes: int | Sequence[int]) -> Array:
        """Return a view with the axes in this order, or reversed if none are given.

        It raises ValueError unless ``axes`` is a permutation of the array's axes.
        """
        given = _unpacked(axes, "axes") if axes else tuple(reversed(range(self.ndim)))
        if sorted(axis + self.ndim * (axis < 0) for axis in given) != list(range(self.ndim)):
            raise ValueError(f"axes {given} are not a permutation of the axes of shape {self.shape}")
        return Array(self.internal.transpose(given))

    def reshape(self, *shape: int | Sequence[int]) -> Array:
        """Return the same elements, in C order, in a new shape: a view if the strides allow it, and otherwise a copy.

        One extent may be -1, and is then inferred. It raises ValueError if the number of elements differs.
        """
        view, target = self.internal, layout.infer_shape(_unpacked(shape, "shape"), self.shape)
        return Array(view.reshaped(target) or _clone(view, view.dtype, None).reshape(*target))

    def view(self, dtype: DTypeLike) -> Array:
        """Return a view of the same bytes as another type. A type of another size changes the last axis's extent.

        That raises ValueError unless the last axis is contiguous, and each row starts and ends on a multiple of the new
        size.
        """
        view, element = self.internal, dtypes.resolve(dtype)
        if (size := element.itemsize) != view.itemsize:
            refusal = f"cannot view {view.dtype} of shape {view.shape} and strides {view.strides} as {element}"
            if not view.ndim or (view.shape[-1] > 1 and view.size and view.strides[-1] != view.itemsize):
                raise ValueError(f"{refusal}: that needs a contiguous last axis")
            columns, spare_bytes = divmod(view.shape[-1] * view.itemsize, size)
            outer = [stride * (extent > 1) for extent, stride in zip(view.shape[:-1], view.strides, strict=False)]
            if spare_bytes or any(offset % size for offset in (view.address, *outer)):
                raise ValueError(f"{refusal}: each row must start and end on a multiple of {size} bytes")
            strides = (stride - stride % size for stride in view.strides[:-1])
            view = view.strided((*view.shape[:-1], columns), (*strides, size))
        return Array(view.reinterpret(element))

    def __getitem__(self, key: Any) -> Array:
        return Array(self.internal[key])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an Array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("an Array has no truth value; test a.numpy() or a.size")

    def astype(self, dtype: DTypeLike, *, stream: StreamLike = None) -> Array:
        """Return a dense copy in ``dtype``, converted on the device, with the axes in the same memory order.

        Conversions to a floating type round to nearest even, and do not saturate.
        """
        return Array(_clone(self.internal, dtypes.resolve(dtype), stream, layout.memory_order(self.strides)))

    def copy_from(self, src: Any, stream: StreamLike = None) -> None:
        """Overwrite this array with ``src``, which is broadcast to its shape and converted to its type.

        ``src`` is an array on any device, a list or a number. It raises ValueError if ``src`` does not broadcast, or if
        this array is read-only.
        """
        target = importing.view(self, "the target")
        target.check_writable("the target of copy_from")
        source = _as_view(src, "src", target.dtype)
        where = source.device if self.device.internal.is_host and not source.device.internal.is_host else self.device
        operands = [each.memory for each in (target, source) if each.device is where]
        copies.copy(target, source, current.resolve(stream, where, operands))
        target.memory.note_write()

    def numpy(self) -> np.ndarray[Any, Any]:
        """Wait for the work that writes this array, and return a NumPy copy of it, or a view if it is pinned."""
        return self.__array__() if self.internal.memory.pinned else copies.to_numpy(importing.view(self, "this"))

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if exporting.is_on_host(self.internal):
            exporting.wait_for(self.internal)
            captures.refuse_pending([self.internal.memory])
            return np.array(exporting.host_view(self.internal), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot reach NumPy without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.dlpack_device(self.internal)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or tuple(dl_device) != exporting.ON_HOST:
                raise BufferError(f"this array is on {self.device}; move it with gpurt.asarray(x, device=...) first")
            return exporting.to_dlpack(importing.view(self.numpy(), "the copy"), None, max_version, is_copy=True)
        # Most consumers cannot hold negative strides, and PyTorch aborts the process on them.
        if (is_reversed := any(stride < 0 for stride in self.strides)) and copy is False:
            raise BufferError("an array with negative strides is exported only as a copy")
        exported = self.astype(self.internal.dtype) if copy or is_reversed else self
        return exporting.to_dlpack(exported.internal, stream, max_version, is_copy=exported is not self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exporting.to_cuda_array_interface(self.internal)

    def __repr__(self) -> str:
        return repr(self.internal)


def _unpacked(values: tuple[Any, ...], what: str) -> Ints:
    return layout.as_ints(values[0] if len(values) == 1 else values, what)


def _clone(source: View, dtype: DType, stream: StreamLike, order: Sequence[int] | None = None) -> View:
    source.memory.check_open()
    return copies.clone(source, dtype, current.resolve(stream, source.device, [source.memory]), order, "an array")


def _as_view(x: Any, what: str, dtype: DType | None) -> View:
    """Like ``importing.view``, but it takes lists and scalars too."""
    if not importing.is_array(x):
        x = np.asarray(x, dtype.numpy if dtype and dtype.kind in "iu" else None)  # NumPy checks the range.
    return importing.view(x, what, dtype)


def over(memory: Memory, shape: int | Iterable[int], dtype: DTypeLike) -> Array:
    """The start of the memory as an array in C order."""
    memory.check_open()
    extents, element = layout.as_shape(shape), dtypes.resolve(dtype)
    view = View(memory, memory.address, extents, layout.dense_strides(extents, element.itemsize), element)
    if view.nbytes > memory.nbytes:
        raise ValueError(f"{extents} of {element} needs {view.nbytes} bytes, but the buffer has {memory.nbytes}")
    return Array(view)


def _new(shape: int | Iterable[int], dtype: DTypeLike, device: DeviceLike) -> tuple[View, StreamState]:
    extents, element = layout.as_shape(shape), dtypes.resolve(dtype)
    stream = current.resolve(None, devices.device(device))
    return views.new(stream, extents, element, purpose="an array"), stream


def empty(shape: int | Iterable[int], dtype: DTypeLike, device: DeviceLike = None) -> Array:
    """Return an uninitialised array in C order, on ``gpurt.device(device)``.

    It raises TypeError for a type that gpurt lacks, ValueError for a negative extent, and OutOfMemoryError if the array
    does not fit.
    """
    return Array(_new(shape, dtype, device)[0])


def zeros(shape: int | Iterable[int], dtype: DTypeLike, device: DeviceLike = None) -> Array:
    """Return an array of zeros in C order, on ``gpurt.device(device)``. It raises what ``empty`` does."""
    return Array(views.clear(*_new(shape, dtype, device)))


def asarray(x: Any, dtype: DTypeLike = None, device: DeviceLike = None) -> Array:
    """Return ``x`` as an Array: a view of its memory, unless another ``dtype`` or ``device`` calls for a copy.

    ``x`` is anything that has DLPack or ``__cuda_array_interface__``, or that NumPy can read. Without ``device`` it
    stays where it is, which is ``cpu`` for a list or a NumPy array. A copy keeps the memory order of the axes. It
    raises TypeError for a type that gpurt lacks.
    """
    wanted = None if dtype is None else dtypes.resolve(dtype)
    source = _as_view(x, "x", wanted)
    where = source.device if device is None else devices.device(device)
    if where is source.device and wanted in (None, source.dtype):
        return x if isinstance(x, Array) else Array(source)
    stream = current.resolve(None, where, [source.memory] if where is source.device else [])
    order = layout.memory_order(source.strides)
    target = Array(views.new(stream, source.shape, wanted or source.dtype, order, "an array"))
    target.copy_from(Array(source))
    return target
