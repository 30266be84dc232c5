"""Descriptors for Hopper's tensor memory accelerator (TMA)."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

from gpurt.backends.cuda.driver import CudaDriver
from gpurt.backends.protocol import Driver
from gpurt.layout import Ints

NBYTES = 128
ALIGNMENT = 16  # of the address and of every stride

# Drivers up to CUDA 13.1 can set a flag with which TMA faults on a small tensor.
_SMALL_TENSOR_BYTES = 128 << 10
_FLAG_BYTE, _FLAG = 10, 1 << 5


class TensorMap(NamedTuple):
    """Up to five axes, innermost first, moved in boxes that are swizzled for the width of their rows."""

    itemsize: int
    extents: Ints
    strides: Ints  # in bytes; the innermost axis is contiguous
    box: Ints  # its extents, and 1 on any further axes
    steps: Ints = ()  # from one element that a box takes to the next, likewise
    # If given, it is an im2col map, and a box is (channels, pixels). On each of the middle axes, a filter's
    # windows start from the first of these after the first pixel, to the second after the last.
    corners: tuple[Ints, Ints] | None = None
    swizzled: bool = True


@functools.lru_cache(maxsize=4096)
def encode(driver: Driver, layout: TensorMap, address: int) -> bytes:
    assert isinstance(driver, CudaDriver)
    api, rank, row_bytes = driver.api, len(layout.extents), layout.box[0] * layout.itemsize

    def on_every_axis(values: Ints) -> list[object]:
        return [api.cuuint32_t(value) for value in (*values, *[1] * (rank - len(values)))]

    box = [*map(list, layout.corners), *layout.box] if layout.corners else [on_every_axis(layout.box)]
    encoded = driver.call(
        api.cuTensorMapEncodeIm2col if layout.corners else api.cuTensorMapEncodeTiled,
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.itemsize}"),
        rank,
        address,
        [api.cuuint64_t(extent) for extent in layout.extents],
        [api.cuuint64_t(stride) for stride in layout.strides],
        *box,
        on_every_axis(layout.steps),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{row_bytes}B' if layout.swizzled else 'NONE'}"),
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
