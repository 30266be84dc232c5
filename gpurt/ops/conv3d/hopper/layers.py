"""What the Hopper kernels need of a convolution, forward or backward; see kernels_src/conv3d/hopper/problem.cuh."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from gpurt import symbols
from gpurt.backends.protocol import TensorMap
from gpurt.families import hopper
from gpurt.layout import Ints
from gpurt.ops.conv3d import packing
from gpurt.ops.conv3d.geometry import ZEROS, Axis, Geometry, Modes, modes_of
from gpurt.ops.conv3d.problem import ConvProblem
from gpurt.runtime import View

P = TypeVar("P")
D = TypeVar("D")
MapAxes: TypeAlias = tuple[Ints, Ints]  # the extents and strides of a tensor map

LONGEST_BOX, LONGEST_STEP, FURTHEST_CORNER = 256, 8, 15  # TMA's limits
TOO_WIDE = "cannot hold the input that this filter, stride and dilation reach"

_CANDIDATES = 6  # for the autotuner


class FilterAxis(NamedTuple):
    taps: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @classmethod
    def of(cls, axis: Axis) -> Self:
        return cls(axis.taps, axis.stride, axis.dilation if axis.taps > 1 else 1)


class Layer(NamedTuple):
    """All that shapes a design, apart from how many pixels there are. Its defaults suit a typical layer."""

    channels: int  # of a group, padded to whole chunks
    filters: int  # of a group
    axes: tuple[FilterAxis, ...] = (FilterAxis(3, 1, 1),) * 3
    groups: int = 1
    modes: Modes = ZEROS
    fits_im2col: bool = True
    has_residual: bool = False
    phasing: tuple[FilterAxis, ...] = ()  # of the filter whose data gradient it is, if it takes all phases at once
    has_history: bool = False
    itemsize: int = 2  # or 4, for TF32

    @property
    def channel_bytes(self) -> int:
        return self.channels * self.itemsize

    @property
    def phases(self) -> int:
        return math.prod(axis.stride for axis in self.phasing)

    @classmethod
    def of(cls, problem: ConvProblem, axes: Geometry) -> Self:
        """``axes`` are those of the whole problem, or of one slab of it."""
        corners = (each for axis in axes for each in (axis.before, axis.after, axis.span - 1))
        fits = all(axis.stride <= LONGEST_STEP for axis in axes) and all(each <= FURTHEST_CORNER for each in corners)
        sizes = packing.padded(problem.group_channels, problem.dtype), problem.group_filters
        phasing = tuple([FilterAxis(each.taps, each.stride, 1) for each in problem.phasing])
        filter_axes, groups = tuple(map(FilterAxis.of, axes)), problem.settings.groups
        has_residual, has_history, itemsize = bool(problem.residual), bool(problem.history), problem.dtype.itemsize
        return cls(*sizes, filter_axes, groups, modes_of(axes), fits, has_residual, phasing, has_history, itemsize)


TYPICAL = [(Layer(channels, channels), (1, 64, 64, 64)) for channels in (32, 64, 128)]  # each with its pixels


class Pixels(NamedTuple):
    data: View | None
    sample_stride: int
    strides: Annotated[Ints, 3]

    @classmethod
    def of(cls, array: View | None) -> Self:
        steps = array.steps if array else (0,) * 4
        return cls(array, steps[0], steps[1:4])


def refusal(problem: ConvProblem, has_tf32: bool = True) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    if problem.dtype not in hopper.WIDE_TYPES:
        if not (has_tf32 and problem.tf32):
            return f"needs bfloat16 or float16{' or TF32' * has_tf32}, and the operands are {problem.dtype}"
        if modes_of(problem.geometry)[1:] != ZEROS[1:]:
            return "pads the height and the width only with zeros in TF32"
    if 0 in (*problem.x.shape, problem.filters):
        return "needs at least one sample, channel and filter"
    return "would multiply little but padding in groups this thin" if problem.has_thin_groups else None


def workload(problem: ConvProblem) -> tuple[Layer, Ints, int]:
    """What designs are ranked for: the layer, the result's pixels and the multiprocessors."""
    return Layer.of(problem, problem.geometry), problem.pixels, problem.device.info.multiprocessors


def candidates(problem: ConvProblem, ranked: Callable[[Layer, Ints, int, int], list[D]]) -> Iterator[D]:
    """The best few designs. In a trace each is a Symbol, so one script serves whichever design a size calls for."""
    yield symbols.apply(ranked, *workload(problem), 1)[0]
    yield from itertools.islice(symbols.apply(ranked, *workload(problem), _CANDIDATES), 1, None)


class DesignRunner(Generic[P, D]):
    """Its design may be a Symbol, so a subclass reads it only through ``symbols.apply``."""

    def __init__(self, problem: P, design: D) -> None:
        self.problem, self.design = problem, design

    @property
    def name(self) -> str:
        return str(symbols.pin(self.design))

    @property
    def description(self) -> str:
        return str(symbols.pin(self.design).describe())


def input_map(itemsize: int, *layout: Any, swizzled: bool = True) -> TensorMap:
    # TMA rounds float32, which wgmma itself would truncate.
    return TensorMap(itemsize, *layout)._replace(swizzle=None if swizzled else 0, element="tf32" * (itemsize == 4))


def map_axes(array: View) -> MapAxes:
    return array.shape[::-1], tuple(map(hopper.checked_stride, array.shape[:4], array.strides[:4]))[::-1]
