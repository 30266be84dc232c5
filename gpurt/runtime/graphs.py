"""Captured graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpurt.errors import GpurtError, UnsupportedError
from gpurt.runtime import captures, handles, streams
from gpurt.runtime.ordering import Ordered, Usage
from gpurt.runtime.resource import Resource

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.streams import Stream, StreamLike


class Graph(Resource):
    """Work recorded by ``Stream.capture``. It keeps all the memory and code that the work uses."""

    def __init__(self, origin: Stream) -> None:
        self.device = origin.device
        self._origin = origin
        self._capturing: list[Stream] = []
        self._owners: dict[Buffer, Any] = {}  # so that closing a buffer frees nothing yet
        self._usages: dict[Buffer, Usage] = {}  # within the capture
        self._kept: dict[int, dict[Any, Any]] = {}  # for each stream, in place of its own workspace and handles
        self._handle = 0

    def launch(self, stream: StreamLike = None) -> None:
        """Run it on ``stream``, else the enclosing stream, else the one that it was captured from."""
        self._check_captured("launch")
        self._check_open()
        if stream is None and not streams.enclosing(self.device) and self._origin._process is not None:
            stream = self._origin
        chosen = streams.resolve(stream, self.device)
        if chosen._is_capturing():
            raise UnsupportedError("cannot launch a graph while another is being captured")
        with Ordered(chosen, self._reads, self._writes):
            self.device._driver.launch_graph(self._handle, chosen.handle)

    def close(self) -> None:
        self._check_captured("close")
        super().close()

    def _check_captured(self, action: str) -> None:
        if self._capturing:
            raise ValueError(f"this Graph is still being captured; {action} it after the with block")

    def _join(self, stream: Stream) -> None:
        if self._handle or (not self._capturing and stream is not self._origin):
            raise UnsupportedError("this event belongs to a capture that has ended")
        if stream.device is not self.device or not stream.handle or stream._is_capturing():
            raise UnsupportedError(f"{stream} cannot join this capture; use an idle one from device.stream()")
        with self.device._steady_streams:
            stream._latest = stream._mark()
            stream._graph = self
        self._capturing.append(stream)

    def _use(self, stream: Stream, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        for buffer in (*reads, *writes):
            self._owners[buffer] = buffer._owner
            self._usages.setdefault(buffer, Usage())
        for buffer in reads:
            self._usages[buffer].read_on(stream)
        for buffer in writes:
            self._usages[buffer].write_on(stream)

    def _finish(self) -> None:
        try:
            for stream in self._capturing:
                self._origin._follow(stream)
        finally:
            with handles.none_being_made(self.device), self.device._steady_streams:
                for stream in self._capturing:
                    stream._graph = stream._latest = None
                    captures.PENDING_WRITES.pop(stream, None)
                self._capturing = []
                self._handle = self.device._driver.end_capture(self._origin.handle)
        self._reads = [buffer for buffer, usage in self._usages.items() if not usage.writer]
        self._writes = [buffer for buffer, usage in self._usages.items() if usage.writer]
        self._usages = {}
        self._opened()

    def _release(self) -> None:
        self.device._driver.destroy_graph(self._handle)
        owners, self._owners, self._reads, self._writes = self._owners, {}, [], []
        # Our own memory waits for its streams by itself, but a framework's does not.
        lent = {buffer: owner for buffer, owner in owners.items() if buffer._framework}
        kept, self._kept = self._kept, {}
        self.device._retire((lent, kept), [mark for each in (owners if kept else lent) for mark in each._usage.marks()])


@contextlib.contextmanager
def capture(stream: Stream) -> Iterator[Graph]:
    graph = Graph(stream)
    with handles.none_being_made(stream.device):
        handles.prepare_for_capture(stream.device)
        graph._join(stream)
    stream.device._driver.begin_capture(stream.handle)
    try:
        with stream:
            yield graph
    except BaseException:
        with contextlib.suppress(GpurtError):  # the block's own error says more
            graph._finish()
        graph.close()
        raise
    graph._finish()
