"""Finds installs that mix the wheels of CUDA 12 and CUDA 13."""

import re
from importlib import metadata


def problems() -> list[str]:
    found = []
    if _version("nvidia-cudnn-cu12") and _version("nvidia-cudnn-cu13"):
        found.append(
            "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 are both installed, and one has overwritten the other's files; "
            "uninstall both, and install the one for your PyTorch's CUDA again"
        )
    ours, theirs = _bindings_cuda(), _pytorchs_cuda()
    if ours and theirs and ours != theirs:
        found.append(
            f"PyTorch is built for CUDA {theirs}, but cuda-bindings is for CUDA {ours}; "
            f"in a new environment, install that PyTorch with gpurt's {'cuda12' if theirs == '12' else 'cuda'} extra"
        )
    return found


def has_cuda_12() -> bool:
    return (_pytorchs_cuda() or _bindings_cuda()) == "12"


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def _bindings_cuda() -> str:
    return _version("cuda-bindings").partition(".")[0]


def _pytorchs_cuda() -> str:
    """The major version of CUDA that PyTorch is built for. This reads its metadata, since an import takes seconds."""
    if not (version := _version("torch")):
        return ""
    found = re.search(r"(?:\+|nvidia-cudnn-)cu(\d\d)", " ".join([version, *(metadata.requires("torch") or ())]))
    return found[1] if found else ""
