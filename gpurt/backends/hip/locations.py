"""Decides which copy of each ROCm library to use, so that gpurt and a framework share one runtime.

PyTorch's ROCm wheel carries the libraries in ``torch/lib``, under unversioned names. hip-python never looks there.
"""

import importlib.util
import os
from pathlib import Path

from gpurt.backends.loading import UnavailableError, loaded_paths

RUNTIME = "amdhip64"
_LINKED_TO_RUNTIME = ("hipblas", "hipblaslt")


def beside_framework(name: str, runtime: str | None) -> str | None:
    """The library that goes with a framework's loaded ``runtime``, or else with the one that PyTorch will load.

    None leaves the search to hip-python.
    """
    if runtime is None and (os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME")):
        return None
    wheel = _pytorch_folder()
    if (folder := Path(runtime).parent if runtime else wheel) is None:
        return None
    if runtime and name == RUNTIME:
        return runtime
    if path := _find_in(folder, name):
        return str(path)
    if folder == wheel and name in _LINKED_TO_RUNTIME:  # The system's copy could load the system's runtime too.
        raise UnavailableError(f"PyTorch's ROCm has no lib{name}.so in {folder}", "install a newer PyTorch")
    return next(iter(loaded_paths(name)), None)


def renamed_comgr(hiprtc: str) -> str | None:
    """The compiler library that must be loaded before this hiprtc, if any.

    hiprtc opens comgr by its versioned name. In PyTorch's wheel no file has that name, so it would find the system's
    comgr or none, unless the wheel's is already loaded.
    """
    path = Path(hiprtc)
    comgr = _find_in(path.parent, "amd_comgr") if path.name == "libhiprtc.so" else None
    return str(comgr) if comgr else None


def _pytorch_folder() -> Path | None:
    """The folder of the runtime that PyTorch carries, if it does. Finding it does not import PyTorch."""
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):  # An import hook blocks it, or a stub has taken its name.
        return None
    for package in (spec and spec.submodule_search_locations) or ():
        if runtime := _find_in(Path(package, "lib"), RUNTIME):
            return runtime.parent
    return None


def _find_in(folder: Path, name: str) -> Path | None:
    return next((path.resolve() for path in sorted(folder.glob(f"lib{name}.so*")) if path.exists()), None)
