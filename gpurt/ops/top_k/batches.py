"""Cuts arrays of any rank and strides into the matrices that the kernels take."""

import itertools
import math
from collections.abc import Iterator, Sequence

from gpurt import dtypes, layout, symbols
from gpurt.runtime import View


def cut(whole: Sequence[View], axis: int, most_rows: int) -> Iterator[list[View]]:
    """Matching views of at most that many rows, with ``axis`` last. They hold bits, which no copy will alter."""
    axis %= whole[0].ndim
    outer = [each[:axis] + each[axis + 1 :] for each in (whole[0].shape, *(array.strides for array in whole))]
    extents, *strides = zip(*layout.merge_axes(*outer) or [(1, *[0] * len(whole))], strict=True)
    split = next(i for i in range(len(extents)) if math.prod(extents[i + 1 :]) <= most_rows)
    step = most_rows // math.prod(extents[split + 1 :])
    firsts = [index * step for index in range(layout.ceil_div(extents[split], step))]  # It pins only their number.
    for start in itertools.product(*map(range, extents[:split]), firsts):
        shape = symbols.minimum(step, extents[split] - start[-1]), *extents[split + 1 :]
        yield [
            array.reinterpret(dtypes.BITS[array.itemsize]).strided(
                (*shape, array.shape[axis]),
                (*steps[split:], array.strides[axis]),
                sum(place * stride for place, stride in zip(start, steps, strict=False)),
            )
            for array, steps in zip(whole, strides, strict=True)
        ]


def is_matrix(array: View, axis: int = -1) -> bool:
    """Whether the rows along ``axis`` are evenly spaced, and their elements adjacent."""
    axis %= array.ndim
    outer = layout.merge_axes(*(each[:axis] + each[axis + 1 :] for each in (array.shape, array.strides)))
    return len(outer) <= 1 and (array.strides[axis] == array.itemsize or array.shape[axis] == 1)


def usable(array: View, scratch: View | None) -> View:
    """The array if the kernels can take it, and else a dense view of the scratch, with its shape and type."""
    if not scratch or is_matrix(array):
        return array
    return scratch.reinterpret(array.dtype).strided(array.shape, layout.dense_strides(array.shape, array.itemsize))


def as_matrix(array: View) -> View:
    if array.ndim == 2:
        return array
    ((rows, stride),) = layout.merge_axes(array.shape[:-1], array.strides[:-1]) or [(1, 0)]
    return array.strided((rows, array.shape[-1]), (stride, array.itemsize))
