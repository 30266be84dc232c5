"""rms_norm and its gradient on any device, through kernels_src/norm/rms_*.cu."""

from typing import Any, NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.families.norms import epilogue, portable
from gpurt.families.norms.axes import Axes, is_fastest, longest_run
from gpurt.families.norms.problem import NormOperands, NormProblem
from gpurt.families.norms.structs import Parameter
from gpurt.families.norms.tiles import Setting, Tensor, Tiling, Walk
from gpurt.jit.build import Variant
from gpurt.operands import Spec, activations
from gpurt.ops.rms_norm import blocks
from gpurt.ops.rms_norm.blocks import Needs
from gpurt.runtime import Queue, View, views


class _PixelSums(NamedTuple):
    by_strip: View | None
    lanes: int
    segments: int


class _ForwardArguments(NamedTuple):
    tiling: Tiling
    y: Tensor
    kept: Tensor
    x: Tensor
    pixel_sums: _PixelSums
    epilogue: epilogue.Epilogue
    eps: float


class _BackwardArguments(NamedTuple):
    tiling: Tiling
    dx: Tensor
    dy: Tensor
    x: Tensor
    kept: Tensor
    by_channel: View | None
    pixel_sums: _PixelSums
    weight: Parameter
    bias: Parameter


_FORWARD = Variant("norm/rms_forward.cu", "rms_forward", _ForwardArguments)
_BACKWARD = Variant("norm/rms_backward.cu", "rms_backward", _BackwardArguments)


def _forward_needs(channels_last: bool, run: int, itemsize: int, biased: bool, others: int = 0) -> Needs:
    """``others`` are the bytes that are read beside each element."""
    return Needs(channels_last, run, itemsize, 1 + biased, 1, itemsize + others, reads_ahead=0 if others else 1)


def _backward_needs(channels_last: bool, run: int, itemsize: int, biased: bool, dy_itemsize: int = 2) -> Needs:
    """An element's dy gives way to its gradient, in float32."""
    is_busy = not channels_last and itemsize == 2  # Its instructions limit it, and reading ahead adds to them.
    reads_ahead = 0 if is_busy or dy_itemsize != itemsize else 2
    return Needs(channels_last, run, itemsize, 2 + 2 * biased, 2, itemsize + 4, reads_ahead)


def _axes(problem: NormProblem, operands: NormOperands, result: View) -> Axes:
    order, axis = problem.order, problem.axis
    if not is_fastest(axis, problem.x.shape, order):
        return Axes(order[: order.index(axis)], order[order.index(axis) + 1 :], axis, channels_last=False)
    others = tuple(each for each in order if each != axis)
    # A tile stays within a sample, so one long sample is best.
    merged = Axes((), others, axis, channels_last=True)
    arrays = filter(None, (operands.x, operands.dy, result))
    is_modulated = operands.scale or operands.shift
    if len(others) < 2 or (not is_modulated and all(map(merged.flat, arrays))):
        return merged
    return Axes(others[:1], others[1:], axis, channels_last=True)


def _plan(x: View, needs: Needs, setting: Setting, stream: Queue) -> tuple[Walk, _PixelSums, tuple[str, ...]]:
    """The last of these names each launch's pass; see pixel_sums.cuh."""
    block = symbols.decide(blocks.choose, needs, x.shape[2], setting.depth, x.device.info)
    walk = Walk(x, block.design, block.across, block.down, setting.waves)
    sums = _PixelSums(None, block.lanes, block.across // block.lanes)
    if block.is_whole:
        return walk, sums, ("only",)
    stream.note("x is read twice, since a block cannot hold so many channels")
    by_strip = views.new(stream, (x.shape[0], walk.tiling.strips, x.shape[1]), dtypes.FLOAT32)
    return walk, sums._replace(by_strip=by_strip), ("first", "second")


def _forward(
    problem: NormProblem, setting: Setting, operands: NormOperands, results: dict[str, View], stream: Queue
) -> None:
    axes, biased = _axes(problem, operands, results["y"]), bool(operands.bias or operands.shift)
    x, after = axes.readable(operands.x, "x", stream), epilogue.prepare(operands, axes, stream)
    statistics = results.get("statistics")  # gpurt allocates it, in x's order, so it needs no staging.
    kept = statistics and axes._replace(channels_last=False).flat(statistics)
    with axes.writable(results["y"], stream) as y:
        run = longest_run((x, axes.contiguous), (y, axes.contiguous), *after.read)
        needs = _forward_needs(axes.channels_last, run, x.itemsize, biased, after.itemsize)
        walk, sums, passes = _plan(x, needs, setting, stream)
        defines = {"x": x.dtype, "y": y.dtype, **after.defines, **activations.defines(problem.activation)}
        for name in passes:
            kernel = _FORWARD.also(**defines, biased=biased, pass_=name)
            walk.launch(stream, kernel, *map(walk.tensor, (y, kept, x)), sums, after.arguments, problem.eps)


def _backward(
    problem: NormProblem, setting: Setting, operands: NormOperands, results: dict[str, View], stream: Queue
) -> None:
    assert operands.dy
    assert operands.statistics
    axes, biased = _axes(problem, operands, results["dx"]), bool(operands.bias)
    x, dy = axes.readable(operands.x, "x", stream), axes.readable(operands.dy, "dy", stream)
    kept = axes._replace(channels_last=False).readable(operands.statistics, "statistics", stream)
    parameters = Parameter.of(operands.weight), Parameter.of(operands.bias)
    with axes.writable(results["dx"], stream) as dx:
        run = longest_run(*((each, axes.contiguous) for each in (x, dy, dx)))
        run = run if axes.channels_last or Spec.of(kept).is_chunked(1) else 1  # A run of pixels has as many statistics.
        needs = _backward_needs(axes.channels_last, run, x.itemsize, biased, dy.itemsize)
        walk, sums, passes = _plan(x, needs, setting, stream)
        shape = x.shape[0] * walk.tiling.splits, x.shape[2], 2
        by_channel = views.new(stream, shape, dtypes.FLOAT32) if operands.weight or biased else None
        defines: dict[str, Any] = {"x": x.dtype, "y": dy.dtype, **activations.defines(problem.activation)}
        for name in passes:
            kernel = _BACKWARD.also(**defines, biased=biased, pass_=name)
            walk.launch(stream, kernel, *map(walk.tensor, (dx, dy, x, kept)), by_channel, sums, *parameters)
    if by_channel:
        portable.add_gradient_sums(results, by_channel, portable.ByGroup(), stream)


def _default_variants(target: Target) -> list[Variant]:
    found, wide = [portable.TOTALS], dtypes.BFLOAT16
    folded = _FORWARD.also(x=wide, y=wide, **epilogue.FOLDED)
    for kernel, needs in ((folded, _forward_needs), (_BACKWARD.also(x=wide, y=wide), _backward_needs)):
        for channels_last in (True, False):
            block = blocks.choose(needs(channels_last, 8, 2, False), 128, Setting().depth, target)
            found.append(block.design.of(kernel.also(activation="silu", biased=False, pass_="only")))
    return found


PORTABLE = portable.implementation(_forward, "one pass over x", _default_variants)
PORTABLE_BACKWARD = portable.implementation(_backward, "one pass over x and dy")
