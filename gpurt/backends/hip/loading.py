"""Finds hip-python and ROCm's libraries when they are first needed, and says why not."""

import contextlib
import ctypes
import importlib
import os
import re
import threading
from typing import Any

from gpurt.backends.hip import locations
from gpurt.backends.loading import (
    BadImageError,
    UnavailableError,
    describe,
    find_package,
    forked_error,
    install_extra,
    loaded_paths,
)
from gpurt.backends.protocol import Library, Ranges
from gpurt.errors import DeviceError, OutOfMemoryError
from gpurt.forks import freed_in_children

_INSTALL_ROCM = "install ROCm 6.3 or later, and set ROCM_PATH if it is not in /opt/rocm"
_OLDEST_RUNTIME = 60_000_000  # hipDeviceProp_t took its present form in ROCm 6.
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_KERNEL_FAULTS = {700, 702, 710, 719}  # a bad address, a timeout, an assertion, and any other
_BAD_IMAGES = {200, 209, 218, 303}  # It is malformed, for another GPU, or not fully linked.

_started_in: int | None = None  # the process that started the runtime
_searched_runtimes: set[str] = set()  # A loaded runtime that is not among these came from a framework.
_binding_lock = freed_in_children(threading.Lock())


def package(name: str) -> Any:
    """One of hip-python's modules. Its ``hip`` package would import every library's bindings."""
    try:
        return importlib.import_module(f"rocm.bindings.{name}")
    except ImportError as error:
        raise UnavailableError(f"hip-python 10 is not installed ({error})", install_extra("hip")) from None


def library_path(name: str) -> str:
    """The file to load: the one that goes with a framework's runtime, or else the one that hip-python finds."""
    paths, runtimes = package("util.paths"), loaded_paths(locations.RUNTIME)
    if _searched_runtimes.isdisjoint(runtimes) and (
        path := locations.beside_framework(name, min(runtimes, default=None))
    ):
        return path
    path = _search(paths, name)
    if name == locations.RUNTIME:
        _searched_runtimes.add(path)
    return path


def _search(paths: Any, name: str) -> str:
    try:
        path = os.fsdecode(paths.get_library_path(name))
    except Exception as error:  # It asks AMD's rocm_sdk package, which fails in several ways when a part is missing.
        raise UnavailableError(f"the search for lib{name}.so failed ({error})", _INSTALL_ROCM) from None
    if not os.path.isabs(path):  # hip-python leaves the search to the system's loader.
        _load(path)
        path = loaded_paths(name)[0]
    return os.path.realpath(path)


def library(name: str) -> ctypes.CDLL:
    return _load(library_path(name))


def _load(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        reason = str(error) if os.path.isabs(path) else f"{path} was not found"
        raise UnavailableError(f"there is no usable ROCm ({reason})", _INSTALL_ROCM) from None


def runtime_api() -> Any:
    """Return hip-python's runtime module, after starting the runtime if need be."""
    global _started_in
    api = package("hip")
    if _started_in is None:
        _load(path := library_path(locations.RUNTIME))
        check_one_runtime()
        if (version := _bind(api, path)) < _OLDEST_RUNTIME:
            raise UnavailableError(f"the HIP runtime is version {_dotted(version)}", _INSTALL_ROCM)
        check(api.hipGetDeviceCount())
        _started_in = os.getpid()
    elif _started_in != os.getpid():
        raise forked_error("HIP")
    return api


def _bind(api: Any, path: str) -> int:
    """Make hip-python call the runtime at ``path``, and return that runtime's version.

    hip-python searches for the file at its first call and takes no path, so its search is replaced for that call.
    """
    paths = package("util.paths")
    with _binding_lock:
        search = paths.get_library_path
        paths.get_library_path = lambda name, *rest: (
            os.fsencode(path) if name == locations.RUNTIME else search(name, *rest)
        )
        try:
            return int(check(api.hipRuntimeGetVersion()))
        finally:
            paths.get_library_path = search


def check_one_runtime() -> None:
    """Raise if two copies of the runtime are loaded, since neither knows the other's streams and memory."""
    if len(paths := loaded_paths("amdhip64")) > 1:
        raise DeviceError(
            f"two HIP runtimes are loaded, {' and '.join(paths)}; "
            "import your framework before gpurt first uses a GPU, or unset ROCM_PATH and ROCM_HOME"
        )


def check(result: tuple[Any, ...]) -> Any:
    """The value that a runtime call returned beside its status."""
    status = result[0]
    if not status:
        return result[-1]
    api = package("hip")
    api.hipGetLastError()  # Otherwise a framework's next check would report it as its own.
    if status == _NO_DEVICE:
        raise UnavailableError("ROCm sees no device", "check rocminfo, and that this user may open /dev/kfd")
    message = f"{status.name}: {api.hipGetErrorString(status)[1]}"
    if status in _KERNEL_FAULTS:
        message += ". A kernel faulted, and this process cannot use the GPU again; AMD_LOG_LEVEL=3 can show which"
    if status in _BAD_IMAGES:
        raise BadImageError(message)
    raise OutOfMemoryError(message) if status == _OUT_OF_MEMORY else DeviceError(message)


def ranges() -> Ranges | None:
    for name in ("rocprofiler-sdk-roctx", "roctx64"):  # rocprofv3 reads the first, and older tools the second.
        with contextlib.suppress(UnavailableError):
            return _ranges_in(library(name))
    return None


def _ranges_in(roctx: ctypes.CDLL) -> Ranges:
    return Ranges(lambda name: roctx.roctxRangePushA(name.encode()), roctx.roctxRangePop)


def _dotted(version: int) -> str:
    return f"{version // 10_000_000}.{version // 100_000 % 100}"


def _describe_runtime() -> tuple[str, str]:
    version = ctypes.c_int()
    library("amdhip64").hipRuntimeGetVersion(ctypes.byref(version))
    return _dotted(version.value), library_path("amdhip64")


def _describe_hiprtc() -> tuple[str, str]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library("hiprtc").hiprtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}", library_path("hiprtc")


def _describe_blas(name: str) -> tuple[str, str]:
    """Read the version from the file's name, since asking the library needs a device."""
    path = library_path(name.lower())
    _load(path)
    version = re.search(r"\.so\.(\d+\.\d+)", path)
    return version[1] if version else "unknown", path


def describe_library(name: str) -> Library:
    return describe(name, _describe_blas, name)


def describe_libraries() -> list[Library]:
    return [
        describe("hip-python", lambda: find_package(package("hip"), "rocm-bindings-hip")),
        describe("HIP runtime", _describe_runtime),
        describe("hiprtc", _describe_hiprtc),
        *map(describe_library, ("hipBLAS", "hipBLASLt")),
    ]
