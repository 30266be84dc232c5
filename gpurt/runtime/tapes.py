"""The launches of one call, prepared once and then played on other addresses.

Host code may depend on an address only through its alignment. So a call is rehearsed twice, on placeholders at
different addresses, and the words of its launches' arguments that moved with them are the ones to patch.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from gpurt import layout, settings
from gpurt.backends.protocol import Launch, LibraryWork, Step, Work
from gpurt.errors import GpurtError
from gpurt.runtime import buffers
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.ordering import Usage
from gpurt.runtime.streams import Stream

ALIGNMENT = 256  # the most that any library looks for

_MOST_STEPS = 64
_CALLS_BEFORE_LOOKING = 3
_KEPT_SCRATCH_BYTES = 4 << 20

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
        self.overlaps: list[tuple[int, int, int, int]] = []  # two of them, and the distances between which they would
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
        return Array(
            self._memory(address + low, high - low), address, like.shape, like.strides, like._type, like._writable
        )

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

    def _address(self, slot: int) -> int:
        return self._base + slot * _SLOT_BYTES + _SLOT_BYTES // 2

    def _memory(self, address: int, nbytes: int) -> Buffer:
        return Buffer(self.device, address, nbytes, True, _Untouchable())

    def _is_capturing(self) -> bool:
        return False

    def _release(self) -> None:
        """What it keeps is the real stream's."""


class Tape:
    """``call`` makes its placeholders, and does its work, on the Rehearsal that it is given."""

    def __init__(self, stream: Stream, call: Callable[[Rehearsal], object]) -> None:
        first, second = Rehearsal(stream, 0), Rehearsal(stream, 1)
        call(first)
        call(second)
        self.scratch_bytes = first.scratch_bytes and first.scratch_bytes + ALIGNMENT
        self._lock, self._overlaps = stream._exclusive, first.overlaps
        self._addresses: list[int] = []  # that the arguments now hold
        self._launches = []
        self._patches: list[tuple[memoryview, int, int]] = []  # a word, the address it follows, and its offset
        bases, kept = [*first.addresses, first._address(_SLOTS - 1)], 0
        if 0 < self.scratch_bytes <= _KEPT_SCRATCH_BYTES and not buffers.is_intercepted():
            self.scratch_bytes, kept = 0, _kept_scratch(stream)
        if [len(step[1]) for step in first.steps] != [len(step[1]) for step in second.steps]:
            raise UnrecordableError("its launches differ from call to call")
        for (work, arguments), (_, shifted) in zip(first.steps, second.steps, strict=True):
            memory = bytearray(arguments)
            can_look = isinstance(work, LibraryWork) and hasattr(stream.device._driver, "kernel_within")
            self._launches.append(
                _LibraryCall(work, stream, memory).launch if can_look else work(stream.handle, memory)
            )
            for start in _moved_words(arguments, shifted):
                word = memoryview(memory)[start : start + 8].cast("Q")
                slot = min((word[0] - _BASE) // _SLOT_BYTES, len(first.addresses))
                if kept and slot == len(first.addresses):
                    word[0] += kept - bases[slot]
                else:
                    self._patches.append((word, slot, word[0] - bases[slot]))

    def play(self, addresses: list[int]) -> bool:
        """Addresses with the placeholders' alignments, and then an aligned one within ``scratch_bytes``, if any.

        If a result might overlap another array, nothing runs and it returns False.
        """
        with self._lock:
            if addresses != self._addresses:
                for first, second, low, high in self._overlaps:
                    if low < addresses[first] - addresses[second] < high:
                        return False
                self._addresses = []  # in case of an interrupt
                for word, slot, offset in self._patches:
                    word[0] = addresses[slot] + offset
                self._addresses = addresses
            for launch in self._launches:
                launch()
        return True


def _kept_scratch(stream: Stream) -> int:
    """Allocating and freeing would cost as much as two launches."""
    if "tapes" not in stream._kept:
        buffer = buffers.allocate(stream, _KEPT_SCRATCH_BYTES)
        buffer._usage.writer = None  # the stream frees it, and a reference back would keep the stream alive
        stream._kept.setdefault("tapes", buffer)
    return layout.round_up(stream._kept["tapes"].ptr, ALIGNMENT)


class _LibraryCall:
    """A library's host code takes twice as long as its launch. So for addresses that recur, its launch is kept.

    That launch's arguments are opaque, and cannot be patched: their padding can hold parts of stale addresses.
    """

    def __init__(self, work: Work, stream: Stream, memory: bytearray) -> None:
        self._work, self._memory, self._call = work, memory, work(stream.handle, memory)
        self._driver: Any = stream.device._driver
        self._handle, self._known = stream.handle, stream._library_launches
        self._name = object()

    def launch(self) -> None:
        found = self._known.get(key := (self._name, bytes(self._memory)), 0)
        if type(found) is not int:
            found()
            return
        self._call()
        self._known[key] = found + 1 if found + 1 < _CALLS_BEFORE_LOOKING else self._look()

    def _look(self) -> Launch | int:
        if threading.active_count() > 1:  # it takes a capture, during which another's wait for the device would fail
            return 0
        try:
            work, arguments = self._driver.kernel_within(self._work, bytes(self._memory))
        except GpurtError as error:
            settings.log().debug("a tape calls the library, and not its kernel: %s", error)
            return self._call
        kept: Launch = work(self._handle, bytearray(arguments))
        return kept


def _moved_words(first: bytes, second: bytes) -> list[int]:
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
