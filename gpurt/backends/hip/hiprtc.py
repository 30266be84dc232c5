"""Compiles kernel source to a code object with hiprtc, which needs no GPU.

hiprtc runs in a child process, because it crashes on an architecture that it does not know.
"""

import json
import subprocess
import sys
from pathlib import Path

from gpurt.backends.hip import code_objects, loading, locations
from gpurt.backends.loading import UnavailableError
from gpurt.backends.protocol import FAST_MATH, LINE_INFO, Compiled, Program
from gpurt.errors import CompileError

_OPTIONS = ("-std=c++17", "-O3")
_SPELLINGS = {
    # -ffast-math would go further than NVIDIA's option, and assume away NaNs and infinities.
    FAST_MATH: (
        "-fgpu-flush-denormals-to-zero",
        "-fgpu-approx-transcendentals",
        "-fno-hip-fp32-correctly-rounded-divide-sqrt",
    ),
    LINE_INFO: ("-gline-tables-only",),
}


def _libraries() -> list[str]:
    """The files that the child loads, in order. The last is hiprtc."""
    try:
        hiprtc = loading.library_path("hiprtc")
    except UnavailableError as error:
        raise CompileError(f"compiling for an AMD GPU needs hiprtc, and {error}") from None
    comgr = locations.renamed_comgr(hiprtc)
    return [comgr, hiprtc] if comgr else [hiprtc]


class Hiprtc:
    has_toolkit = False

    def identity(self, arch: str, uses_toolkit: bool = False) -> str:
        # A file's name carries the release, which hiprtcVersion does not. In PyTorch's wheel only the sizes tell.
        files = (f"{path.name} {path.stat().st_size}" for path in map(Path, _libraries()))
        return " ".join((*files, *_OPTIONS))

    def compile(self, program: Program, arch: str) -> Compiled:
        given = (flag for each in program.options for flag in _SPELLINGS.get(each, [each]))
        request = {
            "path": sys.path,
            "libraries": _libraries(),
            "name": program.file_name or "kernel.hip",
            "source": program.text,
            "headers": dict(program.headers),
            "options": [f"--offload-arch={arch}", *_OPTIONS, *given],
        }
        command = [sys.executable, "-P", str(Path(__file__).with_name("hiprtc_child.py"))]
        done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, check=False)
        log = done.stderr.decode(errors="replace")
        if done.returncode < 0:
            raise CompileError(f"hiprtc crashed on {arch}; it does that when ROCm is older than the architecture", log)
        if done.returncode:
            raise CompileError(f"hiprtc could not compile the kernel for {arch}", log)
        kernels = {symbol: entry.resources for symbol, entry in code_objects.entries(done.stdout).items()}
        return Compiled(done.stdout, log, kernels)
