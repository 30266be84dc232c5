"""Cuts arrays of any rank and strides into the matrices that the kernels take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from gpurt import dtypes, layout
from gpurt.runtime import arrays
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_BITS = {size: dtypes.resolve(f"uint{8 * size}") for size in (1, 2, 4, 8)}


def cut(whole: Sequence[Array], axis: int, most_rows: int) -> Iterator[list[Array]]:
    """Matching views of at most that many rows, with ``axis`` last. They hold bits, which no copy will alter."""
    axis %= whole[0].ndim
    outer = [each[:axis] + each[axis + 1 :] for each in (whole[0].shape, *(array.strides for array in whole))]
    extents, *strides = zip(*layout.merge_axes(*outer) or [(1, *[0] * len(whole))], strict=True)
    split = next(i for i in range(len(extents)) if math.prod(extents[i + 1 :]) <= most_rows)
    step = most_rows // math.prod(extents[split + 1 :])
    for start in itertools.product(*map(range, extents[:split]), range(0, extents[split], step)):
        shape = min(step, extents[split] - start[-1]), *extents[split + 1 :]
        yield [
            array._reinterpret(_BITS[array.itemsize])._view(
                (*shape, array.shape[axis]),
                (*steps[split:], array.strides[axis]),
                sum(place * stride for place, stride in zip(start, steps, strict=False)),
            )
            for array, steps in zip(whole, strides, strict=True)
        ]


def is_matrix(shape: layout.Ints, strides: layout.Ints, itemsize: int, axis: int = -1) -> bool:
    """Whether the rows along ``axis`` are evenly spaced, and their elements adjacent."""
    axis %= len(shape)
    outer = layout.merge_axes(*(each[:axis] + each[axis + 1 :] for each in (shape, strides)))
    return len(outer) <= 1 and (shape[axis] == 1 or strides[axis] == itemsize)


def usable(array: Array, stream: Stream) -> Array:
    """The array if the kernels can take it, and else scratch of its shape."""
    if is_matrix(array.shape, array.strides, array.itemsize):
        return array
    return arrays.new(stream, array.shape, array._type, purpose="scratch")


def as_matrix(array: Array) -> Array:
    if array.ndim == 2:
        return array
    ((rows, stride),) = layout.merge_axes(array.shape[:-1], array.strides[:-1]) or [(1, 0)]
    return array._view((rows, array.shape[-1]), (stride, array.itemsize))
