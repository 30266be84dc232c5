"""Finds NVIDIA's packages and libraries when they are first needed, and says why not."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

from gpurt.backends.loading import (
    UnavailableError,
    describe_each,
    forked_error,
    install_extra,
    installed_version,
    loaded_paths,
)
from gpurt.backends.protocol import Library
from gpurt.errors import DeviceError, GpurtError, OutOfMemoryError
from gpurt.forks import freed_in_children

INSTALL = install_extra("cuda")
_INSTALL_DRIVER = "install NVIDIA's driver, version 580 or later"
_OLDEST_DRIVER = 13000
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
_KERNEL_FAULTS = {226, 700, 702, 710, *range(714, 720), 721}  # a context does not recover from these

_started_in: int | None = None  # the process that started the driver
_loading = freed_in_children(threading.Lock())


def package(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.{name}")
    except ImportError as error:
        raise UnavailableError(f"cuda-python is not installed ({error})", INSTALL) from None


@functools.cache
def library_path(name: str) -> str:
    """Load one of the toolkit's libraries, from a wheel or the system."""
    finder = package("pathfinder")
    try:
        with _loading:  # or another thread could use NVRTC before its companion library is loaded
            return str(finder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError):
        raise UnavailableError(f"lib{name}.so was not found", INSTALL) from None


def driver_api() -> Any:
    """``cuda.bindings.driver``, started."""
    global _started_in
    api = package("bindings.driver")
    if _started_in is None:
        version = _driver_version()
        if version < _OLDEST_DRIVER:
            raise UnavailableError(f"the driver supports only CUDA {_dotted(version)}", _INSTALL_DRIVER)
        check(api.cuInit(0))
        _started_in = os.getpid()
    elif _started_in != os.getpid():
        raise forked_error("CUDA")
    return api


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
    return DeviceError(message)


def driver_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError("there is no NVIDIA driver (libcuda.so.1)", _INSTALL_DRIVER) from None


def _driver_version() -> int:
    version = ctypes.c_int()
    driver_library().cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _describe_bindings() -> tuple[str, str]:
    folder = next(iter(package("bindings").__path__))
    return installed_version("cuda-bindings"), folder


def _describe_driver() -> tuple[str, str]:
    return _dotted(_driver_version()), ", ".join(loaded_paths("cuda"))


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
    return describe_each({name: lambda: _describe_by_property(name)})[0]


def describe_libraries() -> list[Library]:
    describers: dict[str, Callable[[], tuple[str, str]]] = {
        "cuda-python": _describe_bindings,
        "CUDA driver": _describe_driver,
        "NVRTC": describe_nvrtc,
        "cuBLAS": lambda: _describe_by_property("cublas"),
        "cuBLASLt": lambda: _describe_by_property("cublasLt"),
        "cuDNN": lambda: _describe_by_property("cudnn"),
    }
    return describe_each(describers)
