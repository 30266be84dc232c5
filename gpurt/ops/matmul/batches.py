"""Arranges a product as an engine takes it: strided batches of matrices, each contiguous along one axis.

A product may first be merged or split into others that suit the engine better. Factors are indexed [..., row, k].
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gpurt import symbols
from gpurt.dtypes import DType
from gpurt.layout import Ints, round_up
from gpurt.libraries.gemm import Layout
from gpurt.operands import CHUNK_BYTES, MAX_EXTENT, Factor, staging
from gpurt.operands.specs import padded_shape
from gpurt.runtime import Queue, View

# Staggering reads b once for each part, so the parts must be tall, and worth their launches.
WORTH_STAGGERING_ROWS, WORTH_STAGGERING_SIZE = 2048, 1 << 26


def flattened(array: View, batch: Ints) -> View | None:
    """A view that is broadcast to these batch axes, and has them merged into one."""
    strides = array.broadcast(batch + array.shape[-2:]).strides
    merged = array.strided(batch, strides[:-2]).reshaped((math.prod(batch),))
    return merged and array.strided(merged.shape + array.shape[-2:], merged.strides + strides[-2:])


def layout_of(matrices: View, row_major: bool | None = None) -> Layout | None:
    """The batch's layout, or None if no library takes it in that order. If both orders fit, the better aligned wins."""
    size, found = matrices.itemsize, []
    batch_stride = matrices.strides[0] if matrices.shape[0] > 1 else 0
    for order in (True, False) if row_major is None else (row_major,):
        stored = matrices if order else matrices.mT
        (_, lines, length), (_, leading, step) = stored.shape, stored.strides
        leading = leading if lines > 1 else round_up(length * size, CHUNK_BYTES)
        if (step == size or length == 1) and length * size <= leading <= MAX_EXTENT * size and batch_stride >= 0:
            alignment = symbols.apply(math.gcd, CHUNK_BYTES, matrices.address % CHUNK_BYTES, leading, batch_stride)
            found.append(Layout(matrices.dtype, order, leading // size, batch_stride // size, alignment))
    return max(found, key=lambda each: each.alignment, default=None)


def in_place(array: View, shape: Ints, dtype: DType, aligned: bool, row_major: bool | None) -> View | None:
    """``array`` as a batch of this shape and type, if a view will do."""
    matrices = flattened(array, shape[:-2]) if array.dtype is dtype and array.shape[-2:] == shape[-2:] else None
    found = matrices and layout_of(matrices, row_major)
    return matrices if found and (not aligned or found.alignment == CHUNK_BYTES) else None


def arrange(
    stream: Queue, name: str, array: View, shape: Ints, dtype: DType, aligned: bool, row_major: bool | None = None
) -> View:
    """``array`` as a batch of this shape and type. It is copied, if it must be.

    Added columns are zero. Added rows hold anything, since they reach only results that are dropped.
    """
    if matrices := in_place(array, shape, dtype, aligned, row_major):
        return matrices
    *batch, rows, columns = array.shape
    array = array[(0,) * len(batch)] if math.prod(batch) == 1 else array.broadcast((*shape[:-2], rows, columns))
    order = is_row_major(array) if row_major is None else row_major
    copy = staging.padded(stream, shape[-array.ndim :], dtype, order, zeroed=shape[-1] > columns)
    note = f"{name} is {'copied to suit the engine' if array.dtype is dtype else f'widened to {dtype}'}"
    matrices = flattened(staging.copied_in(stream, array, copy, note), shape[:-2])
    assert matrices
    return matrices


def is_row_major(array: View) -> bool:
    """Whether that is the order that copies fastest and pads least."""
    *_, rows, columns = array.shape
    return rows == 1 or (columns > 1 and abs(array.strides[-1]) <= abs(array.strides[-2]))


class Result(NamedTuple):
    """Arrays of one shape, [..., m, n]."""

    out: View
    c: View | None
    bias: View | None

    def map(self, view: Callable[[View], View]) -> "Result":
        return Result(view(self.out), self.c and view(self.c), self.bias and view(self.bias))


Product: TypeAlias = tuple[Factor, Factor, Result]


def folded(a: Factor, b: Factor, result: Result) -> Product:
    """A batch that shares one b as a single tall product, if views can express that."""
    *batch, m, _ = result.out.shape
    if not batch or math.prod(b.data.shape[:-2]) > 1:
        return a, b, result
    while b.data.ndim > 2:
        b = b.at(0)
    rows = math.prod(batch) * m
    count = 1 if a.scales is None else a.scales.size // a.scales.shape[-1]
    if rows > MAX_EXTENT or count not in (1, rows):
        return a, b, result
    arrays = a.data, a.scales, *result
    heights = rows, count, rows, rows, rows
    views = [each and each.reshaped((height, each.shape[-1])) for each, height in zip(arrays, heights, strict=True)]
    data, scales, out, c, bias = views
    if data is None or out is None or views.count(None) > arrays.count(None):
        return a, b, result
    return Factor(data, scales, (rows // count, *a.extents[-1:])), b, Result(out, c, bias)


def one_by_one(a: Factor, b: Factor, result: Result) -> Iterator[Product]:
    if result.out.ndim == 2:
        yield a, b, result
        return
    for index in range(result.out.shape[0]):
        one, other = (each.at(index) if each.data.ndim == result.out.ndim else each for each in (a, b))
        yield from one_by_one(one, other, result.map(operator.itemgetter(index)))


def gains_by_staggering(a: Factor, b: Factor, result: Result) -> bool:
    out = result.out
    plain = a.scales is None and b.scales is None and result.c is None and a.data.dtype is b.data.dtype is out.dtype
    if not (plain and out.ndim == 2 and out.strides[1] == out.itemsize and out.strides[0] % CHUNK_BYTES):
        return False
    return out.size >= WORTH_STAGGERING_SIZE and out.shape[0] >= WORTH_STAGGERING_ROWS and out.shape[1] > CHUNK_BYTES


def staggered(stream: Queue, a: Factor, b: Factor, result: Result) -> Iterator[Product]:
    """Products that write an out with misaligned rows in place, and yet see only aligned ones.

    Every few rows the misalignment repeats. So each such set of rows is aligned from some early column
    on, and the columns that it leaves out at either edge are two thin products of their own.
    """
    out = result.out
    (m, n), chunk = out.shape, CHUNK_BYTES // out.itemsize
    left, right = (
        arrange(stream, name, data, padded_shape(data.shape, data.dtype), data.dtype, True, row_major=True)[0]
        for name, data in (("a", a.data), ("b", b.data))
    )

    def part(rows: slice, columns: slice) -> Product:
        return Factor(left[rows]), Factor(right[columns]), result.map(operator.itemgetter((rows, columns)))

    yield from (part(slice(m), edge) for edge in (slice(chunk), slice(n - chunk, n)))
    period = CHUNK_BYTES // symbols.decide(math.gcd, out.strides[0], CHUNK_BYTES)
    stream.note(f"all but its edges are written in place, by {period} staggered products")
    for first in range(period):
        start = -(out[first].address % CHUNK_BYTES) % CHUNK_BYTES // out.itemsize
        yield part(slice(first, m, period), slice(start, n - (n - start) % chunk))
