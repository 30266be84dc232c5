"""Builds kernel source into a shared library with the system's C++ compiler."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from gpurt.backends import elf
from gpurt.backends.cpu import host_libraries
from gpurt.backends.protocol import FAST_MATH, LINE_INFO, Compiled, Library, Program, Resources, Target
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
# -ffast-math would assume away NaNs, which a GPU keeps, and would flush subnormals in the whole process.
_SPELLINGS = {FAST_MATH: "-fno-math-errno", LINE_INFO: "-g1"}
_INSTALL = "install g++ or clang++ (for example: apt install g++), or name one in CXX"

# No macro can express `extern __shared__`, so its declarations are rewritten as pointers.
_DYNAMIC_SHARED = re.compile(
    r"\bextern\s+(?:__align__\s*\([^;]*?\)\s*)?__shared__\s+(?:(?:__align__|alignas)\s*\([^;]*?\)\s*)?"
    r"(?P<type>[^;\[]+?)\s*\b(?P<name>\w+)\s*\[\s*\]\s*;"
)


class HostCompiler:
    has_toolkit = False

    def identity(self, arch: str, uses_toolkit: bool = False) -> str:
        command, version = _find(os.environ.get("CXX", ""))
        return " ".join((*command, version, platform.machine(), *platform.libc_ver(), *_options(arch)))

    def compile(self, program: Program, arch: str) -> Compiled:
        command, _ = _find(os.environ.get("CXX", ""))
        options = [*_options(arch), *(_SPELLINGS.get(each, each) for each in program.options)]
        try:
            with tempfile.TemporaryDirectory(prefix="gpurt-") as folder:
                # The source has a file to itself, because the compiler quotes that file's lines in its messages.
                _write(source := Path(folder, "source", program.file_name or "kernel.cpp"), program.source)
                _write(Path(folder, "preamble.h"), program.preamble)
                for name, text in program.headers.items():
                    _write(Path(folder, "include", name), text)
                files = ("-Iinclude", "-include", "preamble.h", "-xc++", f"source/{source.name}", "-o", "kernel.so")
                done = _run([*command, *options, *files], folder)
                if done.returncode:
                    raise CompileError(f"{command[0]} could not compile the kernel for {arch}", done.stdout)
                binary = Path(folder, "kernel.so").read_bytes()
        except OSError as error:
            raise CompileError(f"cannot build in a temporary folder ({error}); set TMPDIR to a writable one") from None
        kernels = host_libraries.kernels(elf.symbols(binary), TARGETS[arch].warp_size)
        return Compiled(binary, done.stdout, dict.fromkeys(kernels, Resources()))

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
    rewritten = _DYNAMIC_SHARED.sub(lambda found: _as_pointer(found) + "\n" * found[0].count("\n"), text)
    path.write_text(rewritten, encoding="utf-8")


def _as_pointer(declaration: re.Match[str]) -> str:
    element, name = " ".join(declaration["type"].split()), declaration["name"]
    return f"static {element}* const {name} = reinterpret_cast<{element}*>(gpurt_cpu::dynamic_shared);"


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
