"""Captured graphs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from gpurt.errors import GpurtError, UnsupportedError
from gpurt.runtime.core import captures, current, handles
from gpurt.runtime.core.current import StreamLike
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.ordering import Ordered, Usage
from gpurt.runtime.core.resource import Resource, is_open
from gpurt.runtime.core.stream_state import StreamState


class Capture:
    """The streams that are recording a graph, and all that their work uses."""

    def __init__(self, origin: StreamState) -> None:
        self.origin = origin
        self.streams: list[StreamState] = []
        self.has_allocated = self.has_ended = False
        # For each memory: a twin that stays open when the user closes it, and its uses within the capture.
        self.used: dict[Usage, tuple[Memory, Usage]] = {}
        self.kept: dict[int, dict[Any, Any]] = {}  # for each stream, in place of its own scratch and handles

    def join(self, stream: StreamState) -> None:
        if self.has_ended:
            raise UnsupportedError("this event belongs to a capture that has ended")
        if stream.device is not self.origin.device or not stream.handle or stream.is_capturing():
            raise UnsupportedError(f"{stream} cannot join this capture; use an idle one from device.stream()")
        with stream.device.internal.steady_streams:
            stream.latest = stream.mark()
            stream.capture = self
        self.streams.append(stream)

    def use(self, stream: StreamState, reads: Sequence[Memory], writes: Sequence[Memory]) -> None:
        for memories, order in ((reads, Usage.read_on), (writes, Usage.write_on)):
            for memory in memories:
                if not (entry := self.used.get(memory.usage)):
                    twin = memory if memory.framework else memory.part(memory.address, memory.nbytes)
                    entry = self.used[memory.usage] = twin, Usage()
                order(entry[1], stream)

    def end(self) -> int:
        """Return the driver's graph."""
        device = self.origin.device
        try:
            for stream in self.streams:
                self.origin.follow(stream)
        finally:
            with handles.none_being_made(device), device.internal.steady_streams:
                for stream in self.streams:
                    stream.capture = stream.latest = None
                    captures.PENDING_WRITES.pop(stream, None)
                self.streams, self.has_ended = [], True
                handle = self.origin.driver.end_capture(self.origin.handle)
        if self.has_allocated:  # The graph may use that memory by its raw address, which nothing would order.
            device.internal.side_stream.synchronize()
        return handle


class Graph(Resource):
    """Work on one ``device``, recorded by ``Stream.capture``. It keeps all the memory and code that the work uses."""

    def __init__(self, recording: Capture) -> None:
        self.device, self._capture = recording.origin.device, recording

    def launch(self, stream: StreamLike = None) -> None:
        """Run the graph on ``stream``, else on the enclosing stream, else on the one that it was captured from.

        It raises ValueError if the graph is closed or is still being captured, and UnsupportedError if the stream is
        capturing another graph.
        """
        self._check_captured("launch")
        self._check_open()
        if stream is None and not current.enclosing(self.device) and is_open(self._capture.origin):
            stream = self._capture.origin
        chosen = current.resolve(stream, self.device)
        if chosen.is_capturing():
            raise UnsupportedError("cannot launch a graph while another is being captured")
        with Ordered(chosen, self._reads, self._writes):
            chosen.driver.launch_graph(self._handle, chosen.handle)

    def close(self) -> None:
        """Destroy the graph, and release its memory and code. Launches that were already submitted still run."""
        self._check_captured("close")
        super().close()

    def _check_captured(self, action: str) -> None:
        if not self._capture.has_ended:
            raise ValueError(f"this Graph is still being captured; {action} it after the with block")

    def _finish(self) -> None:
        self._handle = self._capture.end()
        used, self._capture.used = self._capture.used.values(), {}
        self._reads = [memory for memory, usage in used if not usage.writer]
        self._writes = [memory for memory, usage in used if usage.writer]
        super().__init__()

    def _release(self) -> None:
        self.device.internal.driver.destroy_graph(self._handle)
        used, self._reads, self._writes = self._reads + self._writes, [], []
        # Our own memory waits for its streams by itself, but a framework's does not.
        lent = [memory for memory in used if memory.framework]
        kept, self._capture.kept = self._capture.kept, {}
        marks = [mark for memory in (used if kept else lent) for mark in memory.usage.marks()]
        self.device.internal.retire((lent, kept), marks)


@contextlib.contextmanager
def capture(stream: StreamState) -> Iterator[Graph]:
    graph = Graph(recording := Capture(stream))
    with handles.none_being_made(stream.device):
        handles.prepare_for_capture(stream.device)
        recording.join(stream)
    stream.driver.begin_capture(stream.handle)
    try:
        yield graph
    except BaseException:
        with contextlib.suppress(GpurtError):  # The block's own error says more.
            graph._finish()
        graph.close()
        raise
    graph._finish()
