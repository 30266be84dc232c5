"""The launches of one call, prepared once and then played on other addresses."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from gpurt import layout, settings
from gpurt.backends.protocol import Launch, LibraryWork, Work
from gpurt.errors import GpurtError
from gpurt.runtime import buffers, scratch
from gpurt.runtime.rehearsals import ALIGNMENT, Rehearsal, UnrecordableError, moved_words
from gpurt.runtime.streams import Stream

_CALLS_BEFORE_LOOKING = 3
_KEPT_SCRATCH_BYTES = 4 << 20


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
        kept = 0
        if 0 < self.scratch_bytes <= _KEPT_SCRATCH_BYTES and not buffers.is_intercepted():
            # Allocating and freeing would cost as much as two launches.
            kept = layout.round_up(scratch.lasting(stream, "tapes", _KEPT_SCRATCH_BYTES), ALIGNMENT)
            self.scratch_bytes = 0
        if [len(step[1]) for step in first.steps] != [len(step[1]) for step in second.steps]:
            raise UnrecordableError("its launches differ from call to call")
        for (work, arguments), (_, shifted) in zip(first.steps, second.steps, strict=True):
            memory = bytearray(arguments)
            can_look = isinstance(work, LibraryWork) and hasattr(stream.device._driver, "kernel_within")
            self._launches.append(
                _LibraryCall(work, stream, memory).launch if can_look else work(stream.handle, memory)
            )
            for start in moved_words(arguments, shifted):
                word = memoryview(memory)[start : start + 8].cast("Q")
                slot, offset = first.locate(word[0])
                if kept and slot == len(first.addresses):
                    word[0] = kept + offset
                else:
                    self._patches.append((word, slot, offset))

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
