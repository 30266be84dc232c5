"""Descriptors for Hopper's tensor memory accelerator (TMA), encoded through ctypes since the bindings are slow."""

import ctypes
import functools
import operator
import struct

from gpurt.backends.cuda.driver import CudaDriver
from gpurt.backends.cuda.loading import check
from gpurt.backends.protocol import TensorMap

NBYTES = 128

_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CU_TENSOR_MAP_DATA_TYPE_UINT*, by size
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CU_TENSOR_MAP_SWIZZLE_*, by the bytes in a box's row
_NO_INTERLEAVE, _PROMOTE_256_BYTES, _FILL_WITH_ZEROS = 0, 3, 0
_Memory = ctypes.c_char * (2 * NBYTES)  # with room to align the map

# Drivers up to CUDA 13.1 can set a flag with which TMA faults on a small tensor.
_SMALL_TENSOR_BYTES = 128 << 10
_FLAG_BYTE, _FLAG = 10, 1 << 5


@functools.lru_cache(maxsize=4096)
def encode(driver: CudaDriver, layout: TensorMap, address: int) -> bytes:
    itemsize, extents, strides, box, steps, corners, swizzled = layout
    rank, memory, ones = len(extents), _Memory(), (1,) * 5
    start = -ctypes.addressof(memory) % NBYTES
    if corners:
        function, boxes = driver.raw.cuTensorMapEncodeIm2col, (*map(_ints, corners), *box)
    else:
        function, boxes = driver.raw.cuTensorMapEncodeTiled, (_ints(box + ones),)
    if status := driver.on_device(
        function,
        *(ctypes.byref(memory, start), _DATA_TYPES[itemsize], rank, ctypes.c_void_p(address)),
        *(struct.pack(f"{rank}Q", *extents), struct.pack(f"{rank - 1}Q", *strides), *boxes, _ints(steps + ones)),
        *(_NO_INTERLEAVE, _SWIZZLES[box[0] * itemsize] if swizzled else 0, _PROMOTE_256_BYTES, _FILL_WITH_ZEROS),
    ):
        check((driver.api.CUresult(status),))
    encoded = bytearray(memory.raw[start : start + NBYTES])
    if sum(map(operator.mul, extents, (itemsize, *strides))) - itemsize - sum(strides) < _SMALL_TENSOR_BYTES:
        encoded[_FLAG_BYTE] &= ~_FLAG
    return bytes(encoded)


def _ints(values: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(values)}i", *values)
