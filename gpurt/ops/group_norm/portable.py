"""group_norm and its gradient on any device, through kernels_src/norm/group_*.cu.

Each has two passes over x, and between them a small launch that adds up the first pass's partials.
"""

import math
from typing import Any, NamedTuple, Self

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.families.norms import epilogue, portable
from gpurt.families.norms.axes import Axes, is_fastest, longest_run
from gpurt.families.norms.problem import NormOperands, NormProblem
from gpurt.families.norms.structs import Parameter
from gpurt.families.norms.tiles import THREADS, Design, Setting, Tensor, Tiling, Walk
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, dense_strides, next_power_of_two, same_layout
from gpurt.operands import activations
from gpurt.runtime import Queue, View, copies, elementwise, launch, views

_MOST_ACROSS = 64  # Wider strips would leave more partials.
_MOST_BUNDLED = 16  # One thread adds up a bundle.
_MOMENTS_FLOATS, _FORWARD_FLOATS, _BACKWARD_FLOATS = 4, 3, 6  # that a thread keeps for each of its channels


class _Groups(NamedTuple):
    statistics: View
    count_: int
    channels: Divisor

    @classmethod
    def of(cls, statistics: View, channels: int) -> Self:
        return cls(statistics, statistics.shape[1], Divisor.of(channels // statistics.shape[1]))


class _MomentsArguments(NamedTuple):
    tiling: Tiling
    partials: View
    x: Tensor
    bundle: int


class _StatisticsArguments(NamedTuple):
    statistics: View
    partials: View
    groups: int
    count_: int
    eps: float


class _ForwardArguments(NamedTuple):
    tiling: Tiling
    y: Tensor
    x: Tensor
    groups: _Groups
    epilogue: epilogue.Epilogue


class _Saved(NamedTuple):
    groups: _Groups
    weight: Parameter
    bias: Parameter


class _SumsArguments(NamedTuple):
    tiling: Tiling
    by_channel: View
    by_group: View
    dy: Tensor
    x: Tensor
    saved: _Saved
    bundle: int


class _BackwardArguments(NamedTuple):
    tiling: Tiling
    dx: Tensor
    dy: Tensor
    x: Tensor
    saved: _Saved
    totals: View


_MOMENTS = Variant("norm/group_moments.cu", "group_moments", _MomentsArguments)
_STATISTICS = Variant("norm/group_statistics.cu", "group_statistics", _StatisticsArguments).also(threads=THREADS)
_FORWARD = Variant("norm/group_forward.cu", "group_forward", _ForwardArguments).also(biased=True)
_SUMS = Variant("norm/group_gradient_sums.cu", "group_gradient_sums", _SumsArguments)
_BACKWARD = Variant("norm/group_backward.cu", "group_backward", _BackwardArguments)


def _design(channels_last: bool, run: int, setting: Setting, floats: int, itemsize: int) -> Design:
    """``itemsize`` counts all that is read for an element."""
    fixed, depth = floats * (run if channels_last else 1), setting.depth if run > 1 else 2 * setting.depth
    return Design.fitted(channels_last, run, depth, fixed, max(run * itemsize / 4, itemsize))


def _moments_design(channels_last: bool, run: int, setting: Setting, itemsize: int) -> Design:
    """This pass only reads, so it needs twice the loads in flight."""
    return _design(channels_last, run, setting._replace(depth=2 * setting.depth), _MOMENTS_FLOATS, itemsize)


def _block(design: Design, pixels: int, channels: int) -> tuple[int, int]:
    """The threads across the channels, and down the pixels. The contiguous axis has the first claim to them."""
    if design.channels_last:
        accesses = channels // design.run
        across = ceil_div(accesses, ceil_div(accesses, _MOST_ACROSS))
        return across, min(THREADS // across, pixels)
    down = min(next_power_of_two(ceil_div(pixels, design.run * design.depth)), THREADS)
    return min(THREADS // down, channels), down


def _walk(x: View, design: Design, setting: Setting) -> Walk:
    across, down = symbols.apply(_block, design, *x.shape[1:])
    return Walk(x, design, across, down, setting.waves)


def _bundle(walk: Walk, groups: int) -> tuple[int, int]:
    """The adjacent channels that share a partial, and the partials that a group then has."""
    channels = walk.tiling.channels // groups
    bundle = symbols.apply(math.gcd, channels, walk.width, _MOST_BUNDLED)
    return bundle, channels // bundle * walk.tiling.splits


def _axes(problem: NormProblem) -> Axes:
    shape, order, axis = problem.x.shape, problem.order, problem.axis
    inner = tuple(each for each in order if each != 0)
    pixels = tuple(each for each in inner if each != axis)
    return Axes((0,), pixels, axis, shape[axis] > 1 and is_fastest(axis, shape, inner))


def _find_statistics(statistics: View, x: View, axes: Axes, eps: float, setting: Setting, stream: Queue) -> None:
    design = _moments_design(axes.channels_last, longest_run((x, axes.contiguous)), setting, x.itemsize)
    walk, (samples, groups, _) = _walk(x, design, setting), statistics.shape
    bundle, count = _bundle(walk, groups)
    partials = views.new(stream, (samples * groups, count, 3), dtypes.FLOAT32)
    walk.launch(stream, _MOMENTS.also(x=x.dtype), partials, walk.tensor(x), bundle)
    arguments = _StatisticsArguments(statistics, partials, samples * groups, count, eps)
    launch(stream, _STATISTICS, elementwise.grid(stream.device, samples * groups), THREADS, arguments)


def _forward(
    problem: NormProblem, setting: Setting, operands: NormOperands, results: dict[str, View], stream: Queue
) -> None:
    axes = _axes(problem)
    x, after = axes.readable(operands.x, "x", stream), epilogue.prepare(operands, axes, stream)
    statistics = results.get("statistics") or views.new(stream, problem.statistics.shape, dtypes.FLOAT32)
    _find_statistics(statistics, x, axes, problem.eps, setting, stream)
    with axes.writable(results["y"], stream) as y:
        run = longest_run((x, axes.contiguous), (y, axes.contiguous), *after.read)
        design = _design(axes.channels_last, run, setting, _FORWARD_FLOATS, x.itemsize + after.itemsize)
        kernel = _FORWARD.also(x=x.dtype, y=y.dtype, **after.defines, **activations.defines(problem.activation))
        walk, groups = _walk(x, design, setting), _Groups.of(statistics, x.shape[2])
        walk.launch(stream, kernel, walk.tensor(y), walk.tensor(x), groups, after.arguments)


def _backward(
    problem: NormProblem, setting: Setting, operands: NormOperands, results: dict[str, View], stream: Queue
) -> None:
    axes, statistics = _axes(problem), operands.statistics
    assert operands.dy
    assert statistics
    x, dy = axes.readable(operands.x, "x", stream), axes.readable(operands.dy, "dy", stream)
    is_dense = same_layout(statistics.shape, statistics.strides, dense_strides(statistics.shape, statistics.itemsize))
    if not is_dense or statistics.address % (2 * statistics.itemsize):
        statistics = copies.clone(statistics, statistics.dtype, stream)
    (samples, groups, _), channels = statistics.shape, x.shape[2]
    parameters = Parameter.of(operands.weight), Parameter.of(operands.bias)
    saved = _Saved(_Groups.of(statistics, channels), *parameters)
    defines: dict[str, Any] = {"x": x.dtype, "y": dy.dtype, **activations.defines(problem.activation)}

    with axes.writable(results["dx"], stream) as dx:
        run = longest_run(*((each, axes.contiguous) for each in (x, dy, dx)))
        walk = _walk(x, _design(axes.channels_last, run, setting, _BACKWARD_FLOATS, x.itemsize + dy.itemsize), setting)
        bundle, count = _bundle(walk, groups)
        by_channel = views.new(stream, (samples * walk.tiling.splits, channels, 2), dtypes.FLOAT32)
        by_group = views.new(stream, (samples * groups, count, 2), dtypes.FLOAT32)
        totals = views.new(stream, statistics.shape, dtypes.FLOAT32)
        inputs = walk.tensor(dy), walk.tensor(x), saved
        walk.launch(stream, _SUMS.also(**defines), by_channel, by_group, *inputs, bundle)
        sums = portable.ByGroup(totals, by_group, count, samples * groups)
        portable.add_gradient_sums(results, by_channel, sums, stream)
        walk.launch(stream, _BACKWARD.also(**defines), walk.tensor(dx), *inputs, totals)


def _default_variants(target: Target) -> list[Variant]:
    found, wide = [_STATISTICS, portable.TOTALS], dtypes.BFLOAT16
    result = _FORWARD.also(x=wide, y=wide, **epilogue.FOLDED, activation="silu")
    gradients = [kernel.also(x=wide, y=wide, activation="silu") for kernel in (_SUMS, _BACKWARD)]
    for channels_last in (True, False):
        found.append(_moments_design(channels_last, 8, Setting(), 2).of(_MOMENTS.also(x=wide)))
        found.append(_design(channels_last, 8, Setting(), _FORWARD_FLOATS, 2).of(result))
        found += map(_design(channels_last, 8, Setting(), _BACKWARD_FLOATS, 4).of, gradients)
    return found


PORTABLE = portable.implementation(_forward, "a pass for the statistics, and one for the result", _default_variants)
PORTABLE_BACKWARD = portable.implementation(_backward, "a pass for the sums, and one for dx")
