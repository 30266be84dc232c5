"""Stream, the public face of a StreamState."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from gpurt import layout
from gpurt.errors import UnsupportedError
from gpurt.runtime.core import events, graphs
from gpurt.runtime.core.current import ENTERED
from gpurt.runtime.core.events import Event
from gpurt.runtime.core.graphs import Graph
from gpurt.runtime.core.stream_state import StreamState

if TYPE_CHECKING:
    from gpurt.runtime.core.devices import DeviceLike


class Stream:
    """An ordered queue of work on one ``device``. ``with stream:`` makes it this thread's current stream.

    gpurt orders the uses of an array across streams by itself, so events are needed only for raw pointers and timing.
    """

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        """Create a stream on ``gpurt.device(device)``. A lower ``priority`` runs sooner."""
        from gpurt.runtime.core import devices  # Devices are built on streams.

        clamped = max(-100, min(layout.as_int(priority, "priority"), 100))
        self._adopt(devices.device(device).internal.create_stream(clamped))

    def _adopt(self, state: StreamState) -> Self:
        self.device, self.internal = state.device, state
        state.public = weakref.ref(self)
        return self

    @property
    def handle(self) -> int:
        """The vendor's stream handle as an integer, for other libraries."""
        self.internal.check_open()
        return self.internal.handle

    def record(self) -> Event:
        """Return an Event that marks the end of the work submitted to this stream so far."""
        self.internal.check_open()
        return Event(self.internal, timed=True)

    def wait(self, event: Event) -> None:
        """Make later work on this stream wait for ``event``. The host waits only if it is another back end's.

        Waiting for an event that was recorded in a graph capture joins this stream to the capture. It raises
        UnsupportedError if this stream is being captured and the event is from outside that capture.
        """
        if not isinstance(event, Event):
            raise TypeError(f"wait takes an Event, such as other_stream.record(), not {type(event).__name__}")
        self.internal.check_open()
        events.wait(self.internal, event)

    def synchronize(self) -> None:
        """Wait until all the work on this stream has finished. It raises UnsupportedError during a capture."""
        self.internal.check_open()
        self.internal.synchronize()

    def query(self) -> bool:
        """Return whether this stream's work has finished, without waiting. In a capture it raises UnsupportedError."""
        self.internal.check_open()
        if self.internal.is_capturing():
            raise UnsupportedError("cannot query a stream while a graph is being captured")
        return self.internal.driver.is_idle(self.internal.handle)

    @contextlib.contextmanager
    def capture(self) -> Iterator[Graph]:
        """Record the work in a ``with`` block as a Graph, instead of running it.

        This stream is current in the block, and the Graph can be launched after it. In the block, a call that makes the
        host wait, or that copies between GPUs or from or to ordinary host memory, raises UnsupportedError.
        """
        with self, graphs.capture(self.internal) as graph:
            yield graph

    def close(self) -> None:
        """Destroy the stream. Work that was already submitted still runs, and any later use raises ValueError."""
        self.internal.close()

    def __enter__(self) -> Self:
        self.internal.check_open()
        ENTERED.set((self.internal, *ENTERED.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        ENTERED.set(ENTERED.get()[1:])

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return repr(self.internal)


def public(state: StreamState) -> Stream:
    """The Stream that the user has for it, or else a new one."""
    return state.public() or Stream.__new__(Stream)._adopt(state)
