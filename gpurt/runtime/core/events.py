"""Events, which mark a point in a stream's work."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpurt.errors import UnsupportedError
from gpurt.runtime.core.resource import Resource

if TYPE_CHECKING:
    from gpurt.runtime.core.stream_state import StreamState


class Event(Resource):
    """A point in the work of a stream on ``device``. ``Stream.record`` makes it.

    An event that was recorded in a graph capture only orders the graph. Querying it, timing it or waiting for it on the
    host raises UnsupportedError.
    """

    def __init__(self, stream: StreamState | None = None, timed: bool = True) -> None:
        if stream is None or not hasattr(stream, "driver"):
            raise TypeError("an Event is made as it is recorded: event = stream.record()")
        self.device, self._driver, self._capture = stream.device, stream.driver, stream.capture
        self._handle = self._driver.record(stream.handle, timed)
        super().__init__()

    @property
    def handle(self) -> int:
        """The vendor's event handle as an integer, for other libraries."""
        self._check_open()
        return self._handle

    def query(self) -> bool:
        """Return whether the work before this event has finished, without waiting."""
        return self._driver.has_passed(self._handle_for_host())

    def synchronize(self) -> None:
        """Wait until the work before this event has finished."""
        self._driver.synchronize_event(self._handle_for_host())

    def elapsed_ms(self, start: Event) -> float:
        """Wait for both events, and return the milliseconds on the device from ``start`` to this one.

        It raises ValueError if they are on different devices.
        """
        if not isinstance(start, Event):
            raise TypeError(f"start must be an Event, not {type(start).__name__}")
        if start.device is not self.device:
            raise ValueError(f"start is on {start.device}, but this event is on {self.device}")
        start.synchronize()
        self.synchronize()
        return self._driver.elapsed_ms(start.handle, self.handle)

    def _handle_for_host(self) -> int:
        if self._capture:
            raise UnsupportedError("an event recorded in a capture only orders the graph; the host cannot see it")
        return self.handle

    def _release(self) -> None:
        self._driver.destroy_event(self._handle)


def wait(stream: StreamState, event: Event) -> None:
    """Make the stream's later work wait for the event. If that is in a capture, the stream joins the capture."""
    if event._capture is not stream.capture:
        if stream.capture or not event._capture:
            raise UnsupportedError("a capture cannot wait for an event outside it; wait before it begins")
        event._capture.join(stream)
    if event.device.backend == stream.device.backend:
        stream.driver.wait(stream.handle, event.handle)
    else:
        event.synchronize()
