"""Orders each use of memory after the uses on other streams that it conflicts with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gpurt.errors import UnsupportedError
from gpurt.runtime.core import captures
from gpurt.runtime.core.events import Event

if TYPE_CHECKING:
    from gpurt.runtime.core.memory import Memory
    from gpurt.runtime.core.stream_state import StreamState

_MANY_READERS = 32
_NONE: frozenset[StreamState] = frozenset()


class Usage:
    """The streams that may still be using some memory. While there is only one, ordering costs nothing."""

    __slots__ = ("guests", "is_internal", "readers", "writer")

    def __init__(self, writer: StreamState | None = None, is_internal: bool = False) -> None:
        self.writer = writer
        self.is_internal = is_internal  # code, a plan or an uploaded number, which users cannot know to keep alive
        self.readers: set[StreamState] = set()  # since the last write, and all ordered after it
        self.guests: frozenset[StreamState] = _NONE  # where a framework may use it without telling us

    def read_on(self, stream: StreamState) -> None:
        if stream is self.writer or stream in self.readers:
            return
        if self.writer:
            stream.follow(self.writer)
        if len(self.readers) >= _MANY_READERS:  # Long-lived weights must not keep every stream alive.
            self.readers.difference_update([reader for reader in tuple(self.readers) if _is_idle(reader)])
        self.readers.add(stream)

    def write_on(self, stream: StreamState) -> None:
        if self.writer and self.writer is not stream:
            stream.follow(self.writer)
        if self.readers:
            for reader in tuple(self.readers):
                stream.follow(reader)
            self.readers.clear()
        self.writer = stream

    def streams(self) -> list[StreamState]:
        """The streams that use the memory, with the writer first."""
        if self.writer and not self.readers and not self.guests:
            return [self.writer]
        return list(dict.fromkeys(filter(None, (self.writer, *self.readers, *self.guests))))

    def marks(self) -> list[Event]:
        return [mark for stream in self.streams() if (mark := stream.mark())]


class _Untracked(Usage):
    """The usage of memory that only one stream ever touches, and so needs no ordering."""

    def write_on(self, stream: StreamState) -> None:
        pass

    read_on = write_on


UNTRACKED = _Untracked()


def _is_idle(stream: StreamState) -> bool:
    mark = stream.mark()
    return mark is None or mark.query()


def is_settled(stream: StreamState, reads: Sequence[Memory], writes: Sequence[Memory]) -> bool:
    """Whether work needs no ordering after other streams' work, as when a stream goes on with the same memory."""
    for memory in writes:
        usage = memory.usage
        if (
            usage.writer is not stream
            or usage.readers
            or ((usage.guests or memory.framework) and _is_away(memory, stream))
        ):
            return False
    for memory in reads:
        usage = memory.usage
        if usage.writer is not stream and stream not in usage.readers:
            return False
        if (usage.guests or memory.framework) and _is_away(memory, stream):
            return False
    return True


def _is_away(memory: Memory, stream: StreamState) -> bool:
    """Whether a framework may be using the memory on another stream."""
    if memory.framework and memory.framework.current_stream(stream.device) is not stream:
        return True
    return not memory.usage.guests <= {stream}


def run_away(stream: StreamState, home: StreamState, owners: Any, work: Callable[[], None]) -> None:
    """Run work on tensors whose framework is on the stream ``home``. Neither stream is capturing."""
    driver = stream.driver
    driver.wait(stream.handle, before := driver.record(home.handle, False))
    driver.destroy_event(before)
    try:
        work()
    finally:
        after = Event(stream, timed=False)
        driver.wait(home.handle, after.handle)
        if stream.transient:
            stream.latest = after
        stream.device.internal.retire(owners, [after])


class Ordered:
    """Wraps the submission of work that reads and writes this memory on ``stream``.

    Without ``runs``, nothing is submitted: the memory only passes to or from another library on that stream.
    """

    __slots__ = ("_capturing", "_others", "_reads", "_runs", "_stream", "_writes")

    def __init__(
        self, stream: StreamState, reads: Sequence[Memory] = (), writes: Sequence[Memory] = (), runs: bool = True
    ) -> None:
        self._stream, self._reads, self._writes, self._runs = stream, reads, writes, runs
        self._others: set[StreamState] = set()  # where a framework uses the same memory without telling us

    def __enter__(self) -> None:
        stream, others, used = self._stream, self._others, (*self._reads, *self._writes)
        self._capturing = capturing = stream.capture is not None or stream.is_capturing()
        if capturing:
            captures.record(stream, used, self._writes if self._runs else ())
        elif captures.PENDING_WRITES and self._runs:
            captures.refuse_pending(used)
        if stream.capture:
            stream.capture.use(stream, self._reads, self._writes)
            return
        framework = None
        for memory in used:
            if memory.usage.guests:
                others.update(guest for guest in memory.usage.guests if guest is not stream and guest.is_plain())
            if memory.framework and memory.framework is not framework:
                framework = memory.framework
                if (home := framework.current_stream(stream.device)) is not stream:
                    if not capturing and home.in_foreign_capture():
                        raise UnsupportedError(
                            "the operands' framework is capturing a graph; run on its current stream"
                        )
                    others.add(home)
        for other in others:
            other.catch_up()
            stream.follow(other)
        for memory in self._reads:
            memory.usage.read_on(stream)
        for memory in self._writes:
            memory.usage.write_on(stream)

    def __exit__(self, *exception: object) -> None:
        stream = self._stream
        stream.catch_up()
        if not self._others:
            return
        # The framework knows nothing of this stream: it would read, overwrite or reuse the memory at once.
        mark = stream.mark()
        for other in self._others:
            if mark and not self._capturing:  # Then no other is capturing either.
                other.driver.wait(other.handle, mark.handle)
            else:
                other.follow(stream)
        if mark and (owners := [memory.owner for memory in (*self._reads, *self._writes) if memory.framework]):
            stream.device.internal.retire(owners, [mark])
