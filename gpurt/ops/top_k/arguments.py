"""What every top-k kernel is given: the structs of order.cuh and rows.cuh, and an element's size."""

import operator
from typing import NamedTuple, Self

from gpurt import dtypes, symbols
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.operands import CHUNK_BYTES
from gpurt.runtime import View

RUN = 4  # adjacent elements that a thread reads at once

# The greatest magnitude that is not NaN. In the fnuz types all are numbers.
_LAST_NUMBER = {
    dtypes.FLOAT64: 0x7FF << 52,
    dtypes.FLOAT32: 0xFF << 23,
    dtypes.BFLOAT16: 0xFF << 7,
    dtypes.FLOAT16: 0x1F << 10,
    dtypes.E5M2: 0x1F << 2,
    dtypes.E4M3FN: 0x7E,
}


def variant(file: str, kernel: str, arguments: type, itemsize: int) -> Variant:
    return Variant(f"top_k/{file}.cu", kernel, arguments).also(bits=f"u{8 * itemsize}")


def key_bytes(itemsize: int) -> int:
    return max(itemsize, 4)


def entry_bytes(itemsize: int) -> int:
    return 2 * key_bytes(itemsize)


class Order(NamedTuple):
    sign: int
    last_positive: int
    last_number: int
    lone_nan: int
    flip: int

    @classmethod
    def of(cls, dtype: DType, largest: bool) -> Self:
        sign, ones = 1 << 8 * dtype.itemsize - 1, 2**64 - 1
        flip = 0 if largest else ones
        if dtype.kind != "f":
            return cls(0, ones, ones, ones, flip ^ (sign if dtype.kind == "i" else 0))
        return cls(sign, sign - 1, _LAST_NUMBER.get(dtype, ones), sign if dtype.name in dtypes.FNUZ_FP8 else ones, flip)


class Rows(NamedTuple):
    data: View | None
    stride: int
    length: int
    is_aligned: bool

    @classmethod
    def of(cls, x: View, run: int = RUN) -> Self:
        starts = x.address % CHUNK_BYTES // x.itemsize | x.steps[0] | x.shape[1]
        return cls(x, x.steps[0], x.shape[1], symbols.apply(operator.not_, starts % run))


class Result(NamedTuple):
    values: View
    indices: View
    values_stride: int
    indices_stride: int


class Batch(NamedTuple):
    """Some of a call's rows, as a matrix whose rows' elements are adjacent."""

    x: View
    order: Order
    result: Result
    scratch: dict[str, View]  # the pieces that the method asked for
