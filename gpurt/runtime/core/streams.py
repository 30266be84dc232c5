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
    """An ordered queue of work. ``with stream:`` makes it this thread's current stream."""

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        """A new stream on ``gpurt.device(device)``, as its ``stream(priority)`` gives."""
        from gpurt.runtime.core import devices  # Devices are built on streams.

        clamped = max(-100, min(layout.as_int(priority, "priority"), 100))
        self._adopt(devices.device(device).internal.create_stream(clamped))

    def _adopt(self, state: StreamState) -> Self:
        self.device, self.internal = state.device, state
        state.public = weakref.ref(self)
        return self

    @property
    def handle(self) -> int:
        """The vendor's handle, for other libraries."""
        self.internal.check_open()
        return self.internal.handle

    def record(self) -> Event:
        """An event at the present end of this stream's work."""
        self.internal.check_open()
        return Event(self.internal, timed=True)

    def wait(self, event: Event) -> None:
        """Make later work on this stream wait for ``event``. The host does not wait."""
        if not isinstance(event, Event):
            raise TypeError(f"wait takes an Event, such as other_stream.record(), not {type(event).__name__}")
        self.internal.check_open()
        events.wait(self.internal, event)

    def synchronize(self) -> None:
        """Wait until all the work on this stream has finished."""
        self.internal.check_open()
        self.internal.synchronize()

    def query(self) -> bool:
        """Whether all the work on this stream has finished. It does not wait."""
        self.internal.check_open()
        if self.internal.is_capturing():
            raise UnsupportedError("cannot query a stream while a graph is being captured")
        return self.internal.driver.is_idle(self.internal.handle)

    @contextlib.contextmanager
    def capture(self) -> Iterator[Graph]:
        """Record the work in a ``with`` block as a Graph, instead of running it."""
        with self, graphs.capture(self.internal) as graph:
            yield graph

    def close(self) -> None:
        """Destroy it. The work that it has been given still runs."""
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
