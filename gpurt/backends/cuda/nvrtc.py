"""Compiles kernel source to a cubin with NVRTC, which needs neither a driver nor a GPU."""

import functools
import os
import re
import threading
from typing import Any

from gpurt.backends.cuda import loading, toolkit
from gpurt.backends.loading import UnavailableError
from gpurt.backends.protocol import Compiled, Program, Resources
from gpurt.errors import CompileError
from gpurt.forks import freed_in_children

_OPTIONS = (
    "--device-as-default-execution-space",
    "--ptxas-options=-v",  # It prints the resource report.
)
_STANDARD = "--std=c++17"
_NO_CACHE, _HAS_CACHE = "--no-cache", (12, 9)  # A hit in NVRTC's own cache comes without the report.

# The toolkit's headers need NVRTC to search beside each including file. Other files then go in a folder that cannot
# exist, or it would search the working folder, whose content is not in the cache's key.
_NOWHERE = "/dev/null/"

_starting = freed_in_children(threading.Lock())


class Nvrtc:
    has_toolkit = True

    def identity(self, arch: str, uses_toolkit: bool = False) -> str:
        return " ".join((_version(), _STANDARD, *_OPTIONS, toolkit.version() if uses_toolkit else ""))

    def compile(self, program: Program, arch: str) -> Compiled:
        version = _version()
        api = loading.package("bindings.nvrtc")
        with _starting:
            _start(api)
        folder, headers = _NOWHERE * program.uses_toolkit, dict(program.headers)
        for name, text in program.headers.items() if folder else ():
            headers |= {name: f'#include "{folder}{name}"\n', folder + name: text}
        texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
        file_name = f"{folder}{program.file_name or 'kernel.cu'}".encode()
        handle = _check(api.nvrtcCreateProgram(program.text.encode(), file_name, len(texts), texts, names))
        try:
            options = [os.fsencode(option) for option in _options(api, program, arch)]
            (failed,) = api.nvrtcCompileProgram(handle, len(options), options)
            log = read(handle, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).rstrip(b"\0")
            text = log.decode(errors="replace").replace(_NOWHERE, "")
            if failed:
                raise CompileError(f"{version} could not compile the kernel for {arch}{toolkit.advice(text)}", text)
            if not (cubin := self.binary(api, handle)):
                raise CompileError(f"{version} makes no cubin with the options {' '.join(program.options)}", text)
            return Compiled(cubin, text, _resources(text))
        finally:
            api.nvrtcDestroyProgram(handle)

    def binary(self, api: Any, handle: Any) -> bytes:
        return read(handle, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)


def _options(api: Any, program: Program, arch: str) -> list[str]:
    options = [f"--gpu-architecture={arch}", *_OPTIONS, *program.options]
    if not any(option.startswith("-std=") for option in program.options):  # NVRTC warns of a second one.
        options.append(_STANDARD)
    if tuple(api.nvrtcVersion()[1:]) >= _HAS_CACHE:
        options.append(_NO_CACHE)
    return options + ([f"-I{each}" for each in toolkit.folders()] if program.uses_toolkit else ["--no-source-include"])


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


def read(program: Any, get_size: Any, get: Any) -> bytes:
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
