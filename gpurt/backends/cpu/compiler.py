"""Builds kernel source into a shared library with the system's C++ compiler."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from gpurt.backends import elf
from gpurt.backends.protocol import Compiled, Library, Resources, Target
from gpurt.errors import CompileError

# The shared-memory limits are those of the smallest GPUs with each warp size.
TARGETS = {
    "cpu": Target("cpu", warp_size=32, shared_bytes=99 << 10, fp8_types=(), matrix_types=(), async_copies=True),
    "cpu64": Target("cpu64", warp_size=64, shared_bytes=64 << 10, fp8_types=(), matrix_types=(), async_copies=False),
}

_OPTIONS = (
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,defs"),
    "-fno-strict-aliasing",  # Kernels reinterpret memory freely.
    "-U_FORTIFY_SOURCE",  # The fortified longjmp refuses to switch to another fiber's stack.
    "-fcf-protection=none",  # A shadow stack would refuse that too.
    "-D_GLIBCXX_BITS_SPECFUN_H",  # It skips the special functions, which are half of a small kernel's build time.
)
_INSTALL = "install g++ or clang++ (for example: apt install g++), or name one in CXX"

# No macro can express `extern __shared__`, so its declarations are rewritten as pointers.
_DYNAMIC_SHARED = re.compile(
    r"\bextern\s+(?:__align__\s*\([^;]*?\)\s*)?__shared__\s+(?:(?:__align__|alignas)\s*\([^;]*?\)\s*)?"
    r"(?P<type>[^;\[]+?)\s*\b(?P<name>\w+)\s*\[\s*\]\s*;"
)
_AS_POINTER = r"static \g<type>* const \g<name> = reinterpret_cast<\g<type>*>(gpurt_cpu::dynamic_shared);"


class HostCompiler:
    def identity(self, arch: str) -> str:
        command, version = _find(os.environ.get("CXX", ""))
        return " ".join((*command, version, platform.machine(), *platform.libc_ver(), *_options(arch)))

    def compile(self, source: str, headers: Mapping[str, str], arch: str) -> Compiled:
        command, _ = _find(os.environ.get("CXX", ""))
        try:
            with tempfile.TemporaryDirectory(prefix="gpurt-") as folder:
                _write(Path(folder, "kernel.cpp"), source)
                for name, text in headers.items():
                    _write(Path(folder, "include", name), text)
                files = ("-Iinclude", "kernel.cpp", "-o", "kernel.so")
                done = _run([*command, *_options(arch), *files], folder)
                if done.returncode:
                    raise CompileError(f"{command[0]} could not compile the kernel for {arch}", done.stdout)
                binary = Path(folder, "kernel.so").read_bytes()
        except OSError as error:
            raise CompileError(f"cannot build in a temporary folder ({error}); set TMPDIR to a writable one") from None
        kernels = {name: Resources() for name, symbol in elf.symbols(binary).items() if symbol.is_protected_function}
        return Compiled(binary, done.stdout, kernels)

    def describe(self) -> Library:
        try:
            command, version = _find(os.environ.get("CXX", ""))
        except CompileError:
            return Library("C++ compiler", problem="none was found", install=_INSTALL)
        return Library("C++ compiler", version, command[0])


def _options(arch: str) -> tuple[str, ...]:
    target = TARGETS[arch]
    return (*_OPTIONS, f"-DGPURT_CPU={target.warp_size}", f"-DGPURT_CPU_SHARED_BYTES={target.shared_bytes}")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_DYNAMIC_SHARED.sub(_AS_POINTER, text), encoding="utf-8")


def _run(command: list[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", check=False
    )


@functools.lru_cache(maxsize=4)
def _find(chosen: str) -> tuple[list[str], str]:
    """The compiler's command and version. ``chosen`` is the value of CXX."""
    for name, *flags in [shlex.split(chosen)] if chosen.strip() else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            command = [os.path.abspath(path), *flags]
            return command, _run([*command, "--version"]).stdout.partition("\n")[0]
    raise CompileError(f"kernels on the cpu device need a C++ compiler, and none was found: {_INSTALL}")
