"""The structs that several of the convolution kernels take; see geometry.cuh and tensor.cuh."""

from typing import Annotated, NamedTuple, Self

from gpurt.families.structs import Divisor
from gpurt.layout import Ints
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.runtime import View


class _Axis(NamedTuple):
    outputs: Divisor
    taps: Divisor
    size: int
    stride: int
    dilation: int
    before: int


class KernelGeometry(NamedTuple):
    axes: Annotated[tuple[_Axis, ...], 3]

    @classmethod
    def of(cls, geometry: Geometry) -> Self:
        axes = (_Axis(Divisor.of(axis.outputs), Divisor.of(axis.taps), axis.size, *axis[2:5]) for axis in geometry)
        return cls(tuple(axes))


class Tensor(NamedTuple):
    data: View | None
    strides: Annotated[Ints, 5]

    @classmethod
    def of(cls, array: View | None) -> Self:
        return cls(array, (0,) * (5 - array.ndim) + array.steps if array else (0,) * 5)


class Frames(NamedTuple):
    history: Tensor
    x: Tensor
    history_frames: int

    @classmethod
    def of(cls, history: View | None, x: View) -> Self:
        return cls(Tensor.of(history), Tensor.of(x), history.shape[1] if history else 0)
