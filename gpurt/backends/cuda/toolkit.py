"""Finds the CUDA toolkit's headers, in NVIDIA's wheels or in an installed toolkit."""

import functools
import hashlib
import re
from pathlib import Path

from gpurt.backends.cuda import loading

_PARTS = ("cudart", "cccl", "nvcc", "curand")  # as cuda.pathfinder names them; CUDA 12 has crt/ with nvcc

# Between them these hold the toolkit's and CCCL's versions, and what a patch release is likely to change.
_VERSIONED = (
    *("cuda_runtime_api.h", "cuda_fp16.hpp", "cuda_bf16.hpp", "cuda_fp8.hpp"),
    *("cuda/std/__cccl/version.h", "crt/mma.hpp", "curand.h"),
)

# The headers of each wheel, and its names for CUDA 13 and for CUDA 12.
_WHEELS = {
    r"(cuda|cub|thrust|nv)/.*": ("nvidia-cuda-cccl", "nvidia-cuda-cccl-cu12"),
    r"crt/.*": ("nvidia-cuda-crt", "nvidia-cuda-nvcc-cu12"),
    r"curand.*": ("nvidia-curand", "nvidia-curand-cu12"),
    r"(cuda|cooperative_groups|cuComplex|mma|math_constants|(vector|device|driver|builtin|texture)_).*": (
        "nvidia-cuda-runtime",
        "nvidia-cuda-runtime-cu12",
    ),
}


@functools.cache
def folders() -> tuple[str, ...]:
    find = loading.package("pathfinder").find_nvidia_header_directory
    return tuple(dict.fromkeys(filter(None, map(find, _PARTS))))


@functools.cache
def version() -> str:
    """A digest, which does not depend on where the headers are."""
    found = ([path for folder in folders() if (path := Path(folder, name)).is_file()] for name in _VERSIONED)
    return hashlib.sha256(b"".join(paths[0].read_bytes() for paths in found if paths)).hexdigest()


def advice(log: str) -> str:
    """What to install, if NVRTC's log says that one of the toolkit's headers is missing."""
    if missing := re.search(r'open source file "([^"]+)"', log):
        for pattern, (current, older) in _WHEELS.items():
            if re.fullmatch(pattern, missing[1]):
                wheel = older if loading.major_version() == 12 else current
                return f"; if {missing[1]} is the CUDA toolkit's, pip install {wheel}, or set CUDA_HOME to a toolkit"
    return ""
