"""Arithmetic on shapes and strides. Strides are in bytes, and any size may be a Symbol."""

import functools
import math
import numbers
import operator
import struct
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias, cast

import numpy as np

from gpurt import symbols

Ints: TypeAlias = tuple[int, ...]

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 4, 1), (0, 4, 1, 2, 3)  # They permute NCDHW to NDHWC, and back.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _integer(value: Any) -> Any:
    return value if type(value) is symbols.Symbol and type(value.value) is int else operator.index(value)


def as_int(value: int, what: str) -> int:
    try:
        return cast(int, _integer(value))
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None


def as_float(value: Any, what: str, itemsize: int = 8) -> float:
    """A real number that a float of this size holds without overflow. Infinities and NaN pass."""
    if type(value) is symbols.Symbol:  # A script repeats this check on each new value.
        return symbols.apply(as_float, value, what, itemsize)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}")
    try:
        struct.pack("=f" if itemsize == 4 else "=d", number := float(value))
    except OverflowError:
        raise ValueError(f"{what} is too large for float{8 * itemsize}") from None
    return number


def as_ints(value: int | Iterable[int], what: str) -> Ints:
    """An integer, or several, as a tuple."""
    try:
        return tuple(map(_integer, value if isinstance(symbols.example(value), Iterable) else [value]))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{what} must be an integer or a sequence of integers, not {value!r}") from None


def as_shape(value: int | Iterable[int]) -> Ints:
    shape = as_ints(value, "shape")
    if any(extent < 0 for extent in shape):
        raise ValueError(f"shape {shape} has a negative extent")
    return shape


def dense_strides(shape: Ints, itemsize: int, order: Sequence[int] | None = None) -> Ints:
    """Strides without gaps. ``order`` lists the axes from slowest to fastest; C order by default."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis] or 1
    return tuple(strides)


def memory_order(strides: Ints) -> list[int]:
    """The axes from slowest to fastest. With a broadcast axis that says little, so it is C order."""
    axes = range(len(strides))
    return list(axes) if 0 in strides else sorted(axes, key=lambda axis: -abs(strides[axis]))


def same_layout(shape: Ints, first: Ints, second: Ints) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in shape or all(extent == 1 or a == b for extent, a, b in zip(shape, first, second, strict=True))


def is_dense(shape: Ints, strides: Ints, itemsize: int) -> bool:
    """Whether the elements fill their memory, in any order of the axes."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return same_layout(shape, strides, dense_strides(shape, itemsize, order))


def span(shape: Ints, strides: Ints, itemsize: int) -> tuple[int, int]:
    """The offsets of the first byte and past the last one, from element zero."""
    low, high = 0, itemsize
    for extent, stride in zip(shape, strides, strict=True):
        if not extent:
            return 0, 0
        if stride < 0:
            low += stride * (extent - 1)
        else:
            high += stride * (extent - 1)
    return low, high


def may_repeat(shape: Ints, strides: Ints, itemsize: int) -> bool:
    """Whether two indices may name one element. No slice or transpose of a dense array does."""
    reach = itemsize
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride < reach:
            return 0 not in shape
        reach += stride * (extent - 1)
    return False


@functools.lru_cache(maxsize=1024)
def overlap(first: tuple[Ints, Ints, int], second: tuple[Ints, Ints, int], distance: int) -> bool:
    """Whether two arrays share a byte, or might and it is too hard to tell. Each is a shape, strides and item size."""

    def stand_in(shape: Ints, strides: Ints, itemsize: int, address: int) -> Any:  # NumPy only does arithmetic on it.
        interface = {
            "data": (address, True),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    try:
        return np.shares_memory(stand_in(*first, 2**62), stand_in(*second, 2**62 + distance), max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def broadcast_strides(shape: Ints, strides: Ints, target: Ints) -> Ints | None:
    """Strides that stretch an array to ``target`` by NumPy's rules, or None if it cannot be."""
    added = len(target) - len(shape)
    if added < 0 or any(have not in (1, want) for have, want in zip(shape, target[added:], strict=True)):
        return None
    return (0,) * added + tuple(0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))


def merge_axes(shape: Ints, *strides: Ints) -> list[Ints]:
    """(extent, *strides) for the fewest axes that walk all the arrays in the same order."""
    merged: list[Ints] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if merged and all(outer == step * extent for outer, step in zip(merged[-1][1:], steps, strict=True)):
            extent *= merged.pop()[0]
        merged.append((extent, *steps))
    return merged


def infer_shape(wanted: Ints, shape: Ints) -> Ints:
    """``wanted`` with its -1 filled in, so that it holds as many elements as ``shape``."""
    size, known = math.prod(shape), math.prod(extent for extent in wanted if extent != -1)
    filled = wanted
    if wanted.count(-1) == 1 and known > 0:
        filled = tuple(size // known if extent == -1 else extent for extent in wanted)
    if math.prod(filled) != size or any(extent < 0 for extent in filled):
        raise ValueError(f"cannot reshape {shape}, which has {size} elements, to {wanted}")
    return filled


def reshaped_strides(shape: Ints, strides: Ints, itemsize: int, target: Ints) -> Ints | None:
    """Strides that view the same elements, in C order, as ``target``; None if that needs a copy."""
    if 0 in shape:
        return dense_strides(target, itemsize)
    runs = merge_axes(shape, strides)
    result, left, stride = [], 1, itemsize
    for extent in reversed(target):
        if left == 1 and extent != 1:
            left, stride = runs.pop()
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(result))


def index(shape: Ints, strides: Ints, key: Any) -> tuple[int, Ints, Ints]:
    """The offset, shape and strides of ``array[key]``, for NumPy's basic indexing."""
    items = key if isinstance(key, tuple) else (key,)
    ellipses = sum(item is Ellipsis for item in items)
    unnamed = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if ellipses > 1 or unnamed < 0:
        raise IndexError(f"{key!r} has too many indices for shape {shape}")

    offset, axis = 0, 0
    axes: list[tuple[int, int]] = []
    for item in items if ellipses else (*items, Ellipsis):
        if item is None:
            axes.append((1, 0))
        elif item is Ellipsis:
            axes += zip(shape[axis : axis + unnamed], strides[axis : axis + unnamed], strict=True)
            axis += unnamed
        elif isinstance(item, slice):
            start, count, step = 0, shape[axis], 1
            if not (item.start is item.stop is item.step is None):
                start, count, step = symbols.apply(_sliced, count, item.start, item.stop, item.step)
            offset += start * strides[axis]
            axes.append((count, strides[axis] * step))
            axis += 1
        else:
            offset += _position(item, axis, shape[axis]) * strides[axis]
            axis += 1
    return offset, tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes)


def _sliced(extent: int, *bounds: int | None) -> tuple[int, int, int]:
    """The first position, the count and the step."""
    chosen = range(extent)[slice(*bounds)]
    return chosen.start if chosen else 0, len(chosen), chosen.step if len(chosen) > 1 else 1


def _position(item: Any, axis: int, extent: int) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "shape", None):
        raise TypeError(f"an Array takes integers, slices, None and ... as indices, not {type(item).__name__}")
    position: int = _integer(item)
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is outside axis {axis}, which has {extent} elements")
    return position + extent if position < 0 else position
