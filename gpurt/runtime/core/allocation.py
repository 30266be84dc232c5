"""Where memory comes from, and when it may be freed."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from gpurt.errors import OutOfMemoryError, UnsupportedError
from gpurt.runtime.core import block_cache
from gpurt.runtime.core.frameworks import TORCH
from gpurt.runtime.core.memory import Loan, Memory
from gpurt.runtime.core.ordering import Usage
from gpurt.runtime.core.resource import Owned, Resource

if TYPE_CHECKING:
    from gpurt.runtime.core.devices import Device
    from gpurt.runtime.core.stream_state import StreamState

Provider: TypeAlias = "Callable[[StreamState, int], Memory]"


class Redzones(NamedTuple):
    margin: int  # the bytes to add on each side of an allocation
    guard: Callable[[StreamState, Memory, str], Memory]  # paints both margins, and returns what lies between


# What ``gpurt.allocator`` and ``gpurt.redzones`` have set for this thread.
PROVIDER: ContextVar[Provider | None] = ContextVar("gpurt_allocator", default=None)
REDZONES: ContextVar[Redzones | None] = ContextVar("gpurt_redzones", default=None)


@contextlib.contextmanager
def intercepted(provider: Provider | None, redzones: Redzones | None) -> Iterator[None]:
    tokens = PROVIDER.set(provider), REDZONES.set(redzones)
    try:
        yield
    finally:
        PROVIDER.reset(tokens[0])
        REDZONES.reset(tokens[1])


def is_watched() -> bool:
    """Whether the user sees each allocation, so that several must not be merged into one."""
    return PROVIDER.get() not in (None, TORCH.allocate) or REDZONES.get() is not None


def is_pytorchs() -> bool:
    """Whether memory is to come straight from PyTorch's allocator, as it does for gpurt.torch."""
    return PROVIDER.get() == TORCH.allocate and REDZONES.get() is None


def obtain(stream: StreamState, nbytes: int, purpose: str = "scratch", capturing: bool | None = None) -> Memory:
    """Memory for a result or for scratch, from the user's allocator if there is one, and guarded within redzones.

    ``capturing`` says whether the stream is, if the caller has already asked.
    """
    provider, redzones = PROVIDER.get(), REDZONES.get()
    capturing = stream.is_capturing() if capturing is None else capturing
    if not (provider or redzones or capturing):
        if stream.device.internal.retired:
            stream.device.internal.drop_retired()
        size = block_cache.size_class(nbytes)
        if address := stream.blocks.take(stream, size):
            block = _PoolBlock(stream, address, size)
            return Memory(stream.device, address, nbytes, block, block.usage)
    if capturing and not provider and not stream.capture:
        if not (TORCH.is_running() and TORCH.current_stream(stream.device) is stream):
            raise UnsupportedError("this call needs memory in another library's capture; use gpurt.allocator")
        provider = TORCH.allocate  # It then takes from the graph's own pool.
    if redzones:
        nbytes += 2 * redzones.margin
    memory = provider(stream, nbytes) if provider and nbytes else allocate(stream, nbytes, capturing)
    return redzones.guard(stream, memory, purpose) if redzones else memory


def borrow(stream: StreamState, nbytes: int) -> tuple[int, int] | None:
    """The address and size of a cached block, if one will do as scratch outside a capture. It costs no objects.

    The caller uses it on this stream alone, and returns it with ``stream.blocks.keep``.
    """
    if PROVIDER.get() or REDZONES.get() or stream.transient:
        return None
    address = stream.blocks.take(stream, size := block_cache.size_class(nbytes))
    return (address, size) if address else None


def allocate(stream: StreamState, nbytes: int, capturing: bool, pinned: bool = False) -> Memory:
    """Memory of gpurt's own. ``capturing`` says whether the stream is."""
    device = stream.device
    if device.internal.retired:
        device.internal.drop_retired()
    for last_try in (False, True) if nbytes < 2**62 else ():
        try:
            return _pinned(device, nbytes) if pinned else _from_pool(stream, nbytes, capturing)
        except OutOfMemoryError:
            if not last_try:
                reclaim(stream)
    place = "in pinned host memory" if pinned else f"on {device}, which has {device.info.memory_bytes:,} in all"
    raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes {place}")


def reclaim(stream: StreamState) -> None:
    """Let pending frees take effect, and empty the pool."""
    gc.collect()
    if not stream.is_capturing():
        stream.synchronize()
    stream.device.internal.empty_block_caches()
    stream.device.internal.side_stream.synchronize()
    stream.driver.trim()


def _from_pool(stream: StreamState, nbytes: int, capturing: bool) -> Memory:
    # A capture's memory is allocated outside it, so that the address holds for every launch of the graph.
    home = stream.device.internal.side_stream if capturing else stream
    size = block_cache.size_class(nbytes)
    block = _PoolBlock(home, home.blocks.take(home, size) or home.driver.allocate(size, home.handle), size)
    if stream.capture:
        stream.capture.has_allocated = True
    elif capturing:  # Another library will launch its graph without waiting for that stream.
        home.synchronize()
        block.usage.writer = None
    elif home.transient:
        home.catch_up()
    return Memory(stream.device, block.address, nbytes, block, block.usage)


class _PoolBlock(Resource):
    def __init__(self, stream: StreamState, address: int, nbytes: int) -> None:
        self._device, self.address, self._nbytes, self.usage = stream.device, address, nbytes, Usage(stream)
        Resource.__init__(self)

    def _release(self) -> None:
        """Free it on the stream that wrote it, or if that one cannot take a free now, on the side stream."""
        usage, writer = self.usage, self.usage.writer
        if writer and not (usage.readers or usage.guests or self._nbytes > block_cache.MOST_BYTES):
            writer.blocks.keep(writer, self.address, self._nbytes)
            return
        users = usage.streams()
        is_plain = bool(users) and users[0].is_plain()
        last = users[0] if is_plain else self._device.internal.side_stream
        for user in users:
            if user is not last:
                last.follow(user)
        if is_plain and self._nbytes <= block_cache.MOST_BYTES:
            last.blocks.keep(last, self.address, self._nbytes)
        else:
            last.driver.free(self.address, last.handle)


def _pinned(device: Device, nbytes: int) -> Memory:
    driver, usage = device.internal.driver, Usage()
    pages = Owned(driver.allocate_pinned(nbytes or 1), driver.free_pinned)
    memory = Memory(device, pages.handle, nbytes, Loan(device, pages, usage), usage)
    memory.pinned = True
    return memory
