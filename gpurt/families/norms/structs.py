"""The structs in which the norms' kernels take vectors; see kernels_src/norm/parameters.cuh."""

from typing import NamedTuple, Self

from gpurt.operands import FLOATS
from gpurt.runtime import View


class Parameter(NamedTuple):
    data: View | None
    stride: int
    type: int

    @classmethod
    def of(cls, array: View | None) -> Self:
        """The array's last axis is the channel."""
        return cls(array, array.steps[-1], FLOATS.index(array.dtype)) if array else cls(None, 0, 0)


class ParameterGradient(NamedTuple):
    data: View | None
    type: int

    @classmethod
    def of(cls, dense: View | None) -> Self:
        return cls(dense, FLOATS.index(dense.dtype) if dense else 0)
