"""Devices, and how one is chosen."""

from __future__ import annotations

import collections
import functools
import os
import re
import threading
import weakref
from typing import TYPE_CHECKING, Any, TypeAlias

from gpurt import backends, settings
from gpurt.backends.protocol import Backend, DeviceInfo
from gpurt.errors import DeviceError, UnsupportedError
from gpurt.forks import freed_in_children
from gpurt.libraries.blas import Blas
from gpurt.libraries.blaslt import BlasLt
from gpurt.libraries.cudnn import Cudnn
from gpurt.libraries.handle import Handle, MissingLibraryError
from gpurt.runtime import buffers, frameworks, handles, streams
from gpurt.runtime.spares import Spares

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.handles import H
    from gpurt.runtime.streams import Event, Stream, StreamLike

DeviceLike: TypeAlias = "Device | str | None"

_RECENT_STREAMS = 64


class Device:
    """A GPU, or the host. There is one object for each; get it from ``gpurt.device``."""

    def __init__(self, backend: Backend, index: int) -> None:
        self._backend = backend
        self._driver = backend.open(index)
        self._is_host = backend not in backends.GPUS
        self.backend: str = backend.NAME
        self.index = index
        self.info: DeviceInfo = self._driver.info
        self._is_small = self.info.multiprocessors < 8  # or simulated: not for problems of real size
        self._streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self._recently_borrowed: collections.deque[Stream] = collections.deque(maxlen=_RECENT_STREAMS)
        self._default_stream = streams.Stream(self, 0)
        self._idle_handles: dict[type[Handle], list[Handle]] = {}
        self._retired: collections.deque[tuple[list[Event], Any]] = collections.deque()
        # While it is held, no other thread closes a stream, or begins or ends a capture. No destructor takes it.
        self._steady_streams = freed_in_children(threading.RLock())
        os.register_at_fork(after_in_child=self._forked)

    def synchronize(self) -> None:
        """Wait for all work on this device, on every stream."""
        for stream in self._all_streams():
            stream._refuse_capture("wait for the device")
        self._driver.synchronize()
        self._drop_retired()

    def allocate(self, nbytes: int, pinned: bool = False) -> Buffer:
        """Uninitialised memory, ordered on the current stream. Pinned memory is on the host."""
        return buffers.allocate_for_user(streams.resolve(None, self), nbytes, pinned)

    def stream(self, priority: int = 0) -> Stream:
        """A new stream. A lower number runs sooner; the device clamps it to its own range."""
        return streams.Stream._create(self, priority)

    def blas(self, stream: StreamLike = None) -> Blas:
        """That stream's cuBLAS or hipBLAS handle, already set to it."""
        return self._handle(Blas, stream)

    def blaslt(self, stream: StreamLike = None) -> BlasLt:
        """That stream's cuBLASLt or hipBLASLt handle."""
        return self._handle(BlasLt, stream)

    def cudnn(self, stream: StreamLike = None) -> Cudnn:
        """That stream's cuDNN handle, already set to it."""
        return self._handle(Cudnn, stream)

    def _handle(self, kind: type[H], stream: StreamLike) -> H:
        try:
            return handles.of(streams.resolve(stream, self), kind)
        except MissingLibraryError as error:
            raise UnsupportedError(f"{kind.__name__.lower()} {error}") from None

    def _is_capturing(self) -> bool:
        """Whether any stream that gpurt can know of is being captured."""
        if any(stream._graph for stream in self._all_streams()):
            return True
        return not self._is_host and any(stream._is_capturing() for stream in frameworks.current_streams(self))

    @functools.cached_property
    def _side_stream(self) -> Stream:
        """For allocations and frees that cannot go on their user's stream."""
        return self.stream()

    def _all_streams(self) -> list[Stream]:
        # Unlike values(), this takes a copy at once, so other threads may make streams meanwhile.
        return [self._default_stream, *filter(None, (each() for each in self._streams.valuerefs()))]

    def _give_back_spares(self) -> None:
        """Once the side stream has finished, they and every stream's earlier frees are in the pool."""
        with self._steady_streams:
            for stream in self._all_streams():
                self._side_stream._follow(stream)
                stream._spares.give_back(stream)

    def _forked(self) -> None:
        """The spares and tapes are the parent's."""
        for stream in self._all_streams():
            stream._spares = Spares()
        self._forget_tapes()

    def _forget_tapes(self) -> None:
        for stream in self._all_streams():
            stream._tapes.clear()

    def _retire(self, owner: Any, until: list[Event]) -> None:
        """Keep ``owner`` alive until the events have passed."""
        self._retired.append((until, owner))
        self._drop_retired()

    def _drop_retired(self) -> None:
        while self._retired:
            try:
                entry = self._retired.popleft()
            except IndexError:  # another thread took it
                return
            if not all(event.query() for event in entry[0]):
                self._retired.append(entry)  # to the back, so that it holds up no other
                return

    def __repr__(self) -> str:
        return self.backend if self._is_host and not self.index else f"{self.backend}:{self.index}"


_opened: dict[tuple[str, int], Device] = {}
_opening = freed_in_children(threading.Lock())


def at(backend: Backend, index: int) -> Device:
    key = backend.NAME, index
    if key not in _opened:
        if index >= (count := backend.device_count()):
            raise DeviceError(f"there is no {backend.NAME}:{index}; this process sees {count} such device(s)")
        with _opening:
            if key not in _opened:
                _opened[key] = Device(backend, index)
    return _opened[key]


def host() -> Device:
    return at(backends.BY_NAME["cpu"], 0)


def of_backend(backend: Backend) -> list[Device]:
    return [at(backend, index) for index in range(backend.device_count())]


def devices() -> list[Device]:
    """Every usable GPU, then ``cpu``. A GPU that is present but unusable is logged with the cause."""
    found = []
    for backend in backends.GPUS:
        try:
            found += of_backend(backend)
        except DeviceError as error:
            if backend.has_hardware():
                settings.warn_once(_unusable(backend, error))
    return [*found, host()]


def device(spec: DeviceLike = None) -> Device:
    """The device named ``spec``: "cuda", "cuda:1" or "cpu".

    With None it is the one in ``GPURT_DEVICE``, else the first GPU, else ``cpu``.
    """
    if isinstance(spec, Device):
        return spec
    if spec is not None:
        return _named(str(spec), "device")
    if name := settings.read("GPURT_DEVICE"):
        return _named(name, "GPURT_DEVICE")
    return _first()


def _named(name: str, what: str) -> Device:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", name.strip().lower())
    if not match or match[1] not in backends.BY_NAME:
        raise ValueError(f"{what} is {name!r}; use one of {', '.join(backends.BY_NAME)}, or one with an index: cuda:1")
    return at(backends.BY_NAME[match[1]], int(match[2] or 0))


@functools.cache
def _first() -> Device:
    problems = []
    for backend in backends.GPUS:
        try:
            return at(backend, 0)
        except DeviceError as error:
            if backend.has_hardware():
                problems.append(_unusable(backend, error))
    if problems:
        raise DeviceError(f"{'. '.join(problems)}. To run on the host instead, set GPURT_DEVICE=cpu")
    return host()


def _unusable(backend: Backend, error: DeviceError) -> str:
    return f"a {backend.NAME} GPU is present, but cannot be used: {error}"
