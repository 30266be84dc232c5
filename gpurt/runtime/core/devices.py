"""Devices, and how one is chosen."""

import functools
import numbers
import re
import threading
from typing import TypeAlias

from gpurt import backends, layout, settings
from gpurt.backends.protocol import Backend, DeviceInfo
from gpurt.errors import DeviceError, UnsupportedError
from gpurt.forks import freed_in_children
from gpurt.libraries.blas import Blas
from gpurt.libraries.blaslt import BlasLt
from gpurt.libraries.cudnn import Cudnn
from gpurt.libraries.handle import Handle, LibraryHandle, MissingLibraryError
from gpurt.runtime.core import allocation, current, handles
from gpurt.runtime.core.current import StreamLike
from gpurt.runtime.core.device_state import DeviceState
from gpurt.runtime.core.memory import Buffer
from gpurt.runtime.core.streams import Stream

DeviceLike: TypeAlias = "Device | str | int | None"


class Device:
    """A GPU, or the host. There is one object for each; get it from ``gpurt.device``.

    ``backend`` is "cuda", "hip" or "cpu", ``index`` is its number in that back end, and ``info`` describes it.
    """

    def __init__(self, backend: Backend | None = None, index: int = 0) -> None:
        if backend is None or backend not in backends.ALL:
            raise TypeError('get a Device from gpurt.device(), gpurt.device(0) or gpurt.device("cuda:1")')
        self.backend: str = backend.NAME
        self.index = index
        self.internal = DeviceState(self, backend, backend.open(index))
        self.info: DeviceInfo = self.internal.driver.info

    def synchronize(self) -> None:
        """Wait for all work on this device, on every stream. It raises UnsupportedError during a graph capture."""
        for stream in self.internal.all_streams():
            stream.refuse_capture("wait for the device")
        self.internal.driver.synchronize()
        self.internal.drop_retired()

    def memory_info(self) -> tuple[int, int]:
        """Return the device's (free, total) bytes. Memory that gpurt or a framework keeps for reuse is not free."""
        return self.internal.driver.memory_info()

    def allocate(self, nbytes: int, pinned: bool = False) -> Buffer:
        """Return a Buffer of ``nbytes`` uninitialised bytes, allocated in order on the current stream.

        With ``pinned`` it is page-locked host memory, which the device can copy asynchronously. It raises ValueError
        for a negative size, and OutOfMemoryError if the memory does not fit.
        """
        if (nbytes := layout.as_int(nbytes, "nbytes")) < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        stream, redzones = current.resolve(None, self), allocation.REDZONES.get()
        margins = 2 * redzones.margin if redzones else 0
        memory = allocation.allocate(stream, nbytes + margins, stream.is_capturing(), pinned)
        return Buffer(redzones.guard(stream, memory, "a buffer") if redzones else memory)

    def stream(self, priority: int = 0) -> Stream:
        """Return a new stream. A lower ``priority`` runs sooner, and the device clamps it to its own range."""
        return Stream(self, priority)

    def blas(self, stream: StreamLike = None) -> LibraryHandle:
        """Return the cuBLAS or hipBLAS handle of ``stream``, or of the current stream. It is set to that stream.

        It raises UnsupportedError on ``cpu``, or if the library is not installed.
        """
        return self._handle(Blas, stream)

    def blaslt(self, stream: StreamLike = None) -> LibraryHandle:
        """Return the cuBLASLt or hipBLASLt handle of ``stream``, or of the current stream.

        It raises UnsupportedError on ``cpu``, or if the library is not installed.
        """
        return self._handle(BlasLt, stream)

    def cudnn(self, stream: StreamLike = None) -> LibraryHandle:
        """Return the cuDNN handle of ``stream``, or of the current stream. It is set to that stream.

        It raises UnsupportedError unless this is an NVIDIA GPU and cuDNN is installed.
        """
        return self._handle(Cudnn, stream)

    def _handle(self, kind: type[Handle], stream: StreamLike) -> LibraryHandle:
        try:
            return handles.of(current.resolve(stream, self), kind).public
        except MissingLibraryError as error:
            raise UnsupportedError(f"{kind.__name__.lower()} {error}") from None

    def __repr__(self) -> str:
        return self.backend if self.internal.is_host and not self.index else f"{self.backend}:{self.index}"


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
    """Return every usable GPU, followed by ``cpu``. A GPU that is present but unusable is logged with the cause."""
    found = []
    for backend in backends.GPUS:
        try:
            found += of_backend(backend)
        except DeviceError as error:
            if backend.has_hardware():
                settings.warn_once(_unusable(backend, error))
    return [*found, host()]


def device(spec: DeviceLike = None) -> Device:
    """Return the device that ``spec`` names, such as "cuda", "hip:1" or "cpu".

    None means the default device: the one in ``GPURT_DEVICE``, else the first GPU, else ``cpu``. An integer is an index
    in the default device's back end.

    It raises ValueError for a malformed name, and DeviceError if the device is missing or unusable. A GPU that is
    present but unusable does not make ``cpu`` the default.
    """
    if isinstance(spec, Device):
        return spec
    if isinstance(spec, numbers.Integral) and not isinstance(spec, bool):
        return _numbered(int(spec))
    if spec is not None:
        return _named(str(spec), "device")
    if name := settings.read("GPURT_DEVICE"):
        return _named(name, "GPURT_DEVICE")
    return _first()


def _numbered(index: int) -> Device:
    if index < 0:
        raise ValueError(f"device is {index}; an index starts from 0")
    if not (default := device()).internal.is_host:
        return at(default.internal.backend, index)
    if index:  # cpu:1 is a mode for tests, and not a second device.
        raise DeviceError(f"there is no device {index}, since the default device is {default}")
    return default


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
