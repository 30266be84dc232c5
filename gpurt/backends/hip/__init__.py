"""AMD GPUs, through hip-python. This back end has not run on AMD hardware; see docs/devices.md."""

import ctypes
import os

from gpurt.backends.hip import code_objects, loading
from gpurt.backends.hip.driver import HipDriver
from gpurt.backends.hip.hiprtc import Hiprtc
from gpurt.backends.hip.targets import target as target
from gpurt.backends.loading import is_hidden

NAME = "hip"
DLPACK_DEVICE = 10
DLPACK_DEFAULT_STREAM: int | None = 0
COMPILER = Hiprtc()

open, library, libraries = HipDriver, loading.describe_library, loading.describe_libraries
image, ranges = code_objects.image, loading.ranges


def has_hardware() -> bool:
    hidden = is_hidden("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    return os.path.exists("/dev/kfd") and not hidden


def device_count() -> int:
    return int(loading.check(loading.runtime_api().hipGetDeviceCount()))


def device_of(address: int) -> int | None:
    api, index = loading.runtime_api(), ctypes.c_int()
    ordinal = api.hipPointer_attribute.HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    if api.hipPointerGetAttribute(ctypes.addressof(index), ordinal, address)[0]:
        api.hipGetLastError()
        return None
    return index.value


def conflicts() -> list[str]:
    """Two runtimes in one process are refused as the back end starts."""
    return []
