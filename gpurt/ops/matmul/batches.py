"""Arrays as an engine takes them: a strided batch of matrices, each contiguous along one axis."""

import math

from gpurt import symbols
from gpurt.dtypes import DType
from gpurt.layout import Ints, round_up
from gpurt.libraries.gemm import Layout
from gpurt.operands import CHUNK_BYTES, MAX_EXTENT, staging
from gpurt.runtime import Queue, View


def flattened(array: View, batch: Ints) -> View | None:
    """A view that is broadcast to these batch axes, and has them merged into one."""
    strides = array.broadcast(batch + array.shape[-2:]).strides
    merged = array.strided(batch, strides[:-2]).reshaped((math.prod(batch),))
    return merged and array.strided(merged.shape + array.shape[-2:], merged.strides + strides[-2:])


def layout_of(matrices: View, row_major: bool | None = None) -> Layout | None:
    """None if no library can take the batch, or not in that order. Of two orders that fit, the better aligned wins."""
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
