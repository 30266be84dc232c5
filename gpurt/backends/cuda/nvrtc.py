"""Compiles kernel source to a cubin with NVRTC, which needs neither a driver nor a GPU."""

import functools
import os
import re
import threading
from collections.abc import Mapping
from typing import Any

from gpurt.backends.cuda import loading
from gpurt.backends.loading import UnavailableError
from gpurt.backends.protocol import Compiled, Resources
from gpurt.errors import CompileError
from gpurt.forks import freed_in_children

_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--ptxas-options=-v",  # It prints the resource report.
    "--no-source-include",  # A file in the working folder would not be in the cache's key.
    "--no-cache",  # A hit in NVRTC's own cache comes without the report.
)

_starting = freed_in_children(threading.Lock())


class Nvrtc:
    def identity(self, arch: str) -> str:
        return " ".join((_version(), *_OPTIONS))

    def compile(self, source: str, headers: Mapping[str, str], arch: str) -> Compiled:
        version = _version()
        api = loading.package("bindings.nvrtc")
        with _starting:
            _start(api)
        texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
        program = _check(api.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(texts), texts, names))
        try:
            options = [option.encode() for option in (f"--gpu-architecture={arch}", *_OPTIONS)]
            (failed,) = api.nvrtcCompileProgram(program, len(options), options)
            log = _read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).rstrip(b"\0")
            text = log.decode(errors="replace")
            if failed:
                raise CompileError(f"{version} could not compile the kernel for {arch}", text)
            return Compiled(_read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), text, _resources(text))
        finally:
            api.nvrtcDestroyProgram(program)


@functools.cache
def _version() -> str:
    try:
        version, path = loading.describe_nvrtc()
    except UnavailableError as error:
        raise CompileError(f"compiling for an NVIDIA GPU needs NVRTC, and {error}") from None
    return f"NVRTC {version} ({os.path.getsize(path)} bytes)"  # The size tells patch releases apart.


@functools.cache
def _start(api: Any) -> None:
    """Run a compilation that fails at once, because NVRTC 13.0 exits on SIGINT or SIGTERM during its first one."""
    program = _check(api.nvrtcCreateProgram(b"", b"nothing.cu", 0, [], []))
    api.nvrtcCompileProgram(program, 1, [b"--diag-error=99999999"])
    api.nvrtcDestroyProgram(program)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(_check(get_size(program)))
    _check(get(program, data))
    return bytes(data)


def _resources(log: str) -> dict[str, Resources]:
    """Read each kernel's resources from ptxas's report."""

    def number(unit: str, report: str) -> int:
        match = re.search(rf"(\d+) {unit}", report)
        return int(match[1]) if match else 0

    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    return {
        symbol: Resources(*(number(unit, report) for unit in ("registers", "bytes spill stores", "bytes smem")))
        for symbol, report in zip(parts[::2], parts[1::2], strict=True)
    }
