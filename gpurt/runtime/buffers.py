"""Memory: who owns it, where it comes from, and when it may be freed."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from gpurt import dtypes, layout
from gpurt.backends.protocol import Launch
from gpurt.errors import OutOfMemoryError, UnsupportedError
from gpurt.runtime import arrays, frameworks, importing, redzones, spares
from gpurt.runtime.ordering import Usage
from gpurt.runtime.resource import Resource

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.devices import Device
    from gpurt.runtime.frameworks import Framework
    from gpurt.runtime.streams import Stream

Allocator: TypeAlias = "Callable[[int, Stream], Any]"

ALIGNMENT = 16  # what kernels need of outputs and scratch

ALLOCATOR: ContextVar[Allocator | None] = ContextVar("gpurt_allocator", default=None)


class Buffer:
    """A range of memory. It is freed, in stream order, once it and its views are dropped or it is closed."""

    __slots__ = ("__weakref__", "_framework", "_owner", "_ptr", "_usage", "device", "nbytes", "pinned")

    def __init__(
        self, device: Device, ptr: int, nbytes: int, owner: Any, usage: Usage, framework: Framework | None = None
    ) -> None:
        self.device = device
        self.nbytes = nbytes
        self.pinned = False
        self._ptr = ptr
        self._owner = owner  # dropping it frees the memory; None once closed
        self._usage = usage
        self._framework = framework  # the one whose tensor this is

    @property
    def ptr(self) -> int:
        self._check_open()
        return self._ptr

    def view(self, shape: int | Iterable[int], dtype: dtypes.DTypeLike) -> Array:
        """The start of this memory as an array in C order."""
        extents, element = layout.as_shape(shape), dtypes.resolve(dtype)
        array = arrays.Array(self, self.ptr, extents, layout.dense_strides(extents, element.itemsize), element)
        if array.nbytes > self.nbytes:
            raise ValueError(f"{extents} of {element} needs {array.nbytes} bytes, but the buffer has {self.nbytes}")
        return array

    def close(self) -> None:
        """Give the memory up. A graph or an exported tensor that uses it keeps it until it goes too."""
        self._owner = None

    def _part(self, ptr: int, nbytes: int) -> Buffer:
        """Some of the same memory, which stays when this is closed."""
        part = Buffer(self.device, ptr, nbytes, self._owner, self._usage, self._framework)
        part.pinned = self.pinned
        return part

    def _check_open(self) -> None:
        if self._owner is None:
            raise ValueError("this Buffer is closed")
        if type(self._owner) is frameworks.TensorMemory and not self._owner.holds(self._ptr, self.nbytes):
            raise ValueError("the storage of the tensor that this array views has been resized; view the tensor again")

    def _note_write(self) -> None:
        if type(self._owner) is frameworks.TensorMemory:
            frameworks.TORCH.note_write(self._owner.tensor)

    def __repr__(self) -> str:
        return f"Buffer({self.nbytes} bytes, {'pinned for ' * self.pinned}{self.device})"


class Loan(Resource):
    """Holds an object that knows nothing of streams until the work that uses it is done."""

    def __init__(self, device: Device, lent: Any, usage: Usage) -> None:
        self._device, self._lent, self._usage = device, lent, usage
        self._opened()

    def _release(self) -> None:
        self._device._retire(self._lent, self._usage.marks())


class _PinnedMemory(Resource):
    def __init__(self, device: Device, nbytes: int) -> None:
        self._driver = device._driver
        self.ptr = self._driver.allocate_pinned(nbytes)
        self._opened()

    def _release(self) -> None:
        self._driver.free_pinned(self.ptr)


class _PoolMemory(Resource):
    def __init__(self, stream: Stream, nbytes: int, usage: Usage) -> None:
        self._device, self._nbytes, self._usage = stream.device, nbytes, usage
        self.ptr = stream._spares.take(nbytes) or stream.device._driver.allocate(nbytes, stream.handle)
        self._opened()

    def _release(self) -> None:
        users = self._usage.streams()
        plain = bool(users) and users[0]._is_plain()
        last = users[0] if plain else self._device._side_stream
        try:
            for user in users:
                last._follow(user)
        except ValueError:  # another thread has just closed it
            if not plain:
                raise
            self._release()
            return
        if plain and self._nbytes <= spares.MOST_BYTES:
            last._spares.keep(last, self.ptr, self._nbytes)
        else:
            self._device._driver.free(self.ptr, last._handle)


def allocate(stream: Stream, nbytes: int, pinned: bool = False, capturing: bool | None = None) -> Buffer:
    """Memory of gpurt's own. ``capturing`` saves asking the stream again."""
    device = stream.device
    device._drop_retired()
    for last_try in (False, True) if nbytes < 2**62 else ():
        try:
            return _allocate(stream, nbytes, pinned, stream._is_capturing() if capturing is None else capturing)
        except OutOfMemoryError:
            if not last_try:
                _reclaim(stream)
    place = "in pinned host memory" if pinned else f"on {device}, which has {device.info.memory_bytes:,} in all"
    raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes {place}")


def _allocate(stream: Stream, nbytes: int, pinned: bool, capturing: bool) -> Buffer:
    device, usage, size = stream.device, Usage(), max(nbytes, 1)  # an empty buffer has an address too
    if pinned:
        pages = _PinnedMemory(device, size)
        buffer = Buffer(device, pages.ptr, nbytes, Loan(device, pages, usage), usage)
        buffer.pinned = True
        return buffer
    if capturing:
        # Outside the capture, so that the address holds for every launch.
        memory = _PoolMemory(device._side_stream, size, usage)
        device._side_stream.synchronize()
    else:
        memory = _PoolMemory(stream, size, usage)
        stream._catch_up()
        usage.writer = stream
    return Buffer(device, memory.ptr, nbytes, memory, usage)


def _reclaim(stream: Stream) -> None:
    """Let pending frees take effect, and empty the pool."""
    gc.collect()
    if not stream._is_capturing():
        stream.synchronize()
    stream.device._give_back_spares()
    stream.device._side_stream.synchronize()
    stream.device._driver.trim()


@contextlib.contextmanager
def allocator(fn: Allocator) -> Iterator[None]:
    """Within the block, this thread's outputs and scratch come from ``fn(nbytes, stream)``.

    ``fn`` returns a Buffer, or a dense array of any framework, with at least ``nbytes`` on the
    stream's device. gpurt keeps that object for as long as it uses the memory.
    """
    if not callable(fn):
        raise TypeError(f"allocator takes a function of (nbytes, stream), not {type(fn).__name__}")
    with allocating_with(fn):
        yield


@contextlib.contextmanager
def allocating_with(fn: Allocator | None) -> Iterator[None]:
    token = ALLOCATOR.set(fn)
    try:
        yield
    finally:
        ALLOCATOR.reset(token)


def is_intercepted() -> bool:
    """Whether an allocator or redzones want to see every allocation."""
    return ALLOCATOR.get() is not None or redzones.margin() > 0


def allocate_for_user(stream: Stream, nbytes: int, pinned: bool) -> Buffer:
    nbytes, margin = layout.as_int(nbytes, "nbytes"), redzones.margin()
    if nbytes < 0:
        raise ValueError(f"cannot allocate {nbytes} bytes")
    whole = allocate(stream, nbytes + 2 * margin, pinned)
    return redzones.guard(stream, whole, whole.ptr, nbytes, "a buffer") if margin else whole


def obtain(stream: Stream, nbytes: int, purpose: str) -> tuple[Buffer, int]:
    """Memory for an output or for scratch, and its address."""
    if provided := stream._scratch(nbytes):
        return provided, provided._ptr
    margin = redzones.margin()
    buffer, address = _obtain(stream, nbytes + 2 * margin)
    return redzones.guard(stream, buffer, address, nbytes, purpose) if margin else buffer, address + margin


def _obtain(stream: Stream, nbytes: int) -> tuple[Buffer, int]:
    fn, capturing = ALLOCATOR.get(), stream._is_capturing()
    if fn is None and capturing and not stream._graph:
        fn = frameworks.capture_allocator(stream)
        if fn is None:
            raise UnsupportedError("this call needs memory in another library's capture; use gpurt.allocator")
    if fn is None or not nbytes:
        buffer = allocate(stream, nbytes, False, capturing)
        return buffer, buffer._ptr
    if fn == frameworks.TORCH.allocate:  # whose results need no checking
        tensor = fn(nbytes, stream)
        framework = None if stream.device._is_host else frameworks.TORCH
        return Buffer(stream.device, tensor.data_ptr(), nbytes, tensor, Usage(), framework), tensor.data_ptr()
    with allocating_with(None), redzones.unguarded():  # fn may itself call gpurt
        given = fn(nbytes, stream)
    array = given.view(given.nbytes, "uint8") if isinstance(given, Buffer) else importing.view(given, "the allocation")
    if array.device is not stream.device or array.nbytes < nbytes or array.ptr % ALIGNMENT or not array._is_dense():
        raise ValueError(
            f"the allocator must return {nbytes} dense bytes on {stream.device}, aligned to {ALIGNMENT}, "
            f"but gave {array} at {array.ptr:#x}"
        )
    array._check_writable("the allocation")
    return array._buffer, array.ptr


def fill(stream: Stream, buffer: Buffer, address: int, nbytes: int, byte: int = 0) -> None:
    driver = stream.device._driver

    def work(handle: int, arguments: bytearray) -> Launch:
        return lambda: driver.fill(int.from_bytes(arguments, "little"), byte, nbytes, handle)

    stream._submit(work, address.to_bytes(8, "little"), [], [buffer])
