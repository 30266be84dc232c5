"""Streams, events, and which stream a call runs on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from gpurt.backends.protocol import Work
from gpurt.bounded import Bounded
from gpurt.errors import UnsupportedError
from gpurt.forks import freed_in_children
from gpurt.layout import as_int
from gpurt.runtime import graphs
from gpurt.runtime.ordering import Ordered
from gpurt.runtime.resource import Resource
from gpurt.runtime.spares import Spares

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.devices import Device
    from gpurt.runtime.graphs import Graph

StreamLike: TypeAlias = Any  # a Stream, a framework's stream, a raw handle or None

_LEGACY_HANDLE, _PER_THREAD_HANDLE = 1, 2
_MOST_TAPES = 2048

_entered: ContextVar[tuple[Stream, ...]] = ContextVar("gpurt_streams", default=())  # the innermost first
entered_streams = _entered.get


class Event(Resource):
    """A point in a stream's work, from ``Stream.record``."""

    def __init__(self, stream: Stream, timed: bool) -> None:
        self.device = stream.device
        self._graph = stream._graph
        self._handle = self.device._driver.record(stream._handle, timed)
        self._opened()

    @property
    def handle(self) -> int:
        self._check_open()
        return self._handle

    def query(self) -> bool:
        """Whether the work before this point has finished."""
        return self.device._driver.has_passed(self._handle_for_host())

    def synchronize(self) -> None:
        self.device._driver.synchronize_event(self._handle_for_host())

    def elapsed_ms(self, start: Event) -> float:
        """Milliseconds on the device from ``start`` to this event. It waits for both."""
        if not isinstance(start, Event):
            raise TypeError(f"start must be an Event, not {type(start).__name__}")
        if start.device is not self.device:
            raise ValueError(f"start is on {start.device}, but this event is on {self.device}")
        start.synchronize()
        self.synchronize()
        return self.device._driver.elapsed_ms(start.handle, self.handle)

    def _handle_for_host(self) -> int:
        if self._graph:
            raise UnsupportedError("an event recorded in a capture only orders the graph; the host cannot see it")
        return self.handle

    def _release(self) -> None:
        self.device._driver.destroy_event(self._handle)


class Stream(Resource):
    """An ordered queue of work. ``with stream:`` makes it this thread's current stream."""

    def __init__(self, device: Device, handle: int, *, owned: bool = False, transient: bool = False) -> None:
        self.device = device
        self._handle = handle
        self._owned = owned
        # Once it is closed: the process that destroys its handle when it is dropped. Other threads may still follow it.
        self._lingers_in: int | None = None
        self._lender: Any = None  # a framework's stream, which must outlive this one
        # Another library's stream may be destroyed after any call, so each call leaves an event in its place.
        self._transient = transient
        self._graph: Graph | None = None  # being captured
        self._latest: Event | None = None  # stands for this stream while it is transient, capturing or closed
        self._kept: dict[Any, Any] = {}  # its scratch memory and library handles
        self._spares = Spares()
        self._tapes: Bounded[Any, Any] = Bounded(_MOST_TAPES)  # see ops/repeats.py
        self._library_launches: Bounded[Any, Any] = Bounded(_MOST_TAPES)  # see tapes.py
        self._exclusive = freed_in_children(threading.Lock())  # held by a call whose launches share its scratch
        self._opened()

    @classmethod
    def _create(cls, device: Device, priority: int) -> Stream:
        handle = device._driver.create_stream(max(-100, min(as_int(priority, "priority"), 100)))
        stream = device._streams[handle] = cls(device, handle, owned=True)
        return stream

    @property
    def handle(self) -> int:
        """The vendor's handle, for other libraries."""
        self._check_open()
        return self._handle

    def record(self) -> Event:
        self._check_open()
        return Event(self, timed=True)

    def wait(self, event: Event) -> None:
        """Make later work on this stream wait for ``event``. The host does not wait."""
        if not isinstance(event, Event):
            raise TypeError(f"wait takes an Event, such as other_stream.record(), not {type(event).__name__}")
        if event._graph is not self._graph:
            if self._graph or not event._graph:
                raise UnsupportedError("a capture cannot wait for an event outside it; wait before it begins")
            event._graph._join(self)
        if event.device.backend == self.device.backend:
            self.device._driver.wait(self.handle, event.handle)
        else:
            event.synchronize()

    def synchronize(self) -> None:
        self._refuse_capture("wait for a stream")
        self.device._driver.synchronize_stream(self.handle)
        self.device._drop_retired()

    def capture(self) -> contextlib.AbstractContextManager[Graph]:
        """Record the work in a ``with`` block as a Graph, instead of running it."""
        return graphs.capture(self)

    def close(self) -> None:
        """Destroy it. The work that it has been given still runs."""
        self._refuse_capture("close a stream")
        if self._owned:
            with self.device._steady_streams:
                self._lingers_in = self._process or self._lingers_in
                super().close()

    def __del__(self) -> None:
        self._process, self._lingers_in = self._process or self._lingers_in, None
        super().__del__()

    def __enter__(self) -> Self:
        self._check_open()
        _entered.set((self, *_entered.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[1:])

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"Stream({self.device}, {self._handle:#x})"

    def _release(self) -> None:
        driver = self.device._driver
        if not self._transient and not driver.is_capturing(self._handle):
            self._latest = Event(self, timed=False)
        if self._kept and (mark := self._mark()):
            self.device._retire(self._kept, [mark])
        self._kept = {}
        self._tapes.clear()
        self._library_launches.clear()
        self._spares.close(self)
        if self._owned:
            self.device._streams.pop(self._handle, None)  # the driver reuses handles
            if not self._lingers_in:
                driver.destroy_stream(self._handle)

    def _submit(self, work: Work, arguments: bytes, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        """The way for gpurt's own work to reach the device, since a Tape can repeat it."""
        with Ordered(self, reads, writes):
            work(self.handle, bytearray(arguments))()

    def _scratch(self, nbytes: int) -> Buffer | None:
        """Memory that the stream provides itself. Only a Rehearsal does."""
        return None

    def _vouch(self, lender: Any) -> None:
        """``lender`` keeps this borrowed stream alive."""
        self._lender, self._transient, self._latest = lender, False, None

    def _catch_up(self) -> None:
        """Note the work on a transient stream, at a moment when it is known to exist."""
        if self._transient and not self._is_capturing():
            self._latest = Event(self, timed=False)

    def _is_capturing(self) -> bool:
        return self.device._driver.is_capturing(self.handle)

    def _in_foreign_capture(self) -> bool:
        """Whether someone else, such as ``torch.cuda.graph``, is capturing it."""
        return not self._graph and self._is_capturing()

    def _refuse_capture(self, action: str) -> None:
        if self._graph:
            raise UnsupportedError(f"cannot {action} while a graph is being captured")

    def _is_plain(self) -> bool:
        """Whether work given to it now is sure to run."""
        if self._process is None or self._transient or self._graph:
            return False
        return not (self._handle and self.device._driver.is_capturing(self._handle))

    def _mark(self) -> Event | None:
        """An event after all its work so far, if any can be outstanding. Never one inside a capture."""
        if self._is_plain() or self._lingers_in:
            return Event(self, timed=False)
        if self._latest and self._latest._process is None:  # the garbage collector closes a cycle in any order
            self._latest = None
            self.device._driver.synchronize()
        return self._latest

    def _follow(self, other: Stream) -> None:
        """Order this stream's later work after all that ``other`` has been given."""
        if other is self:
            return
        capturing = self._is_capturing()
        if capturing and other._process is not None and not other._transient and other._is_capturing():
            self.wait(Event(other, timed=False))
        elif mark := other._mark():
            if capturing:
                mark.synchronize()  # a capture cannot depend on work outside it
            else:
                self.wait(mark)


def borrow(device: Device, handle: int) -> Stream:
    """Another library's stream. It is transient until a framework vouches for it."""
    if handle in (0, _LEGACY_HANDLE):
        return device._default_stream
    if handle == _PER_THREAD_HANDLE and not device._is_host:
        return Stream(device, handle, transient=True)  # another stream in every thread
    stream = device._streams.get(handle)
    if stream is None:
        if not _PER_THREAD_HANDLE < handle < 2**64 or not device._driver.owns_stream(handle):
            raise ValueError(f"stream {handle:#x} is not a stream of {device}")
        stream = device._streams[handle] = Stream(device, handle, transient=True)
        device._recently_borrowed.append(stream)
    return stream


def enclosing(device: Device) -> Stream | None:
    for entered in _entered.get():
        if entered.device is device:
            return entered
    return None


def resolve(stream: StreamLike, device: Device, operands: Iterable[Buffer] = ()) -> Stream:
    """``stream``, else the enclosing one, else that of the operands' framework, else the default."""
    if stream is None:
        for stream in _entered.get():
            if stream.device is device:
                break
        else:
            for buffer in operands:
                if buffer._framework:
                    return buffer._framework.current_stream(device)
            return device._default_stream
    elif not isinstance(stream, Stream):
        return borrow(device, _foreign_handle(stream))
    elif stream.device is not device:
        raise ValueError(f"the stream is on {stream.device}, but the operands are on {device}")
    if stream._process is None:
        raise ValueError("this Stream is closed")
    chosen: Stream = stream
    return chosen


def _foreign_handle(stream: Any) -> int:
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return int(stream.cuda_stream)
    if hasattr(stream, "ptr") and hasattr(stream, "synchronize"):  # CuPy
        return int(stream.ptr)
    if hasattr(stream, "getPtr") or (hasattr(stream, "__index__") and not isinstance(stream, bool)):
        return int(stream)
    raise TypeError(f"stream must be a gpurt, PyTorch or CuPy stream or a raw handle, not {type(stream).__name__}")
