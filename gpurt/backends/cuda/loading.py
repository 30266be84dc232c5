"""Finds NVIDIA's packages and libraries when they are first needed, and says why not."""

import contextlib
import ctypes
import functools
import importlib
import os
import threading
from typing import Any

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
from gpurt.errors import DeviceError, GpurtError, OutOfMemoryError
from gpurt.forks import freed_in_children

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_INSTALL_DRIVER = f"install NVIDIA's driver, version {_OLDEST_DRIVERS[13]} or later"
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
_KERNEL_FAULTS = {226, 700, 702, 710, *range(714, 720), 721}  # A context does not recover from these.
_BAD_IMAGES = {200, 209, 218, 222, 300, 302, 303}  # It is malformed, for another GPU, too new, or not fully linked.

_started_in: int | None = None  # the process that started the driver
_loading = freed_in_children(threading.Lock())


def _install() -> str:
    """The extra that suits the driver, and that overwrites no CUDA 12 library which is already installed."""
    from gpurt.backends.cuda import mixes  # It is slow to import.

    with contextlib.suppress(UnavailableError):
        if driver_version() // 1000 == 12:
            return install_extra("cuda12")
    return install_extra("cuda12" if mixes.has_cuda_12() else "cuda")


def package(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.{name}")
    except ImportError as error:
        raise UnavailableError(f"cuda-python is not installed ({error})", _install) from None


@functools.cache
def library_path(name: str) -> str:
    """Load one of the toolkit's libraries, from a wheel or the system."""
    finder = package("pathfinder")
    try:
        with _loading:  # Otherwise another thread could use NVRTC before its companion library is loaded.
            return str(finder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError):
        raise UnavailableError(f"lib{name}.so was not found", _install) from None


def driver_api() -> Any:
    """Return ``cuda.bindings.driver``, after starting the driver if need be."""
    global _started_in
    api = package("bindings.driver")
    if _started_in is None:
        _check_driver(driver_version())
        # In a child forked after NVML has run, the driver's next error would be a segfault if the bindings came first.
        driver_library().cuInit(0)
        check(api.cuInit(0))
        _started_in = os.getpid()
    elif _started_in != os.getpid():
        raise forked_error("CUDA")
    return api


def major_version() -> int:
    """The major version of CUDA that the bindings, and the libraries that they load, are built for."""
    return int(package("bindings").__version__.partition(".")[0])


def _check_driver(version: int) -> None:
    if (supported := version // 1000) < (needed := major_version()):
        remedy = f"install NVIDIA's driver, version {_OLDEST_DRIVERS[min(needed, 13)]} or later"
        if supported == 12:
            remedy += f", or in a new environment {install_extra('cuda12')}"
        raise UnavailableError(f"the driver supports only CUDA {_dotted(version)}", remedy)


def ranges() -> Ranges | None:
    try:
        nvtx = importlib.import_module("nvtx")
    except ImportError:
        return None
    return Ranges(nvtx.push_range, nvtx.pop_range)


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        raise _error(result[0])
    return result[-1]


def _error(status: Any) -> GpurtError:
    if status == _NOT_INITIALIZED:
        return forked_error("CUDA")
    _, text = package("bindings.driver").cuGetErrorString(status)
    message = f"{status.name}: {(text or b'').decode()}"
    if status == _OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    if status in _KERNEL_FAULTS:
        message += ". A kernel faulted, and this process cannot use the GPU again; compute-sanitizer can find where"
    return BadImageError(message) if status in _BAD_IMAGES else DeviceError(message)


def driver_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError("there is no NVIDIA driver (libcuda.so.1)", _INSTALL_DRIVER) from None


def driver_version() -> int:
    version = ctypes.c_int()
    driver_library().cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def describe_nvrtc() -> tuple[str, str]:
    path = library_path("nvrtc")
    _, major, minor = package("bindings.nvrtc").nvrtcVersion()
    return f"{major}.{minor}", path


def _describe_by_property(name: str) -> tuple[str, str]:
    path = library_path(name)
    parts = [ctypes.c_int() for _ in range(3)]
    for which, part in enumerate(parts):
        ctypes.CDLL(path)[f"{name}GetProperty"](which, ctypes.byref(part))
    return ".".join(str(part.value) for part in parts), path


def describe_library(name: str) -> Library:
    return describe(name, _describe_by_property, name)


def describe_libraries() -> list[Library]:
    names = {"cuBLAS": "cublas", "cuBLASLt": "cublasLt", "cuDNN": "cudnn"}
    return [
        describe("cuda-python", lambda: find_package(package("bindings"), "cuda-bindings")),
        describe("CUDA driver", lambda: (_dotted(driver_version()), ", ".join(loaded_paths("cuda")))),
        describe("NVRTC", describe_nvrtc),
        *(describe(title, _describe_by_property, name) for title, name in names.items()),
    ]
