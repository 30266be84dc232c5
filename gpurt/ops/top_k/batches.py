"""Runs a method on arrays of any rank and strides, by cutting them into the matrices that the kernels take.

The structs that every kernel is given are those of order.cuh and rows.cuh.
"""

import abc
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.operands import CHUNK_BYTES
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem
from gpurt.runtime import Queue, View, copies, views
from gpurt.symbols import apply, maximum, minimum

SCRATCH_BYTES = 256 << 20  # unless one row needs more
_MOST_ROWS = 1 << 21  # AMD counts a grid's threads in 32 bits.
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
        return cls(x, x.steps[0], x.shape[1], apply(operator.not_, starts % run))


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


class Method(abc.ABC):
    """A runner. ``scratch`` names the pieces of scratch that it needs, with the bytes that a row takes in each."""

    def __init__(self, problem: TopKProblem, **scratch: int) -> None:
        self.problem, self._scratch = problem, scratch

    @abc.abstractmethod
    def run(self, batch: Batch, stream: Queue) -> None: ...

    def __call__(self, operands: TopKOperands, out: tuple[View, View], stream: Queue) -> None:
        problem, axis, whole, row_bytes = self.problem, self.problem.axis, [operands.x, *out], dict(self._scratch)
        for name, array in zip(names := ("x", "values", "indices"), whole, strict=True):
            if not _is_matrix(array, axis):
                stream.note("strided rows go through scratch")
                row_bytes[name] = array.shape[axis] * array.itemsize
        most_rows = minimum(maximum(SCRATCH_BYTES // (sum(row_bytes.values()) or 1), 1), _MOST_ROWS)
        rows = minimum(problem.rows, most_rows)
        scratch = {name: views.new(stream, (rows * each,), dtypes.UINT8) for name, each in row_bytes.items()}
        is_ready = len(row_bytes) == len(self._scratch) and operands.x.ndim == 2 and axis in (1, -1)
        for part in [whole] if is_ready and problem.rows <= most_rows else _cut(whole, axis, most_rows):
            usable = list(map(_usable, part, map(scratch.get, names)))
            if usable[0] is not part[0]:
                copies.copy(usable[0], part[0], stream)
            x, values, indices = map(_as_matrix, usable)
            result = Result(values, indices, values.steps[0], indices.steps[0])
            self.run(Batch(x, Order.of(problem.x.dtype, problem.largest), result, scratch), stream)
            for target, written in zip(part[1:], usable[1:], strict=True):
                if written is not target:
                    copies.copy(target, written, stream)


def _cut(whole: Sequence[View], axis: int, most_rows: int) -> Iterator[list[View]]:
    """Matching views of at most that many rows, with ``axis`` last. They hold bits, which no copy will alter."""
    axis %= whole[0].ndim
    outer = [each[:axis] + each[axis + 1 :] for each in (whole[0].shape, *(array.strides for array in whole))]
    extents, *strides = zip(*layout.merge_axes(*outer) or [(1, *[0] * len(whole))], strict=True)
    split = next(i for i in range(len(extents)) if math.prod(extents[i + 1 :]) <= most_rows)
    step = most_rows // math.prod(extents[split + 1 :])
    firsts = [index * step for index in range(layout.ceil_div(extents[split], step))]  # It pins only their number.
    for start in itertools.product(*map(range, extents[:split]), firsts):
        shape = minimum(step, extents[split] - start[-1]), *extents[split + 1 :]
        yield [
            array.reinterpret(dtypes.BITS[array.itemsize]).strided(
                (*shape, array.shape[axis]),
                (*steps[split:], array.strides[axis]),
                sum(place * stride for place, stride in zip(start, steps, strict=False)),
            )
            for array, steps in zip(whole, strides, strict=True)
        ]


def _is_matrix(array: View, axis: int = -1) -> bool:
    """Whether the rows along ``axis`` are evenly spaced, and their elements adjacent."""
    axis %= array.ndim
    outer = layout.merge_axes(*(each[:axis] + each[axis + 1 :] for each in (array.shape, array.strides)))
    return len(outer) <= 1 and (array.strides[axis] == array.itemsize or array.shape[axis] == 1)


def _usable(array: View, scratch: View | None) -> View:
    """The array if the kernels can take it, and else a dense view of the scratch, with its shape and type."""
    if not scratch or _is_matrix(array):
        return array
    return scratch.reinterpret(array.dtype).strided(array.shape, layout.dense_strides(array.shape, array.itemsize))


def _as_matrix(array: View) -> View:
    if array.ndim == 2:
        return array
    ((rows, stride),) = layout.merge_axes(array.shape[:-1], array.strides[:-1]) or [(1, 0)]
    return array.strided((rows, array.shape[-1]), (stride, array.itemsize))
