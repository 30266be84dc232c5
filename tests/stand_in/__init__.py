"""A strict stand-in for ROCm, which unmodified hip-python loads through ROCM_PATH.

runtime/ is libamdhip64.so: four devices whose streams run nothing until they must.
hiprtc/ is libhiprtc.so: it builds device code for the host, on gpurt's CPU shim.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_SHIM = _HERE.parents[1] / "kernels_src/include/gpurt/cpu"
_OPTIONS = ("-std=c++17", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall")


def build(folder: Path) -> Path:
    """Build both libraries under ``folder``, and return it for use as ROCM_PATH."""
    lib = folder / "lib"
    lib.mkdir(parents=True, exist_ok=True)
    hiprtc = lib / f"libhiprtc.so.{_compiler_digest()}"
    paths = {"PYTHON": sys.executable, "SCRIPT": str(_HERE / "hiprtc/host_build.py")}
    defines = [f"-D{name}={json.dumps(path, ensure_ascii=False)}" for name, path in paths.items()]
    _compile(_HERE / "runtime/library.cpp", lib / "libamdhip64.so", "-ldl")
    _compile(_HERE / "hiprtc/library.cpp", hiprtc, *defines)
    (lib / "libhiprtc.so").unlink(missing_ok=True)
    (lib / "libhiprtc.so").symlink_to(hiprtc.name)
    return folder


def _compile(source: Path, library: Path, *options: str) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    subprocess.run([*compiler, *_OPTIONS, source, "-o", library, *options], check=True)


def _compiler_digest() -> str:
    """gpurt's kernel cache knows a hiprtc by its file's name, so an edit here must change that name."""
    files = sorted(path for folder in (_HERE / "hiprtc", _SHIM) for path in folder.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
