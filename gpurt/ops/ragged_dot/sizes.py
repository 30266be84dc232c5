"""Group sizes: checked if they are on the host, and clipped by whoever reads them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from gpurt.layout import Ints
from gpurt.operands import Operand, Values, checks, staging
from gpurt.runtime import Queue, View, importing

Sizes: TypeAlias = Sequence[int] | Operand

_WHAT = "ragged_dot: group_sizes"


class GroupSizes(NamedTuple):
    """The groups' sizes as the kernels take them; see ragged_dot/sizes.cuh."""

    data: View | None
    stride: int
    count: int  # type: ignore[assignment]
    type: int

    @classmethod
    def of(cls, sizes: View | Ints, stream: Queue) -> Self:
        if not isinstance(sizes, View) and len(sizes) == 1:
            return cls(None, sizes[0], 1, 0)
        array = staging.kernel_integers(stream, sizes)
        return cls(array, array.steps[0], array.shape[0], staging.INTEGER_TYPES.index(array.dtype))


def read(given: Sizes) -> View | Ints:
    if (listed := checks.host_integers(given, _WHAT)) is not None:
        return listed
    sizes = importing.view(given, _WHAT)
    if sizes.dtype.kind not in "iu":
        raise TypeError(f"{_WHAT} holds {sizes.dtype}, and must hold integers")
    if sizes.ndim != 1:
        raise ValueError(f"{_WHAT} has shape {sizes.shape}, and must have one axis")
    return sizes


def check(sizes: Ints, total: int, units: str) -> None:
    if (least := min(sizes, default=0)) < 0:
        raise ValueError(f"{_WHAT}[{sizes.index(least)}] is {least}; none may be negative")
    if sum(sizes) > total:
        raise ValueError(f"{_WHAT} add up to {sum(sizes)}, but lhs has only {total} {units}")


def clipped_groups(sizes: Iterable[int], total: int) -> Iterator[slice]:
    """Each group's part of the ragged axis, as the kernels read the sizes."""
    start = 0
    for size in sizes:
        stop = min(start + max(int(size), 0), total)
        yield slice(start, stop)
        start = stop


def uneven_shares(groups: int) -> Values:
    """Each group's share of the rows, as uneven as a trained router's."""
    popularity = np.exp(0.5 * np.random.default_rng(0).normal(size=groups))
    return np.asarray(popularity / popularity.sum())
