"""Orders each use of memory after the uses on other streams that it conflicts with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpurt.errors import UnsupportedError
from gpurt.runtime import captures

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.streams import Event, Stream

_MANY_READERS = 32
_NONE: frozenset[Stream] = frozenset()


class Usage:
    """The streams that may still be using some memory. While there is one, ordering costs nothing."""

    __slots__ = ("guests", "is_internal", "readers", "writer")

    def __init__(self, writer: Stream | None = None, is_internal: bool = False) -> None:
        self.writer = writer
        self.is_internal = is_internal  # code, a plan or an uploaded number, which users cannot know to keep alive
        self.readers: set[Stream] = set()  # since the last write, and all ordered after it
        self.guests: frozenset[Stream] = _NONE  # where a framework may use it without telling us

    def read_on(self, stream: Stream) -> None:
        if stream is self.writer or stream in self.readers:
            return
        if self.writer:
            stream._follow(self.writer)
        if len(self.readers) >= _MANY_READERS:  # long-lived weights must not keep every stream alive
            self.readers.difference_update([reader for reader in tuple(self.readers) if _is_idle(reader)])
        self.readers.add(stream)

    def write_on(self, stream: Stream) -> None:
        if self.writer and self.writer is not stream:
            stream._follow(self.writer)
        if self.readers:
            for reader in tuple(self.readers):
                stream._follow(reader)
            self.readers.clear()
        self.writer = stream

    def streams(self) -> list[Stream]:
        """All of them, the writer first."""
        if self.writer and not self.readers and not self.guests:
            return [self.writer]
        return list(dict.fromkeys(filter(None, (self.writer, *self.readers, *self.guests))))

    def marks(self) -> list[Event]:
        return [mark for stream in self.streams() if (mark := stream._mark())]


def _is_idle(stream: Stream) -> bool:
    mark = stream._mark()
    return mark is None or mark.query()


def is_settled(stream: Stream, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> bool:
    """Whether ``Ordered`` would have nothing to do, as when a stream goes on with the same memory."""
    for buffer in reads:
        usage = buffer._usage
        if buffer._framework or usage.guests or not (usage.writer is stream or stream in usage.readers):
            return False
    for buffer in writes:
        usage = buffer._usage
        if buffer._framework or usage.guests or usage.writer is not stream or usage.readers:
            return False
    return not (stream._graph or stream._transient)


class Ordered:
    """Wraps the submission of work that reads and writes these buffers on ``stream``.

    Without ``runs``, nothing is submitted: the memory only passes to or from another library on that stream.
    """

    __slots__ = ("_others", "_reads", "_runs", "_stream", "_writes")

    def __init__(
        self, stream: Stream, reads: Sequence[Buffer] = (), writes: Sequence[Buffer] = (), runs: bool = True
    ) -> None:
        self._stream, self._reads, self._writes, self._runs = stream, reads, writes, runs
        self._others: set[Stream] = set()  # where a framework uses the same memory without telling us

    def __enter__(self) -> None:
        stream, others = self._stream, self._others
        if stream._is_capturing():
            captures.record(stream, (*self._reads, *self._writes), self._writes if self._runs else ())
        elif captures.PENDING_WRITES and self._runs:
            captures.refuse_pending([*self._reads, *self._writes])
        if stream._graph:
            stream._graph._use(stream, self._reads, self._writes)
            return
        frameworks = set()
        for buffer in (*self._reads, *self._writes):
            frameworks.add(buffer._framework)
            if buffer._usage.guests:
                others.update(guest for guest in buffer._usage.guests if guest._is_plain())
        for framework in frameworks:
            if framework and (home := framework.current_stream(stream.device)) is not stream:
                if home._in_foreign_capture() and not stream._is_capturing():
                    raise UnsupportedError("the operands' framework is capturing a graph; run on its current stream")
                others.add(home)
        others.discard(stream)
        for other in others:
            other._catch_up()
            stream._follow(other)
        for buffer in self._reads:
            buffer._usage.read_on(stream)
        for buffer in self._writes:
            buffer._usage.write_on(stream)

    def __exit__(self, *exception: object) -> None:
        stream = self._stream
        stream._catch_up()
        if not self._others:
            return
        # The framework knows nothing of this stream: it would read, overwrite or reuse the memory at once.
        for other in self._others:
            other._follow(stream)
        owners = [buffer._owner for buffer in (*self._reads, *self._writes) if buffer._framework]
        if owners and (mark := stream._mark()):
            stream.device._retire(owners, [mark])
