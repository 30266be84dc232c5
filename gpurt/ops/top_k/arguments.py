"""What every top-k kernel is given: the structures of order.cuh and rows.cuh, and an element's size."""

from __future__ import annotations

import struct
from typing import NamedTuple

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.runtime.arrays import Array

RUN = 4  # adjacent elements that a thread reads at once
ROWS = struct.Struct("QqII")
_ORDER, _RESULT = struct.Struct("5Q"), struct.Struct("QQqq")

# The greatest magnitude that is not NaN. In the fnuz types all are numbers.
_LAST_NUMBER = {
    dtypes.FLOAT64: 0x7FF << 52,
    dtypes.FLOAT32: 0xFF << 23,
    dtypes.BFLOAT16: 0xFF << 7,
    dtypes.FLOAT16: 0x1F << 10,
    dtypes.E5M2: 0x1F << 2,
    dtypes.E4M3FN: 0x7E,
}


def variant(file: str, kernel: str, itemsize: int, **defines: int) -> Variant:
    return Variant.of(f"top_k/{file}.cu", kernel, bits=f"u{8 * itemsize}", **defines)


def key_bytes(itemsize: int) -> int:
    return max(itemsize, 4)


def entry_bytes(itemsize: int) -> int:
    return 2 * key_bytes(itemsize)


def pack_order(dtype: DType, largest: bool) -> bytes:
    sign, ones = 1 << 8 * dtype.itemsize - 1, 2**64 - 1
    flip = 0 if largest else ones
    if dtype.kind != "f":
        return _ORDER.pack(0, ones, ones, ones, flip ^ (sign if dtype.kind == "i" else 0))
    lone_nan = sign if dtype.name in dtypes.FNUZ_FP8 else ones
    return _ORDER.pack(sign, sign - 1, _LAST_NUMBER.get(dtype, ones), lone_nan, flip)


class Batch(NamedTuple):
    """Matrices whose rows' elements are adjacent."""

    x: Array
    values: Array
    indices: Array
    order: bytes

    def pack_rows(self, run: int = RUN) -> bytes:
        x = self.x
        stride, length = x.strides[0] // x.itemsize, x.shape[1]
        return ROWS.pack(x._ptr, stride, length, not (x._ptr // x.itemsize | stride | length) % run)

    def pack_result(self) -> bytes:
        _, values, indices, _ = self
        strides = values.strides[0] // values.itemsize, indices.strides[0] // indices.itemsize
        return _RESULT.pack(values._ptr, indices._ptr, *strides)
