"""A device as gpurt's own code sees it. ``Device`` is its public face."""

from __future__ import annotations

import collections
import functools
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from gpurt import backends
from gpurt.backends.protocol import Backend, Driver
from gpurt.forks import freed_in_children
from gpurt.libraries.handle import Handle
from gpurt.runtime.core import frameworks
from gpurt.runtime.core.block_cache import BlockCache
from gpurt.runtime.core.events import Event
from gpurt.runtime.core.stream_state import StreamState

if TYPE_CHECKING:
    from gpurt.runtime.core.devices import Device

_LEGACY_HANDLE, _PER_THREAD_HANDLE = 1, 2
_RECENT_STREAMS = 64


class DeviceState:
    def __init__(self, device: Device, backend: Backend, driver: Driver) -> None:
        self._device, self.backend, self.driver = device, backend, driver
        self.is_host = backend not in backends.GPUS
        self.is_small = driver.info.multiprocessors < 8  # or simulated, and so not for problems of real size
        self.streams: weakref.WeakValueDictionary[int, StreamState] = weakref.WeakValueDictionary()
        self._recently_borrowed: collections.deque[StreamState] = collections.deque(maxlen=_RECENT_STREAMS)
        self.default_stream = StreamState(device, driver, 0)
        self.idle_handles: dict[type[Handle], list[Handle]] = {}
        self.retired: collections.deque[tuple[list[Event], Any]] = collections.deque()
        # While it is held, no other thread closes a stream, or begins or ends a capture. No destructor takes it.
        self.steady_streams = freed_in_children(threading.RLock())
        os.register_at_fork(after_in_child=self._forget_cached_blocks)

    def create_stream(self, priority: int = 0) -> StreamState:
        handle = self.driver.create_stream(priority)
        stream = self.streams[handle] = StreamState(self._device, self.driver, handle, owned=True)
        return stream

    def borrow(self, handle: int) -> StreamState:
        """Another library's stream. It is transient until a framework vouches for it."""
        if stream := self.streams.get(handle):
            return stream
        if handle in (0, _LEGACY_HANDLE):
            return self.default_stream
        if handle == _PER_THREAD_HANDLE and not self.is_host:  # It is another stream in every thread.
            return StreamState(self._device, self.driver, handle, transient=True)
        if not _PER_THREAD_HANDLE < handle < 2**64 or not self.driver.owns_stream(handle):
            raise ValueError(f"stream {handle:#x} is not a stream of {self._device}")
        stream = self.streams[handle] = StreamState(self._device, self.driver, handle, transient=True)
        self._recently_borrowed.append(stream)
        return stream

    @functools.cached_property
    def side_stream(self) -> StreamState:
        """The stream for allocations and frees that cannot go on their user's stream."""
        return self.create_stream()

    def all_streams(self) -> list[StreamState]:
        # Unlike values(), this takes a copy at once, so other threads may make streams meanwhile.
        return [self.default_stream, *filter(None, (each() for each in self.streams.valuerefs()))]

    def is_capturing(self) -> bool:
        """Whether any stream that gpurt can know of is being captured."""
        if any(stream.capture for stream in self.all_streams()):
            return True
        return not self.is_host and any(stream.is_capturing() for stream in frameworks.current_streams(self._device))

    def empty_block_caches(self) -> None:
        """Once the side stream has finished, their blocks and every stream's earlier frees are in the pool."""
        with self.steady_streams:
            for stream in self.all_streams():
                self.side_stream.follow(stream)
                stream.blocks.give_back(stream)

    def _forget_cached_blocks(self) -> None:
        """Drop the cached blocks in a forked child, since they belong to the parent."""
        for stream in self.all_streams():
            stream.blocks = BlockCache()

    def retire(self, owner: Any, until: list[Event]) -> None:
        """Keep ``owner`` alive until the events have passed."""
        self.drop_retired()
        if until:
            self.retired.append((until, owner))

    def drop_retired(self) -> None:
        while self.retired:
            try:
                entry = self.retired.popleft()
            except IndexError:  # Another thread took it.
                return
            if not all(event.query() for event in entry[0]):
                self.retired.append(entry)  # It goes to the back, so that it holds up no other.
                return
