"""The gradient of a convolution's bias, through kernels_src/conv3d/bias_gradient.cu."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from gpurt import dtypes, symbols
from gpurt.dispatch.calls import Arguments, CallPath
from gpurt.dispatch.scripts import Call, Work
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import TO_CHANNELS_LAST, Ints, ceil_div, merge_axes, next_power_of_two
from gpurt.operands import CHUNK_BYTES, FLOATS, ArrayOutput, Operand, Spec, check_type
from gpurt.runtime import Queue, StreamLike, View, importing, launch, views

_THREADS, _IN_FLIGHT, _AXES = 256, 8, 4  # as in bias_gradient.cu
_BLOCKS_PER_MULTIPROCESSOR = 3
_NARROW = 8  # threads across, in the last pass, so that the others can share its rows


class _Lines(NamedTuple):
    data: View
    extents: Annotated[Ints, _AXES]
    strides: Annotated[Ints, _AXES]
    channel_stride: int


class _Arguments(NamedTuple):
    partials: View
    partial_stride: int
    dy: _Lines
    steps: int
    channels: int
    across: int
    splits: int


def _variant(dtype: DType, out: DType, channels: int, pixels: int) -> Variant:
    """A thread reads this many channels and pixels at once: a whole chunk along at most one of those axes."""
    kernel = Variant("conv3d/bias_gradient.cu", "bias_gradient", _Arguments)
    return kernel.also(type=dtype, out=out, channels=channels, pixels=pixels)


def default_variants() -> list[Variant]:
    wide, total = dtypes.BFLOAT16, dtypes.FLOAT32
    return [_variant(wide, total, 8, 1), _variant(wide, total, 1, 8), _variant(total, wide, 4, 1)]


def bias_gradient(dy: Operand, *, out: Sequence[Operand], stream: StreamLike = None) -> None:
    """Sum ``dy`` [N, C, D, H, W] over all but its channels into ``out[0]`` [C], in float32 and in a fixed order."""
    _PATH.call((dy, out[0]), (), stream)


def _prepare(varying: Arguments, fixed: Arguments) -> Call:
    dy, out = importing.view(varying[0], "conv3d: dy"), importing.view(varying[1], "conv3d: out")
    if dy.ndim != 5:
        raise ValueError(f"conv3d: dy has shape {dy.shape}, but needs five axes")
    check_type("conv3d: dy", dy.dtype, FLOATS)
    output = ArrayOutput(dy.shape[1:2], check_type("conv3d: out", out.dtype, FLOATS))
    work = Work(functools.partial(sum_pixels, dy.transpose(TO_CHANNELS_LAST)), is_traceable=True)
    return Call("conv3d", dy.device, {"dy": dy}, output, varying[1], lambda stream: work)


_PATH = CallPath(_prepare)


def sum_pixels(dy: View, out: View, stream: Queue) -> None:
    """``dy`` is indexed with its channels last. Many blocks each sum some pixels, and a last pass adds their sums."""
    _sum(dy, out, stream.device.info.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, stream)


def _sum(dy: View, out: View, blocks: int, stream: Queue) -> None:
    """With no ``blocks`` to share the pixels among, this is the last pass."""
    axes, channels = merge_axes(dy.shape[:4], dy.strides[:4])[::-1], dy.shape[4]
    extents, strides = zip(*axes, *[(1, 0)] * (_AXES - len(axes)), strict=True)
    merged, count = dy.strided((*extents, channels), (*strides, dy.strides[4])), CHUNK_BYTES // dy.itemsize
    pixel_run, channel_run = (
        count if Spec.of(merged).is_chunked(axis) and merged.shape[axis] % count == 0 else 1 for axis in (0, 4)
    )
    columns, widest = channels // channel_run, _THREADS if blocks else _NARROW
    across = 1 if abs(dy.strides[4]) > abs(strides[0]) > 0 else symbols.minimum(next_power_of_two(columns), widest)
    steps = ceil_div(extents[0], _THREADS // across * _IN_FLIGHT * pixel_run) * math.prod(extents[1:])
    strips = ceil_div(columns, across)
    splits = symbols.maximum(symbols.minimum(blocks // strips, steps), 1)

    partial = views.new(stream, (splits, channels), dtypes.FLOAT32) if blocks else out
    lines = _Lines(dy, extents, merged.steps[:4], merged.steps[4])
    arguments = _Arguments(partial, partial.steps[-1], lines, steps, channels, across, splits)
    launch(stream, _variant(dy.dtype, partial.dtype, channel_run, pixel_run), strips * splits, _THREADS, arguments)
    if blocks:
        _sum(partial[None, None, None], out, 0, stream)
