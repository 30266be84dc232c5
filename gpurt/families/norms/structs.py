"""The structs in which the norms' kernels take arrays; see kernels_src/norm/tiles.cuh and parameters.cuh."""

from typing import NamedTuple, Self

from gpurt.families.norms.axes import Axes
from gpurt.operands import FLOATS
from gpurt.runtime import View


class Tensor(NamedTuple):
    data: View
    sample_stride: int
    stride: int

    @classmethod
    def of(cls, flat: View, axes: Axes) -> Self:
        return cls(flat, flat.steps[0], flat.steps[1 if axes.channels_last else 2])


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
