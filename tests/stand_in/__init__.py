"""A strict stand-in for ROCm, which unmodified hip-python loads through ROCM_PATH.

runtime/ is libamdhip64.so: six devices whose streams run nothing until they must.
hiprtc/ is libhiprtc.so: it builds device code for the host, on gpurt's CPU shim.
blas/ is libhipblas.so and libhipblaslt.so: they multiply on the host, in the order of the runtime's streams.
"""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_SHIM = _HERE.parents[1] / "kernels_src/include/gpurt/cpu"
_OPTIONS = ("-std=c++17", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall")


def build(folder: Path) -> Path:
    """Build the libraries under ``folder``, and return it for use as ROCM_PATH."""
    lib = folder.resolve() / "lib"
    lib.mkdir(parents=True, exist_ok=True)
    runtime, hiprtc = lib / "libamdhip64.so", lib / f"libhiprtc.so.{_compiler_digest()}"
    blas, blaslt = lib / "libhipblas.so.2.3", lib / "libhipblaslt.so.1.0"
    calls, product = folder / "calls.o", folder / "product.o"
    paths = {"PYTHON": sys.executable, "SCRIPT": str(_HERE / "hiprtc/host_build.py")}
    defines = [f"-D{name}={json.dumps(path, ensure_ascii=False)}" for name, path in paths.items()]
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(_compile, runtime, "-shared", _HERE / "runtime/library.cpp", "-ldl"),
            pool.submit(_compile, hiprtc, "-shared", _HERE / "hiprtc/library.cpp", *defines),
            pool.submit(_compile, calls, "-c", _HERE / "blas/library.cpp"),
            pool.submit(_compile, product, "-c", _HERE / "blas/product.cpp", "-O2", "-ftree-vectorize"),
        ]
    for job in jobs:
        job.result()
    _compile(blas, "-shared", calls, product, runtime)  # by its path, so that a real runtime is never found instead
    shutil.copy(blas, blaslt)
    for library in (hiprtc, blas, blaslt):
        link = lib / f"{library.name.partition('.')[0]}.so"
        link.unlink(missing_ok=True)
        link.symlink_to(library.name)
    return folder


def _compile(output: Path, *arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    subprocess.run([*compiler, *_OPTIONS, *arguments, "-o", output], check=True)


def _compiler_digest() -> str:
    """gpurt's kernel cache knows a hiprtc by its file's name, so an edit here must change that name."""
    files = sorted(path for folder in (_HERE / "hiprtc", _SHIM) for path in folder.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
