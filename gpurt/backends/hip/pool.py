"""Stream-ordered memory on plain hipMalloc and hipFree.

HIP's own pool gives a freed block at once to the stream that allocated it, even while the stream that freed it still
uses it. Here each idle block has an event from its free, and its next user always comes after that event.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from gpurt.backends.protocol import POOL_SHARE, Driver
from gpurt.errors import OutOfMemoryError

_SMALLEST_STEP = 512


class _IdleBlock(NamedTuple):
    address: int
    stream: int  # the one that freed it
    event: int  # after its last use


def _size_class(nbytes: int) -> int:
    """Round up to one of eight sizes in each doubling, so that similar requests share their blocks."""
    step = max(_SMALLEST_STEP, 1 << nbytes.bit_length() >> 4)
    return -(-nbytes // step) * step


class Pool:
    """A destructor may call in at any moment, so there is no lock: whoever pops an idle block owns it and its event."""

    def __init__(self, driver: Driver, hip_malloc: Callable[[int], int], hip_free: Callable[[int], None]) -> None:
        self._driver, self._hip_malloc, self._hip_free = driver, hip_malloc, hip_free
        self._most_idle_bytes = driver.info.memory_bytes // POOL_SHARE
        self._used: dict[int, int] = {}  # sizes, by address
        self._idle: dict[int, dict[int, _IdleBlock]] = {}  # by size, and then by the serial number of the free
        self._serials = itertools.count()
        self._capturing: set[int] = set()

    @property
    def used_bytes(self) -> int:
        return sum(self._used.copy().values())

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())

    def allocate(self, nbytes: int, stream: int) -> int:
        # A block that is too large to keep gains nothing from being rounded up.
        size = nbytes if nbytes > self._most_idle_bytes else _size_class(nbytes)
        if block := self._take(size, stream):
            # Equal handles need not be the same stream: HIP reuses them, and one stands for each thread's own stream.
            self._driver.wait(stream, block.event)
            self._driver.destroy_event(block.event)
            address = block.address
        else:
            try:
                address = self._hip_malloc(size)
            except OutOfMemoryError:
                self.trim()
                address = self._hip_malloc(size := nbytes)
        self._used[address] = size
        return address

    def free(self, address: int, stream: int) -> None:
        block = _IdleBlock(address, stream, self._driver.record(stream, timed=False))
        self._idle.setdefault(self._used.pop(address), {})[next(self._serials)] = block
        self._evict_excess()

    def trim(self) -> None:
        """Give every idle block back. It does so in a capture too, where the allocation would otherwise fail."""
        self._evict(0)

    def capture_began(self, stream: int) -> None:
        self._capturing.add(stream)

    def capture_ended(self, stream: int) -> None:
        self._capturing.discard(stream)
        self._evict_excess()

    def _take(self, size: int, stream: int) -> _IdleBlock | None:
        """Take the latest block that ``stream`` freed, or else the oldest whose event has passed."""
        blocks = self._idle.get(size, {})
        oldest_first = sorted(blocks.copy().items())
        for serial, block in reversed(oldest_first):
            if block.stream == stream and blocks.pop(serial, None) is block:
                return block
        busy = set()  # A stream's events pass in order, so one query answers for its later blocks too.
        for serial, block in oldest_first:
            if block.stream not in busy and blocks.pop(serial, None) is block:
                if self._driver.has_passed(block.event):
                    return block
                blocks[serial] = block
                busy.add(block.stream)
        return None

    def _evict_excess(self) -> None:
        """hipFree waits for the whole device, so this is put off until the captures have ended."""
        if not self._capturing and self.idle_bytes > self._most_idle_bytes:
            self._evict(self._most_idle_bytes)

    def _evict(self, kept_bytes: int) -> None:
        """Free blocks until at most ``kept_bytes`` are idle: first those too large to keep, and then the oldest."""
        order = sorted(
            (size <= kept_bytes, serial, size) for size, blocks in self._idle.copy().items() for serial in blocks.copy()
        )
        for _, serial, size in order:
            if self.idle_bytes <= kept_bytes:
                return
            if block := self._idle[size].pop(serial, None):
                self._driver.destroy_event(block.event)
                self._hip_free(block.address)
