"""NVIDIA GPUs, through cuda-python's bindings."""

import glob

from gpurt.backends import binaries
from gpurt.backends.cuda import loading
from gpurt.backends.cuda.driver import CudaDriver
from gpurt.backends.cuda.nvrtc import Nvrtc
from gpurt.backends.cuda.targets import target as target
from gpurt.backends.loading import is_hidden

NAME = "cuda"
DLPACK_DEVICE = 2
DLPACK_DEFAULT_STREAM: int | None = 1
COMPILER = Nvrtc()

open, library, libraries, ranges = CudaDriver, loading.describe_library, loading.describe_libraries, loading.ranges


def has_hardware() -> bool:
    if is_hidden("CUDA_VISIBLE_DEVICES"):
        return False
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/usr/lib/wsl/lib/libcuda.so*"))


def device_count() -> int:
    return int(loading.check(loading.driver_api().cuDeviceGetCount()))


def device_of(address: int) -> int | None:
    api = loading.driver_api()
    status, index = api.cuPointerGetAttribute(api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return None if status else int(index)


def image(binary: bytes, arch: str) -> bytes:
    """The driver itself checks the architecture."""
    return binary + b"\0" if binaries.identify(binary, NAME) is binaries.PTX else binary


def conflicts() -> list[str]:
    from gpurt.backends.cuda import mixes  # It is slow to import, and only reports need it.

    return mixes.problems()
