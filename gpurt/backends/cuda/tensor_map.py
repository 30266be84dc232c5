"""Descriptors for Hopper's tensor memory accelerator (TMA), encoded through ctypes since the bindings are slow."""

import ctypes
import functools
import operator
import struct
from typing import Any

from gpurt.backends.cuda.driver import CudaDriver
from gpurt.backends.cuda.loading import check
from gpurt.backends.protocol import TensorMap

NBYTES = 128
_ZEROS = bytes(NBYTES)

# CU_TENSOR_MAP_DATA_TYPE_*. TMA's reductions need the true type, and the others move as unsigned integers.
_DATA_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9, "tf32": 11}
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CU_TENSOR_MAP_SWIZZLE_*, by bytes
_PROMOTIONS = {128: 2, 256: 3}  # CU_TENSOR_MAP_L2_PROMOTION_*, by bytes
_NO_INTERLEAVE, _FILL_WITH_ZEROS = 0, 0


# Drivers up to CUDA 13.1 can set a flag with which TMA faults on a small tensor.
_SMALL_TENSOR_BYTES = 128 << 10
_FLAG_BYTE, _FLAG = 10, 1 << 5


_idle: list[tuple[memoryview, Any]] = []  # aligned memory that no thread is using, and a reference to it


@functools.lru_cache(maxsize=4096)
def encode(driver: CudaDriver, layout: TensorMap, address: int) -> bytes:
    itemsize, extents, strides = layout[:3]
    function, head, pack, tail = _call(driver, itemsize, len(extents), layout[3:])
    try:
        encoded, reference = taken = _idle.pop()
    except IndexError:
        memory = ctypes.create_string_buffer(2 * NBYTES)
        start = -ctypes.addressof(memory) % NBYTES
        encoded, reference = taken = memoryview(memory).cast("B")[start : start + NBYTES], ctypes.byref(memory, start)
    encoded[:] = _ZEROS
    arguments = reference, *head, ctypes.c_void_p(address), pack(*extents), pack(*strides, 0), *tail
    if status := function(*arguments) if driver.is_current() else driver.on_device(function, *arguments):
        check((driver.api.CUresult(status),))
    if itemsize * (extents[0] - 1) + sum(map(operator.mul, extents[1:], strides)) - sum(strides) < _SMALL_TENSOR_BYTES:
        encoded[_FLAG_BYTE] &= ~_FLAG
    result = encoded.tobytes()
    _idle.append(taken)
    return result


@functools.lru_cache(maxsize=1024)
def _call(driver: CudaDriver, itemsize: int, rank: int, boxing: tuple[Any, ...]) -> tuple[Any, ...]:
    """What does not change with a tensor's size: the function, its other arguments, and a packer for its sizes."""
    (box, steps, corners, swizzle, element, promotion), ones = boxing, (1,) * 5
    function = driver.raw.cuTensorMapEncodeIm2col if corners else driver.raw.cuTensorMapEncodeTiled
    boxes = (*map(_ints, corners), *box) if corners else (_ints(box + ones),)
    span = box[0] * itemsize if swizzle is None else swizzle
    modes = _NO_INTERLEAVE, _SWIZZLES[span], _PROMOTIONS[promotion], _FILL_WITH_ZEROS
    return (
        function,
        (_DATA_TYPES.get(element, _UNSIGNED_TYPES[itemsize]), rank),
        struct.Struct(f"{rank}Q").pack,
        (*boxes, _ints(steps + ones), *modes),
    )


def _ints(values: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(values)}i", *values)
