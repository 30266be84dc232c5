"""A stream as gpurt's own code sees it. ``Stream`` is its public face."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gpurt.backends.cpu.driver import CpuDriver
from gpurt.errors import UnsupportedError
from gpurt.forks import freed_in_children
from gpurt.runtime.core import allocation, events, scratch
from gpurt.runtime.core.block_cache import BlockCache
from gpurt.runtime.core.events import Event
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.ordering import Ordered
from gpurt.runtime.core.queue import Queue
from gpurt.runtime.core.resource import Resource, is_open

if TYPE_CHECKING:
    from gpurt.backends.protocol import Driver
    from gpurt.runtime.core.devices import Device
    from gpurt.runtime.core.graphs import Capture


class StreamState(Queue, Resource):
    def __init__(
        self, device: Device, driver: Driver, handle: int, owned: bool = False, transient: bool = False
    ) -> None:
        self.device, self.driver, self.handle, self._owned = device, driver, handle, owned
        self.runs_python = isinstance(driver, CpuDriver)
        # Another library's stream may be destroyed after any call, so each call leaves an event in its place.
        self.transient = transient
        self.capture: Capture | None = None  # gpurt's own, while this stream is part of one
        self.latest: Event | None = None  # stands for this stream while it is transient, capturing or closed
        self.kept: dict[Any, Any] = {}  # its scratch memory and library handles
        self.blocks = BlockCache()
        self.exclusive = freed_in_children(threading.Lock())  # held by a call that uses its library workspace
        self.public: Callable[[], Any] = lambda: None  # a weak reference to its Stream
        # Once it is closed: the process that destroys its handle when it is dropped. Other threads may still follow it.
        self._lingers_in: int | None = None
        self._lender: Any = None  # a framework's stream, which must outlive this one
        Resource.__init__(self)

    obtain = allocation.obtain
    counters = scratch.counters

    def submit(
        self, function: Callable[..., Any], arguments: Sequence[Any], reads: Sequence[Memory], writes: Sequence[Memory]
    ) -> None:
        with Ordered(self, reads, writes):
            function(*arguments)

    def check_open(self) -> None:
        if self._process is None:
            raise ValueError("this Stream is closed")

    def synchronize(self) -> None:
        self.refuse_capture("wait for a stream")
        self.driver.synchronize_stream(self.handle)
        self.device.internal.drop_retired()

    def vouch(self, lender: Any) -> None:
        """Note that ``lender`` keeps this borrowed stream alive."""
        self.blocks.give_back(self)
        self._lender, self.transient, self.latest = lender, False, None

    def catch_up(self) -> None:
        """Note the work on a transient stream, at a moment when that stream is known to exist."""
        if self.transient and not self.is_capturing():
            self.latest = Event(self, timed=False)

    def is_capturing(self) -> bool:
        return self.handle != 0 and self.driver.is_capturing(self.handle)

    def in_foreign_capture(self) -> bool:
        """Whether another library, such as ``torch.cuda.graph``, is capturing it."""
        return not self.capture and self.is_capturing()

    def refuse_capture(self, action: str) -> None:
        if self.capture:
            raise UnsupportedError(f"cannot {action} while a graph is being captured")

    def is_plain(self) -> bool:
        """Whether it is open, will stay so, and runs the work that it is given now."""
        return not (self._process is None or self.transient or self.capture or self.is_capturing())

    def mark(self) -> Event | None:
        """An event after all its work so far, if any can be outstanding. It is never one inside a capture."""
        if self.is_plain() or self._lingers_in:
            return Event(self, timed=False)
        if self.latest and not is_open(self.latest):  # The garbage collector closes a cycle in any order.
            self.latest = None
            self.driver.synchronize()
        return self.latest

    def follow(self, other: StreamState) -> None:
        """Order this stream's later work after all that ``other`` has been given."""
        if other is self:
            return
        capturing = self.is_capturing()
        if capturing and is_open(other) and not other.transient and other.is_capturing():
            events.wait(self, Event(other, timed=False))
        elif mark := other.mark():
            if capturing:
                mark.synchronize()  # A capture cannot depend on work outside it.
            else:
                events.wait(self, mark)

    def close(self) -> None:
        self.refuse_capture("close a stream")
        if self._owned:
            with self.device.internal.steady_streams:
                self._lingers_in = self._process or self._lingers_in
                super().close()

    def __del__(self) -> None:
        self._process, self._lingers_in = self._process or self._lingers_in, None
        super().__del__()

    def _release(self) -> None:
        if not self.transient and not self.is_capturing():
            self.latest = Event(self, timed=False)
        if self.kept and (mark := self.mark()):
            self.device.internal.retire(self.kept, [mark])
        self.kept = {}
        self.blocks.close(self)
        if self._owned:
            self.device.internal.streams.pop(self.handle, None)  # The driver reuses handles.
            if not self._lingers_in:
                self.driver.destroy_stream(self.handle)

    def __repr__(self) -> str:
        return f"Stream({self.device}, {self.handle:#x})"
