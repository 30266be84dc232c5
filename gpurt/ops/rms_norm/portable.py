"""rms_norm and its gradient on any device, through kernels_src/norm/rms_*.cu."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.families.norms import epilogue, portable
from gpurt.families.norms.axes import Axes, is_fastest, longest_run
from gpurt.families.norms.problem import NormOperands, NormProblem
from gpurt.families.norms.structs import Parameter, Tensor
from gpurt.families.norms.tiles import Setting, Tiling
from gpurt.jit.build import Variant
from gpurt.operands import activations
from gpurt.ops.rms_norm import blocks
from gpurt.ops.rms_norm.blocks import Block, Needs
from gpurt.runtime import Queue, View, views


class _Rstds(NamedTuple):
    data: View | None
    sample_stride: int

    @classmethod
    def of(cls, flat: View | None) -> Self:
        return cls(flat, flat.steps[0] if flat else 0)


class _PixelSums(NamedTuple):
    by_strip: View | None
    lanes: int
    segments: int


class _ForwardArguments(NamedTuple):
    tiling: Tiling
    y: Tensor
    kept: _Rstds
    x: Tensor
    pixel_sums: _PixelSums
    epilogue: epilogue.Epilogue
    eps: float


class _BackwardArguments(NamedTuple):
    tiling: Tiling
    dx: Tensor
    by_channel: View | None
    dy: Tensor
    x: Tensor
    kept: _Rstds
    pixel_sums: _PixelSums
    weight: Parameter
    bias: Parameter


_FORWARD = Variant("norm/rms_forward.cu", "rms_forward", _ForwardArguments)
_BACKWARD = Variant("norm/rms_backward.cu", "rms_backward", _BackwardArguments)


def _forward_needs(channels_last: bool, run: int, itemsize: int, biased: bool, others: int = 0) -> Needs:
    """``others`` are the bytes that are read beside each element."""
    return Needs(channels_last, run, itemsize, 1 + biased, 1, itemsize + others)


def _backward_needs(channels_last: bool, run: int, itemsize: int, biased: bool) -> Needs:
    """An element's dy gives way to its gradient, in float32."""
    return Needs(channels_last, run, itemsize, 2 + 2 * biased, 2, itemsize + 4)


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


def _plan(x: View, needs: Needs, setting: Setting) -> tuple[Block, Tiling]:
    block = symbols.decide(blocks.choose, needs, x.shape[2], setting.depth, x.device.info.warp_size)
    return block, Tiling.of(x, block.design, block.across, block.down, setting.waves)


def _passes(block: Block, tiling: Tiling, samples: int, stream: Queue) -> Iterator[tuple[str, _PixelSums]]:
    """The name and the argument of each launch; see pixel_sums.cuh."""
    sums = _PixelSums(None, block.lanes, block.across // block.lanes)
    if block.is_whole:
        yield "only", sums
        return
    stream.note("x is read twice, since a block cannot hold so many channels")
    sums = sums._replace(by_strip=views.new(stream, (samples, tiling.strips, tiling.pixels), dtypes.FLOAT32))
    yield from (("first", sums), ("second", sums))


def _forward(
    problem: NormProblem, setting: Setting, operands: NormOperands, results: dict[str, View], stream: Queue
) -> None:
    axes = _axes(problem, operands, results["y"])
    x, after = axes.readable(operands.x, "x", stream), epilogue.prepare(operands, axes, stream)
    statistics = results.get("statistics")  # gpurt allocates it, in x's order, so it needs no staging.
    kept = _Rstds.of(statistics and axes._replace(channels_last=False).flat(statistics))
    biased = bool(operands.bias or operands.shift)
    with axes.writable(results["y"], stream) as y:
        run = longest_run((x, axes.contiguous), (y, axes.contiguous), *after.read)
        block, tiling = _plan(x, _forward_needs(axes.channels_last, run, x.itemsize, biased, after.itemsize), setting)
        defines = {"x": x.dtype, "y": y.dtype, "biased": biased, **after.defines}
        variant = block.design.of(_FORWARD, **defines, **activations.defines(problem.activation))
        for name, sums in _passes(block, tiling, x.shape[0], stream):
            arguments = Tensor.of(y, axes), kept, Tensor.of(x, axes), sums, after.arguments, problem.eps
            tiling.launch(stream, variant.also(pass_=name), *arguments)


def _backward(
    problem: NormProblem, setting: Setting, operands: NormOperands, results: dict[str, View], stream: Queue
) -> None:
    assert operands.dy
    assert operands.statistics
    axes, biased = _axes(problem, operands, results["dx"]), bool(operands.bias)
    x, dy = axes.readable(operands.x, "x", stream), axes.readable(operands.dy, "dy", stream)
    kept = _Rstds.of(axes._replace(channels_last=False).readable(operands.statistics, "statistics", stream))
    parameters = Parameter.of(operands.weight), Parameter.of(operands.bias)
    with axes.writable(results["dx"], stream) as dx:
        run = longest_run(*((each, axes.contiguous) for each in (x, dy, dx)))
        block, tiling = _plan(x, _backward_needs(axes.channels_last, run, x.itemsize, biased), setting)
        shape = x.shape[0] * tiling.splits, tiling.channels, 2
        by_channel = views.new(stream, shape, dtypes.FLOAT32) if operands.weight or biased else None
        defines = {"x": x.dtype, "y": dy.dtype, "biased": biased, **activations.defines(problem.activation)}
        for name, sums in _passes(block, tiling, x.shape[0], stream):
            arguments = Tensor.of(dx, axes), by_channel, Tensor.of(dy, axes), Tensor.of(x, axes), kept, sums
            tiling.launch(stream, block.design.of(_BACKWARD, **defines, pass_=name), *arguments, *parameters)
    if by_channel:
        portable.add_gradient_sums(results, by_channel, portable.ByGroup(), stream)


def _default_variants(target: Target) -> list[Variant]:
    found, types = [portable.TOTALS], {"x": dtypes.BFLOAT16, "y": dtypes.BFLOAT16, "biased": False}
    for channels_last in (True, False):
        forward, backward = (
            blocks.choose(needs(channels_last, 8, 2, False), 128, Setting().depth, target.warp_size).design
            for needs in (_forward_needs, _backward_needs)
        )
        folded = dict.fromkeys(("scale", "shift"), epilogue.FOLDED)
        found.append(forward.of(_FORWARD, **types, **folded, activation="silu", pass_="only"))
        found.append(backward.of(_BACKWARD, **types, activation="silu", pass_="only"))
    return found


PORTABLE = portable.implementation(_forward, "one pass over x", _default_variants)
PORTABLE_BACKWARD = portable.implementation(_backward, "one pass over x and dy")
