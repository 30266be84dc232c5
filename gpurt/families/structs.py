"""The structs in which kernels take arrays; see gpurt/matrix.cuh, gpurt/scales.cuh and gpurt/divisor.cuh."""

from typing import NamedTuple, Self

from gpurt.layout import ceil_div
from gpurt.operands import Factor
from gpurt.runtime import View


class Matrix(NamedTuple):
    data: View | None
    row_stride: int
    column_stride: int

    @classmethod
    def of(cls, array: View | None) -> Self:
        return cls(array, *array.steps[-2:]) if array else cls(None, 0, 0)


class Batch(NamedTuple):
    first: Matrix
    stride: int

    @classmethod
    def of(cls, array: View | None) -> Self:
        """One matrix is a batch of one."""
        return cls(Matrix.of(array), sum(array.steps[:-2]) if array else 0)


class Scales(NamedTuple):
    grid: Batch
    matrices: int
    lines: int
    depth: int
    unused: int = 0

    @classmethod
    def of(cls, factor: Factor) -> Self:
        """``factor`` is indexed (matrix if there are several, row or column, k)."""
        if (scales := factor.scales) is None:
            return cls(Batch.of(None), 1, 1, 1)
        return cls(Batch.of(scales.broadcast(scales.shape)), *(1, *factor.extents)[-3:])


class Divisor(NamedTuple):
    """``number * multiplier >> shift`` is ``number // value`` for every number below 2^31."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> Self:
        # The multiplier errs by less than value / 2^shift, so the product errs by less than one value's share of 1.
        shift = 31 + (value - 1).bit_length()
        return cls(value, ceil_div(1 << shift, value), shift)
