"""Small blocks that a stream has finished with, kept for its next allocations of similar sizes.

The pool's allocation and free cost as much as a small kernel. A cached block is as good as memory freed on its stream:
all its uses come before that stream's later work.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpurt.runtime.core.stream_state import StreamState

MOST_BYTES, MOST_BLOCKS = 4 << 20, 16


def size_class(nbytes: int) -> int:
    """The bytes to allocate. Small sizes are rounded up by at most a quarter, so that similar calls share blocks."""
    if nbytes <= 512 or nbytes > MOST_BYTES:
        return nbytes if nbytes > 512 else 512
    step = (nbytes - 1).bit_length() - 3
    return -(-nbytes >> step) << step


class BlockCache:
    """A destructor may call in at any moment, so there is no lock: whoever removes a block from the list owns it.

    The stream is passed in, since a reference to it would keep it alive.
    """

    __slots__ = ("_blocks", "_closed")

    def __init__(self) -> None:
        self._blocks: list[tuple[int, int]] = []  # sizes and addresses, oldest first
        self._closed = False

    def take(self, stream: StreamState, nbytes: int) -> int | None:
        for block in reversed(self._blocks):  # The latest is the likeliest to be in the GPU's cache.
            if block[0] == nbytes:
                try:
                    self._blocks.remove(block)
                except ValueError:  # Another thread took it.
                    continue
                if stream.transient and (latest := stream.latest):  # Its handle may now mean another stream.
                    stream.driver.wait(stream.handle, latest.handle)
                return block[1]
        return None

    def keep(self, stream: StreamState, ptr: int, nbytes: int) -> None:
        """``stream`` already follows every use of the block."""
        self._blocks.append((nbytes, ptr))
        if len(self._blocks) <= MOST_BLOCKS and not self._closed:
            return
        if not stream.is_plain():
            self.give_back(stream)
        elif oldest := self._take_oldest():
            stream.driver.free(oldest, stream.handle)

    def give_back(self, stream: StreamState) -> None:
        """Free them all on the side stream, which works even if ``stream`` is capturing or closed."""
        if taken := list(iter(self._take_oldest, None)):
            side = stream.device.internal.side_stream
            side.follow(stream)
            for ptr in taken:
                stream.driver.free(ptr, side.handle)

    def close(self, stream: StreamState) -> None:
        self._closed = True
        self.give_back(stream)

    def _take_oldest(self) -> int | None:
        with contextlib.suppress(IndexError):
            return self._blocks.pop(0)[1]
        return None
