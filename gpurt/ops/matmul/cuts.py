"""Ways to regroup a product into others that suit an engine better. Factors are indexed [..., row, k]."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gpurt.ops import matrices
from gpurt.ops.factors import Factor
from gpurt.ops.matmul import stacks
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import MAX_EXTENT
from gpurt.ops.script import Script
from gpurt.runtime.arrays import Array

# Staggering reads b once for each part, so the parts must be tall, and worth their launches.
WORTH_STAGGERING_ROWS, WORTH_STAGGERING_SIZE = 2048, 1 << 26


class Result(NamedTuple):
    """Arrays of one shape, [..., m, n]."""

    out: Array
    c: Array | None
    bias: Array | None

    def map(self, view: Callable[[Array], Array]) -> Result:
        return Result(view(self.out), *(None if array is None else view(array) for array in self[1:]))


Product: TypeAlias = tuple[Factor, Factor, Result]


def folded(a: Factor, b: Factor, result: Result) -> Product:
    """A batch that shares one b as a single tall product, if views can say so."""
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
    views = [
        None if array is None else stacks.reshaped(array, (height, array.shape[-1]))
        for array, height in zip(arrays, (rows, count, rows, rows, rows), strict=True)
    ]
    data, scales, out, c, bias = views
    if data is None or out is None or views.count(None) > arrays.count(None):
        return a, b, result
    return Factor(data, scales, (rows // count, *a.extents[-1:])), b, Result(out, c, bias)


def one_by_one(a: Factor, b: Factor, result: Result) -> Iterator[Product]:
    if result.out.ndim == 2:
        yield a, b, result
        return
    for index in range(len(result.out)):
        one, other = (each.at(index) if each.data.ndim == result.out.ndim else each for each in (a, b))
        yield from one_by_one(one, other, result.map(operator.itemgetter(index)))


def gains_by_staggering(a: Factor, b: Factor, result: Result) -> bool:
    out = result.out
    plain = a.scales is None and b.scales is None and result.c is None and a.data._type is b.data._type is out._type
    large = out.ndim == 2 and len(out) >= WORTH_STAGGERING_ROWS and out.size >= WORTH_STAGGERING_SIZE
    if not (plain and large):
        return False
    return out.strides[1] == out.itemsize and out.shape[1] > CHUNK_BYTES and out.strides[0] % CHUNK_BYTES > 0


def staggered(script: Script, a: Factor, b: Factor, result: Result) -> Iterator[Product]:
    """Products that write an out with misaligned rows in place, and yet see only aligned ones.

    Every few rows the misalignment repeats. So each such set of rows is aligned from some early column
    on, and the columns that it leaves out at either edge are two thin products of their own.
    """
    out = result.out
    (m, n), chunk = out.shape, CHUNK_BYTES // out.itemsize

    def in_chunks(name: str, data: Array) -> Array:
        shape = matrices.padded_shape(data.shape, data._type)
        return stacks.arrange(script, name, data, shape, data._type, aligned=True, row_major=True)[0]

    left, right = in_chunks("a", a.data), in_chunks("b", b.data)

    def part(rows: slice, columns: slice) -> Product:
        return Factor(left[rows]), Factor(right[columns]), result.map(operator.itemgetter((rows, columns)))

    yield from (part(slice(m), edge) for edge in (slice(chunk), slice(n - chunk, n)))
    period = CHUNK_BYTES // math.gcd(out.strides[0], CHUNK_BYTES)
    script.notes[f"all but its edges are written in place, by {period} staggered products"] = None
    for first in range(period):
        start = -out[first]._ptr % CHUNK_BYTES // out.itemsize
        yield part(slice(first, m, period), slice(start, n - (n - start) % chunk))
