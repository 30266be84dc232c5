"""Small blocks that a stream has finished with, kept for its next allocations of the same sizes.

The pool's allocation and free cost as much as a small kernel. A spare is as good as memory freed on its stream:
all its uses come before that stream's later work.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpurt.runtime.streams import Stream

MOST_BYTES, MOST_BLOCKS = 4 << 20, 16


class Spares:
    """A destructor may call in at any moment, so there is no lock: whoever removes a block from the list owns it.

    The stream is passed in, since a reference to it would keep it alive.
    """

    __slots__ = ("_blocks", "_closed")

    def __init__(self) -> None:
        self._blocks: list[tuple[int, int]] = []  # sizes and addresses, oldest first
        self._closed = False

    def take(self, nbytes: int) -> int | None:
        for block in reversed(self._blocks):  # the latest is the likeliest to be in the cache
            if block[0] == nbytes:
                try:
                    self._blocks.remove(block)
                except ValueError:  # another thread took it
                    continue
                return block[1]
        return None

    def keep(self, stream: Stream, ptr: int, nbytes: int) -> None:
        """``stream`` is plain, and already follows every use of the block."""
        self._blocks.append((nbytes, ptr))
        if self._closed:  # since the caller looked
            self.give_back(stream)
        elif len(self._blocks) > MOST_BLOCKS and (oldest := self._take_oldest()):
            stream.device._driver.free(oldest, stream._handle)

    def give_back(self, stream: Stream) -> None:
        """Free them all on the side stream, which works even if ``stream`` is capturing or closed."""
        if taken := list(iter(self._take_oldest, None)):
            side = stream.device._side_stream
            side._follow(stream)
            for ptr in taken:
                stream.device._driver.free(ptr, side.handle)

    def close(self, stream: Stream) -> None:
        self._closed = True
        self.give_back(stream)

    def _take_oldest(self) -> int | None:
        with contextlib.suppress(IndexError):
            return self._blocks.pop(0)[1]
        return None
