"""Ways to merge or split a product into others that suit an engine better. Factors are indexed [..., row, k]."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gpurt import symbols
from gpurt.operands import CHUNK_BYTES, MAX_EXTENT, Factor
from gpurt.operands.specs import padded_shape
from gpurt.ops.matmul import batches
from gpurt.runtime import Queue, View

# Staggering reads b once for each part, so the parts must be tall, and worth their launches.
WORTH_STAGGERING_ROWS, WORTH_STAGGERING_SIZE = 2048, 1 << 26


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
        batches.arrange(stream, name, data, padded_shape(data.shape, data.dtype), data.dtype, True, row_major=True)[0]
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
