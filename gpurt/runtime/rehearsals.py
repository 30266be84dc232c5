"""Runs a call's host code on placeholders, and notes the work that it would submit.

Host code may depend on an address only through its alignment. So when a call is rehearsed twice, at different
addresses, the words of its arguments that move with them are addresses, and all else stays.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NoReturn

from gpurt import layout
from gpurt.backends.protocol import Step, Work
from gpurt.errors import GpurtError
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.ordering import Usage
from gpurt.runtime.streams import Stream

ALIGNMENT = 256  # the most that any library looks for

_MOST_STEPS = 64

# Each array gets a slot that is larger than any memory, with its address in the middle. Scratch gets the last.
_SLOT_BYTES, _SLOTS = 1 << 40, 32
_BASE = _SLOT_BYTES * _SLOTS
_SHIFT = _BASE + 0x55_5555_5500  # to the second rehearsal: it changes each byte of an address but the lowest
_SHIFTED_BYTE = (_SHIFT.bit_length() - 1) // 8


class UnrecordableError(GpurtError):
    pass


class _Untouchable(Usage):
    def read_on(self, stream: Stream) -> NoReturn:
        raise UnrecordableError("it reaches its operands other than by launches")

    write_on = read_on


class Rehearsal(Stream):
    """Stands in for a stream, and notes its work. It has no handle, so nothing can run on it."""

    def __init__(self, real: Stream, number: int) -> None:
        super().__init__(real.device, real._handle)
        self._kept, self._base, self._transient = real._kept, _BASE + number * _SHIFT, True
        self.steps: list[Step] = []
        self.addresses: list[int] = []  # of the placeholders
        self._spans: list[tuple[int, int]] = []
        # Two placeholders, and the distances between which they would overlap.
        self.overlaps: list[tuple[int, int, int, int]] = []
        self.scratch_bytes = 0
        self._blocks: weakref.WeakKeyDictionary[Buffer, tuple[int, int]] = weakref.WeakKeyDictionary()

    @property
    def handle(self) -> NoReturn:
        raise UnrecordableError("it uses the stream other than by launches")

    def placeholder(self, like: Array, is_result: bool = False) -> Array:
        """For the next of the addresses that the tape will be played on."""
        address = self._address(len(self.addresses)) + like._ptr % ALIGNMENT
        low, high = layout.span(like.shape, like.strides, like.itemsize)
        if is_result:
            self.overlaps += [
                (len(self.addresses), other, first - high, last - low)
                for other, (first, last) in enumerate(self._spans)
            ]
        self.addresses.append(address)
        self._spans.append((low, high))
        if len(self.addresses) == _SLOTS or 2 * max(-low, high) >= _SLOT_BYTES:
            raise UnrecordableError("its operands are too many or too large")
        memory = self._memory(address + low, high - low)
        return Array(memory, address, like.shape, like.strides, like._type, like._writable)

    def _scratch(self, nbytes: int) -> Buffer:
        """The first gap that fits, among the blocks that are still in use."""
        start, size = 0, layout.round_up(max(nbytes, 1), ALIGNMENT)
        for taken, end in sorted(self._blocks.values()):
            if taken - start >= size:
                break
            start = end
        buffer = self._memory(self._address(_SLOTS - 1) + start, nbytes)
        self._blocks[buffer], self.scratch_bytes = (start, start + size), max(self.scratch_bytes, start + size)
        return buffer

    def _submit(self, work: Work, arguments: bytes, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        if not all(type(buffer._usage) is _Untouchable for buffer in (*reads, *writes)):
            raise UnrecordableError("it uses memory other than its operands and its scratch")
        if len(self.steps) == _MOST_STEPS:
            raise UnrecordableError("it has too many launches")
        self.steps.append((work, arguments))

    def locate(self, address: int) -> tuple[int, int]:
        """The placeholder that it goes with, and its offset from that. Scratch counts as one after the last."""
        slot = min((address - self._base) // _SLOT_BYTES, len(self.addresses))
        return slot, address - [*self.addresses, self._address(_SLOTS - 1)][slot]

    def _address(self, slot: int) -> int:
        return self._base + slot * _SLOT_BYTES + _SLOT_BYTES // 2

    def _memory(self, address: int, nbytes: int) -> Buffer:
        return Buffer(self.device, address, nbytes, True, _Untouchable())

    def _is_capturing(self) -> bool:
        return False

    def _release(self) -> None:
        """What it keeps is the real stream's."""


def moved_words(first: bytes, second: bytes) -> list[int]:
    """Where the addresses start. Any other difference, such as a count of calls, cannot be played."""
    starts, changes = [], int.from_bytes(first, "little") ^ int.from_bytes(second, "little")
    while changes:
        start = (changes.bit_length() - 1) // 8 - _SHIFTED_BYTE
        before, after = (int.from_bytes(each[start : start + 8], "little") for each in (first, second))
        if start < 0 or after - before != _SHIFT or before // _BASE != 1:
            raise UnrecordableError("its arguments differ from call to call")
        starts.append(start)
        changes &= (1 << 8 * start) - 1
    return starts
