"""Compiles kernel source to a code object with hiprtc, which needs no GPU.

hiprtc runs in a child process, because it crashes on an architecture that it does not know.
"""

import importlib
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpurt.backends import elf
from gpurt.backends.hip import loading
from gpurt.backends.loading import UnavailableError, install_extra
from gpurt.backends.protocol import Compiled, Resources
from gpurt.errors import CompileError

_OPTIONS = ("-std=c++17", "-O3")
_METADATA_NOTE = 32


class Hiprtc:
    def identity(self, arch: str) -> str:
        try:
            path = Path(loading.library_path("hiprtc"))
        except UnavailableError as error:
            raise CompileError(f"compiling for an AMD GPU needs hiprtc, and {error}") from None
        # The file's name carries the release, which hiprtcVersion does not.
        return " ".join((path.name, str(path.stat().st_size), *_OPTIONS))

    def compile(self, source: str, headers: Mapping[str, str], arch: str) -> Compiled:
        options = [f"--offload-arch={arch}", *_OPTIONS]
        request = {"path": sys.path, "source": source, "headers": dict(headers), "options": options}
        command = [sys.executable, "-P", str(Path(__file__).with_name("hiprtc_child.py"))]
        done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, check=False)
        log = done.stderr.decode(errors="replace")
        if done.returncode < 0:
            raise CompileError(f"hiprtc crashed on {arch}; it does that when ROCm is older than the architecture", log)
        if done.returncode:
            raise CompileError(f"hiprtc could not compile the kernel for {arch}", log)
        return Compiled(done.stdout, log, _resources(done.stdout))


def _resources(code_object: bytes) -> dict[str, Resources]:
    """What the code object's metadata says of each kernel."""
    try:
        msgpack = importlib.import_module("msgpack")
    except ImportError:
        raise CompileError(f"reading AMD code objects needs msgpack: {install_extra('hip')}") from None
    metadata: dict[str, Any] = msgpack.unpackb(elf.note(code_object, b"AMDGPU", _METADATA_NOTE))
    return {
        # Scalar registers spill into vector registers, not into memory.
        kernel[".name"]: Resources(
            kernel[".vgpr_count"], 4 * kernel.get(".vgpr_spill_count", 0), kernel[".group_segment_fixed_size"]
        )
        for kernel in metadata["amdhsa.kernels"]
    }
