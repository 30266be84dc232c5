"""conv3d on any device, as an implicit product, through kernels_src/conv3d/portable.cu."""

import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple, Self

from gpurt import symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation, Runner
from gpurt.dtypes import DType
from gpurt.families import portable
from gpurt.families.portable import Tiling
from gpurt.families.structs import Divisor, Matrix
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div, next_power_of_two, round_up
from gpurt.operands import CHUNK_BYTES, FLOATS, Spec, activations
from gpurt.operands.activations import Activation
from gpurt.ops.conv3d import depthwise, layouts, naive, packing
from gpurt.ops.conv3d.geometry import ZEROS, Geometry, Modes, padding_defines
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.structs import KernelGeometry
from gpurt.runtime import Queue, View, elementwise, launch

_WINDOW_BYTES = 16
_MASK_BITS = 31  # one for each tap of each axis


class Input(NamedTuple):
    """See kernels_src/conv3d/windows.cuh."""

    data: View
    strides: Annotated[Ints, 3]
    sample_stride: int
    group_chunks: Divisor
    depth: int

    @classmethod
    def of(cls, x: View, groups: int, filter_size: int) -> Self:
        sample, *strides = (symbols.apply(_in_chunks, x.shape[axis], x.strides[axis]) for axis in range(4))
        per_chunk = CHUNK_BYTES // x.itemsize
        return cls(x, tuple(strides), sample, Divisor.of(x.shape[4] // groups // per_chunk), filter_size // per_chunk)


class _Arguments(NamedTuple):
    out: Matrix
    x: Input
    w: View
    bias: Matrix
    residual: Matrix
    geometry: KernelGeometry
    pixels: int
    groups: int
    filters: int


_KERNEL = Variant("conv3d/portable.cu", "conv3d", _Arguments)


def _in_chunks(extent: int, stride: int) -> int:
    """The stride of an axis with one element may not fit in 32 bits."""
    return stride // CHUNK_BYTES if extent > 1 else 0


def is_masked(modes: Modes, axes: Geometry) -> bool:
    """Whether a kernel can find its taps by MaskedWindow."""
    return modes == ZEROS and sum(axis.taps for axis in axes) <= _MASK_BITS


def fitted(tall: Tiling, filters: int) -> Tiling:
    """The tile with 96 of its columns in use, if that wastes fewer."""
    return tall._replace(warp_columns=48) if round_up(filters, 96) < round_up(filters, 128) else tall


def tilings(target: Target, dtype: DType, tf32: bool, filters: int, few_tiles: bool) -> list[Tiling]:
    tall, short = (portable.choose(target, dtype, tf32, few_rows, chunked=True) for few_rows in (False, True))
    if filters <= 64:
        columns = max(next_power_of_two(filters), 16)
        narrow = tall._replace(columns=columns, warp_rows=32, warp_columns=columns)
        found = [narrow, narrow._replace(stages=2), narrow._replace(rows=256, warp_rows=64, stages=2)]
    else:
        tall = fitted(tall, filters)
        half = tall._replace(columns=64, warp_rows=32, warp_columns=64)
        found = [short, half, tall] if few_tiles else [tall, half, short]
        if target.async_copies and few_tiles:
            # A lone block on each multiprocessor waits at every barrier, so the steps are few and long.
            square = short._replace(rows=64, columns=64, depth=2 * short.depth)
            found = [square, square._replace(warp_rows=16), *found]
        elif target.async_copies and tall.warp_rows == 64:
            found.append(tall._replace(rows=256))  # It reads a quarter less from L2.
    return [each for each in dict.fromkeys(found) if _shared_bytes(each, dtype, dtype) <= target.shared_bytes]


def _shared_bytes(shape: Tiling, dtype: DType, out: DType) -> int:
    stages = shape.stages * (shape.rows + shape.columns) * shape.depth * dtype.itemsize
    return max(shape.shared_bytes(dtype, out), stages + shape.rows * _WINDOW_BYTES)


def _variant(
    shape: Tiling,
    dtype: DType,
    out: DType,
    bias: DType | None = None,
    activation: Activation = None,
    modes: Modes = ZEROS,
    **flags: bool,
) -> Variant:
    kernel = _KERNEL.also(in_=dtype, bias=bias or dtype, has_bias=bool(bias), **padding_defines(modes))
    kernel = kernel.also(**dict.fromkeys(("has_residual", "masked", "cached", "tf32"), False) | flags)
    shared = _shared_bytes(shape, dtype, out)
    return kernel.also(out=out, tiling=shape.define(), shared_bytes=shared, **activations.defines(activation))


def _default_variants(target: Target) -> list[Variant]:
    cases = [(dtype, 128) for dtype in FLOATS] + [(FLOATS[0], filters) for filters in (32, 64, 96)]
    own = [_variant(tilings(target, each, False, count, False)[0], each, each, masked=True) for each, count in cases]
    return [*own, *depthwise.default_variants(), *packing.VARIANTS.values()]


class _Runner:
    def __init__(self, problem: ConvProblem, shape: Tiling, cached: bool = False) -> None:
        self._problem, self._shape, self._cached = problem, shape, cached
        self.name = shape.define() + " cached" * cached
        tiles = shape.describe(problem.device.info, problem.dtype, problem.tf32)
        self.description = f"an implicit product of {tiles}" + "; x is read through L1" * cached

    def __call__(self, operands: ConvOperands, out: View, stream: Queue) -> None:
        layouts.Staging(self._problem, Spec.of(out), needs_matrix=True).run(self._launch, operands, out, stream)

    def _launch(self, operands: ConvOperands, out: View, axes: Geometry, stream: Queue) -> None:
        problem, shape, (x, w, bias, residual, _) = self._problem, self._shape, operands
        masked = is_masked(problem.modes, axes)
        flags = {"has_residual": bool(residual), "masked": masked, "cached": self._cached, "tf32": problem.tf32}
        bias_type, activation = bias.dtype if bias else None, problem.settings.activation
        variant = _variant(shape, x.dtype, out.dtype, bias_type, activation, problem.modes, **flags)

        pixels, groups, filters = math.prod(out.shape[:4]), problem.settings.groups, problem.group_filters
        arrays = Matrix.of(layouts.as_matrix(out)), Input.of(x, groups, math.prod(w.shape[1:])), w
        addends = Matrix.of(bias and bias[None]), Matrix.of(residual and layouts.as_matrix(residual))
        arguments = _Arguments(*arrays, *addends, KernelGeometry.of(axes), pixels, groups, filters)
        tiles = ceil_div(pixels, shape.rows) * groups * ceil_div(filters, shape.used_columns)
        blocks = elementwise.grid(x.device, tiles)
        threads, shared = shape.threads(x.device.info), _shared_bytes(shape, x.dtype, out.dtype)
        launch(stream, variant, blocks, threads, arguments, shared)


def _runners(problem: ConvProblem) -> Iterator[Runner[ConvOperands]]:
    info, groups, filters = problem.device.info, problem.settings.groups, symbols.pin(problem.group_filters)
    if problem.has_thin_groups:
        is_depthwise = problem.group_channels == 1 and not problem.keeps_float32
        yield depthwise.Runner(problem) if is_depthwise else naive.ForwardRunner(problem)
    layouts.Staging(problem, problem.output.spec, needs_matrix=True)  # It refuses a problem with too many slabs.
    tiles = ceil_div(math.prod(problem.pixels), 128) * groups * ceil_div(filters, 128)
    shapes = tilings(info, problem.dtype, problem.tf32, filters, filters > 64 and tiles < info.multiprocessors)
    shapes = [each for each in shapes if _shared_bytes(each, problem.dtype, problem.out_type) <= info.shared_bytes]
    yield from (_Runner(problem, shape) for shape in shapes)
    if info.async_copies and filters <= 64:  # L2 limits a narrow tile, and neighbouring taps read the same lines.
        yield from (_Runner(problem, shape, cached=True) for shape in shapes)


PORTABLE = Implementation("portable", _runners, default_variants=_default_variants)
