"""Group sizes: checked if they are on the host, and clipped by whoever reads them."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from gpurt.ops import matrices
from gpurt.ops.operands import Operand, Values
from gpurt.runtime import copies, importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

Sizes: TypeAlias = Sequence[int] | Operand

_GROUP_SIZES = struct.Struct("Qqii")  # see sizes.cuh


def view(given: Sizes) -> Array | Values:
    sizes: Array | Values
    if isinstance(given, list | tuple | range | np.ndarray) and not hasattr(given, "mask"):  # importing refuses a mask
        sizes = given if isinstance(given, np.ndarray) else np.array(given, object)  # an integer may pass 64 bits
        others = () if sizes.dtype.kind in "iu" else (size for size in sizes.flat if not _is_integer(size))
        wrong_type = next((type(size).__name__ for size in others), None)
    else:
        sizes = importing.view(given, "ragged_dot: group_sizes")
        wrong_type = None if sizes._type.kind in "iu" else sizes._type.name
    if wrong_type:
        raise TypeError(f"ragged_dot: group_sizes holds {wrong_type}, and must hold integers")
    if len(sizes.shape) != 1:
        raise ValueError(f"ragged_dot: group_sizes has shape {sizes.shape}, and must have one axis")
    return sizes


def checked(sizes: Values, total: int, units: str) -> Values:
    values = list(map(int, sizes.tolist()))
    if min(values, default=0) < 0:
        raise ValueError(f"ragged_dot: group_sizes[{values.index(min(values))}] is {min(values)}; none may be negative")
    if sum(values) > total:
        raise ValueError(f"ragged_dot: group_sizes add up to {sum(values)}, but lhs has only {total} {units}")
    return sizes.astype(np.int32)


def for_kernel(sizes: Array | Values, stream: Stream) -> tuple[Array, bytes]:
    """The sizes on the device, and their ``GroupSizes``."""
    if isinstance(sizes, Array):
        sizes = matrices.as_kernel_integers(sizes, stream)
    else:
        sizes = copies.from_small_host_array(sizes, stream)
    stride, kind = sizes.strides[0] // sizes._type.itemsize, matrices.INTEGER_TYPES.index(sizes._type)
    return sizes, _GROUP_SIZES.pack(sizes._ptr, stride, sizes.shape[0], kind)


def clipped_groups(sizes: Values, total: int) -> Iterator[slice]:
    """Each group's part of the ragged axis, as the kernels read the sizes."""
    start = 0
    for size in sizes.tolist():
        stop = min(start + max(size, 0), total)
        yield slice(start, stop)
        start = stop


def uneven_shares(groups: int) -> Values:
    """As a trained router's are."""
    popularity = np.exp(0.5 * np.random.default_rng(0).normal(size=groups))
    return np.asarray(popularity / popularity.sum())


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64)
