"""Array, a strided view of a Buffer, and the functions that make one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpurt import dtypes, layout
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints
from gpurt.runtime import buffers, copies, devices, dlpack, exporting, importing, streams

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.devices import Device, DeviceLike
    from gpurt.runtime.streams import Stream, StreamLike


class Array:
    """A strided view of memory on one device. ``strides`` are in bytes."""

    __slots__ = ("__weakref__", "_buffer", "_ptr", "_type", "_writable", "device", "shape", "strides")

    def __init__(
        self, buffer: Buffer, ptr: int, shape: Ints, strides: Ints, dtype: DType, writable: bool = True
    ) -> None:
        self.device: Device = buffer.device
        self.shape = shape
        self.strides = strides
        self._buffer, self._ptr, self._type, self._writable = buffer, ptr, dtype, writable

    @property
    def ptr(self) -> int:
        """The address of element zero."""
        self._buffer._check_open()
        return self._ptr

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.numpy

    @property
    def itemsize(self) -> int:
        return self._type.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Array:  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> Array:  # noqa: N802
        """The view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, and the shape is {self.shape}")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: int | Sequence[int]) -> Array:
        """The view with its axes in this order, or reversed."""
        given = _unpacked(axes, "axes") if axes else tuple(reversed(range(self.ndim)))
        if sorted(axis + self.ndim * (axis < 0) for axis in given) != list(range(self.ndim)):
            raise ValueError(f"axes {given} are not a permutation of the axes of shape {self.shape}")
        return self._view(tuple(self.shape[axis] for axis in given), tuple(self.strides[axis] for axis in given))

    def reshape(self, *shape: int | Sequence[int]) -> Array:
        """The same elements in C order: a view where the strides allow, and else a copy, as in NumPy."""
        target = layout.infer_shape(_unpacked(shape, "shape"), self.shape)
        strides = layout.reshaped_strides(self.shape, self.strides, self.itemsize, target)
        if strides is None:
            return copies.clone(self, self._type, self._stream(None)).reshape(target)
        return self._view(target, strides)

    def __getitem__(self, key: Any) -> Array:
        offset, shape, strides = layout.index(self.shape, self.strides, key)
        return self._view(shape, strides, offset)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an Array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("an Array has no truth value; test a.numpy() or a.size")

    def astype(self, dtype: DTypeLike, *, stream: StreamLike = None) -> Array:
        """A dense copy in another type, with the axes in the same memory order."""
        return copies.clone(self, dtypes.resolve(dtype), self._stream(stream), layout.memory_order(self.strides))

    def copy_from(self, src: Any, stream: StreamLike = None) -> None:
        """Overwrite this array with ``src``, from any device, broadcast and converted as needed."""
        self._check_writable("the target of copy_from")
        source = _as_array(src, "src", self._type)
        operands = [array._buffer for array in (self, source) if array.device is self.device]
        where = source.device if self.device._is_host and not source.device._is_host else self.device
        copies.copy(
            self, source, streams.resolve(stream, where, operands if where is self.device else [source._buffer])
        )
        self._buffer._note_write()

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host, once the work that fills this array is done. Pinned memory is not copied."""
        if self._buffer.pinned:
            return self.__array__()
        host = np.empty(self.shape, self.dtype)
        stream = self._stream(None)
        stream._refuse_capture("read an array on the host")
        copies.copy(importing.view(host, "the result"), self, stream)
        return host

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if exporting.is_on_host(self):
            exporting.wait_to_read(self)
            return np.array(exporting.host_view(self), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot reach NumPy without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.dlpack_device(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or tuple(dl_device) != (dlpack.HOST, 0):
                raise BufferError(f"this array is on {self.device}; move it with gpurt.asarray(x, device=...) first")
            return exporting.to_dlpack(importing.view(self.numpy(), "the copy"), None, max_version, is_copy=True)
        # Most consumers cannot hold negative strides, and PyTorch aborts the process on them.
        if any(stride < 0 for stride in self.strides) and copy is False:
            raise BufferError("an array with negative strides is exported only as a copy")
        copied = copy or any(stride < 0 for stride in self.strides)
        return exporting.to_dlpack(self.astype(self._type) if copied else self, stream, max_version, copied)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exporting.to_cuda_array_interface(self)

    def __repr__(self) -> str:
        return f"Array({self.shape}, {self._type}, {self.device})"

    def _view(self, shape: Ints, strides: Ints, offset: int = 0) -> Array:
        return Array(self._buffer, self._ptr + offset, shape, strides, self._type, self._writable)

    def _broadcast(self, shape: Ints) -> Array:
        strides = layout.broadcast_strides(self.shape, self.strides, shape)
        assert strides is not None
        return self._view(shape, strides)

    def _reinterpret(self, dtype: DType) -> Array:
        """The same bytes as another type of that size."""
        return Array(self._buffer, self._ptr, self.shape, self.strides, dtype, self._writable)

    def _stream(self, stream: StreamLike) -> Stream:
        return streams.resolve(stream, self.device, [self._buffer])

    def _is_dense(self) -> bool:
        return layout.is_dense(self.shape, self.strides, self.itemsize)

    def _check_writable(self, what: str) -> None:
        if not self._writable:
            raise ValueError(f"{what} is read-only, or is a misaligned or byte-swapped NumPy array")
        if layout.may_repeat(self.shape, self.strides, self.itemsize):
            raise ValueError(f"{what} has elements that share memory: shape {self.shape}, strides {self.strides}")


def _unpacked(values: tuple[Any, ...], what: str) -> Ints:
    return layout.as_ints(values[0] if len(values) == 1 else values, what)


def _as_array(x: Any, what: str, dtype: DType | None) -> Array:
    """Like ``importing.view``, but lists and scalars are welcome too."""
    if not importing.is_array(x):
        x = np.asarray(x, dtype.numpy if dtype and dtype.kind in "iu" else None)  # NumPy checks the range
    return importing.view(x, what, dtype)


def new(
    stream: Stream, shape: Ints, dtype: DType, order: Sequence[int] | None = None, purpose: str = "an array"
) -> Array:
    buffer, ptr = buffers.obtain(stream, math.prod(shape) * dtype.itemsize, purpose)
    return Array(buffer, ptr, shape, layout.dense_strides(shape, dtype.itemsize, order), dtype)


def empty(shape: int | Iterable[int], dtype: DTypeLike, device: DeviceLike = None) -> Array:
    """An uninitialised array in C order, on ``gpurt.device(device)``."""
    extents, element = layout.as_shape(shape), dtypes.resolve(dtype)
    return new(streams.resolve(None, devices.device(device)), extents, element)


def zeros(shape: int | Iterable[int], dtype: DTypeLike, device: DeviceLike = None) -> Array:
    """An array of zeros in C order, on ``gpurt.device(device)``."""
    array = empty(shape, dtype, device)
    buffers.fill(array._stream(None), array._buffer, array.ptr, array.nbytes)
    return array


def asarray(x: Any, dtype: DTypeLike = None, device: DeviceLike = None) -> Array:
    """``x`` as an Array: a view of its memory, unless ``dtype`` or ``device`` calls for a copy.

    ``x`` is anything with DLPack or ``__cuda_array_interface__``, or that NumPy can read. A copy keeps
    the memory order of the axes.
    """
    wanted = None if dtype is None else dtypes.resolve(dtype)
    source = _as_array(x, "x", wanted)
    where = source.device if device is None else devices.device(device)
    if where is source.device and wanted in (None, source._type):
        return source
    stream = source._stream(None) if where is source.device else streams.resolve(None, where)
    target = new(stream, source.shape, wanted or source._type, layout.memory_order(source.strides))
    target.copy_from(source)
    return target
