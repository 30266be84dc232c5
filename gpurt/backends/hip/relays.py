"""Streams that do nothing but carry other streams' events.

HIP judges an event by the present state of the stream that recorded it. While that stream is being
captured, waiting for the event fails and querying it aborts the capture; once the stream is destroyed,
either reads freed memory. A relay is never captured and never destroyed.
"""

import threading
from collections.abc import Callable

_MOST = 32  # Further streams share relays, which adds ordering and removes none.


class Relays:
    def __init__(self, create_stream: Callable[[], int]) -> None:
        self._create_stream = create_stream
        self._by_stream: dict[int, int] = {}  # the least recently used first
        self._lock = threading.RLock()  # A destructor may record an event at any moment.

    def existing(self, stream: int) -> int | None:
        return self._by_stream.get(stream)

    def of(self, stream: int) -> int:
        with self._lock:
            relay = self._by_stream.pop(stream, None)
            if relay is None and len(self._by_stream) >= _MOST:
                relay = self._by_stream.pop(next(iter(self._by_stream)))
            self._by_stream[stream] = relay = relay or self._create_stream()
            return relay
