"""Orders each use of memory after the uses on other streams that it conflicts with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpurt.errors import UnsupportedError

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.streams import Event, Stream

_MANY_READERS = 32


class Usage:
    """The streams that may still be using some memory. While there is one, ordering costs nothing."""

    __slots__ = ("guests", "readers", "writer")

    def __init__(self, writer: Stream | None = None) -> None:
        self.writer = writer
        self.readers: set[Stream] = set()  # since the last write, and all ordered after it
        self.guests: frozenset[Stream] = frozenset()  # where a framework may use it without telling us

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
        return list(dict.fromkeys(filter(None, (self.writer, *self.readers, *self.guests))))

    def marks(self) -> list[Event]:
        return [mark for stream in self.streams() if (mark := stream._mark())]


def _is_idle(stream: Stream) -> bool:
    mark = stream._mark()
    return mark is None or mark.query()


class Ordered:
    """Wraps the submission of work that reads and writes these buffers on ``stream``."""

    __slots__ = ("_homes", "_reads", "_stream", "_writes")

    def __init__(self, stream: Stream, reads: Sequence[Buffer] = (), writes: Sequence[Buffer] = ()) -> None:
        self._stream, self._reads, self._writes = stream, reads, writes
        self._homes: list[Stream] = []  # the frameworks' current streams, where they differ from ours

    def __enter__(self) -> None:
        stream = self._stream
        if stream._graph:
            stream._graph._use(stream, self._reads, self._writes)
            return
        for framework in {buffer._framework for buffer in (*self._reads, *self._writes)}:
            if framework and (home := framework.current_stream(stream.device)) is not stream:
                if home._in_foreign_capture() and not stream._is_capturing():
                    raise UnsupportedError("the operands' framework is capturing a graph; run on its current stream")
                stream._follow(home)
                self._homes.append(home)
        for buffer in self._reads:
            buffer._usage.read_on(stream)
        for buffer in self._writes:
            buffer._usage.write_on(stream)

    def __exit__(self, *exception: object) -> None:
        stream = self._stream
        if stream._transient and not stream._is_capturing():
            stream._latest = stream.record()
        if not self._homes:
            return
        # The framework knows nothing of this stream: it would reuse or read the memory at once.
        for home in self._homes:
            home._follow(stream)
        if mark := stream._mark():
            owners = [buffer._owner for buffer in (*self._reads, *self._writes) if buffer._framework]
            stream.device._retire(owners, [mark])
