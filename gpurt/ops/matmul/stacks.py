"""Arrays as an engine takes them: one stack of matrices, each contiguous along one axis."""

from __future__ import annotations

import math

from gpurt import layout
from gpurt.dtypes import DType
from gpurt.layout import Ints, round_up
from gpurt.libraries.gemm import Layout
from gpurt.ops import matrices
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import MAX_EXTENT
from gpurt.ops.script import Script
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array


def reshaped(array: Array, shape: Ints) -> Array | None:
    """None if no view has that shape."""
    strides = layout.reshaped_strides(array.shape, array.strides, array.itemsize, shape)
    return None if strides is None else array._view(shape, strides)


def stacked(array: Array, batch: Ints) -> Array | None:
    return reshaped(array._broadcast(batch + array.shape[-2:]), (math.prod(batch), *array.shape[-2:]))


def layout_of(stack: Array, row_major: bool | None = None) -> Layout | None:
    """None if no library can take it, or not in that order. Of two orders that fit, the better aligned wins."""
    size, found = stack.itemsize, []
    batch_stride = stack.strides[0] if len(stack) > 1 else 0
    for order in (True, False) if row_major is None else (row_major,):
        _, lines, length = stack.shape if order else stack.mT.shape
        _, leading, step = stack.strides if order else stack.mT.strides
        leading = leading if lines > 1 else round_up(length * size, CHUNK_BYTES)
        if (length == 1 or step == size) and length * size <= leading <= MAX_EXTENT * size and batch_stride >= 0:
            alignment = math.gcd(CHUNK_BYTES, stack._ptr, leading, batch_stride)
            found.append(Layout(stack._type, order, leading // size, batch_stride // size, alignment))
    return max(found, key=lambda each: each.alignment, default=None)


def padded(script: Script, shape: Ints, dtype: DType, row_major: bool = True, zeroed: bool = False) -> Array:
    """Scratch in which every row, or every column, starts on a chunk."""
    *batch, rows, columns = shape
    lines, length = (rows, columns) if row_major else (columns, rows)
    whole = script.scratch(matrices.padded_shape((*batch, lines, length), dtype), dtype, zeroed)
    return whole[..., :length] if row_major else whole[..., :length].mT


def in_place(array: Array, shape: Ints, dtype: DType, aligned: bool, row_major: bool | None) -> Array | None:
    """``array`` as a stack of this shape and type, if a view will do."""
    stack = stacked(array, shape[:-2]) if array.shape[-2:] == shape[-2:] and array._type is dtype else None
    found = None if stack is None else layout_of(stack, row_major)
    return stack if found and (found.alignment == CHUNK_BYTES or not aligned) else None


def arrange(
    script: Script, name: str, array: Array, shape: Ints, dtype: DType, aligned: bool, row_major: bool | None = None
) -> Array:
    """``array`` as a stack of this shape and type. It is copied, if it must be.

    Added columns are zero. Added rows hold anything, since they reach only sums that are dropped.
    """
    if (stack := in_place(array, shape, dtype, aligned, row_major)) is not None:
        return stack
    *batch, rows, columns = array.shape
    if math.prod(batch) == 1:
        array = array[(0,) * len(batch)]
    order = is_row_major(array) if row_major is None else row_major
    copy = padded(script, shape if array.ndim > 2 else shape[-2:], dtype, order, zeroed=shape[-1] > columns)
    note = f"{name} is {'copied to suit the engine' if array._type is dtype else f'widened to {dtype}'}"
    script.do(copies.copy, copy[..., :rows, :columns], array, note=note)
    stack = stacked(copy, shape[:-2])
    assert stack is not None
    return stack


def is_row_major(array: Array) -> bool:
    """The order that copies fastest and pads least."""
    *_, rows, columns = array.shape
    return rows == 1 or (columns > 1 and abs(array.strides[-1]) <= abs(array.strides[-2]))
