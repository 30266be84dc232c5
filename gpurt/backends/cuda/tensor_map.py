"""Descriptors for Hopper's tensor memory accelerator (TMA)."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

from gpurt.backends.cuda.driver import CudaDriver
from gpurt.backends.protocol import Dim3, Driver

NBYTES = 128
ALIGNMENT = 16  # of the address and of every stride

# Drivers up to CUDA 13.1 can set a flag with which TMA faults on a small tensor.
_SMALL_TENSOR_BYTES = 128 << 10
_FLAG_BYTE, _FLAG = 10, 1 << 5


class TensorMap(NamedTuple):
    """Three axes, innermost first, moved in boxes with the 128-byte swizzle."""

    itemsize: int
    extents: Dim3
    strides: tuple[int, int]  # in bytes; the innermost axis is contiguous
    box: tuple[int, int]  # and one element of the outermost


@functools.lru_cache(maxsize=4096)
def encode(driver: Driver, layout: TensorMap, address: int) -> bytes:
    assert isinstance(driver, CudaDriver)
    api = driver.api
    encoded = driver.call(
        api.cuTensorMapEncodeTiled,
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.itemsize}"),
        3,
        address,
        [api.cuuint64_t(extent) for extent in layout.extents],
        [api.cuuint64_t(stride) for stride in layout.strides],
        [api.cuuint32_t(extent) for extent in (*layout.box, 1)],
        [api.cuuint32_t(1)] * 3,
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    raw = bytearray(ctypes.string_at(encoded.getPtr(), NBYTES))
    reach = sum(
        (extent - 1) * stride for extent, stride in zip(layout.extents, (layout.itemsize, *layout.strides), strict=True)
    )
    if reach < _SMALL_TENSOR_BYTES:
        raw[_FLAG_BYTE] &= ~_FLAG
    return bytes(raw)
