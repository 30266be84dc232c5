"""The weight gradient on any device, as an implicit product, through kernels_src/conv3d/portable_weight.cu."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation, Runner
from gpurt.dtypes import FLOAT32, DType
from gpurt.families import portable
from gpurt.families.portable import Tiling
from gpurt.families.structs import Matrix
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, next_power_of_two
from gpurt.operands import FLOATS
from gpurt.ops.conv3d import bias_gradient, layouts, naive, packing, partials
from gpurt.ops.conv3d.geometry import ZEROS, Geometry, Modes, padding_defines
from gpurt.ops.conv3d.gradient_problem import GradientOperands, GradientProblem
from gpurt.ops.conv3d.portable import Input, fitted, is_masked
from gpurt.ops.conv3d.structs import KernelGeometry
from gpurt.runtime import Queue, View, elementwise, launch, views

_SHORTEST_SPLIT, _LONGEST_SPLIT = 512, 1 << 16  # in pixels. A matrix unit truncates, so a longer sum would shrink.
_BLOCKS_PER_MULTIPROCESSOR = 6
_MOST_PARTIAL_BYTES = 256 << 20


class _Arguments(NamedTuple):
    partials: View
    x: Input
    dy: Matrix
    geometry: KernelGeometry
    pixels: int
    splits: int
    groups: int
    filters: int
    padded_filters: int


def _tiling(target: Target, dtype: DType, tf32: bool, filters: int) -> Tiling:
    tall = portable.choose(target, dtype, tf32, few_rows=False, chunked=True)
    columns = max(next_power_of_two(filters), 32)
    return (
        tall._replace(columns=columns, warp_rows=32, warp_columns=columns) if filters <= 64 else fitted(tall, filters)
    )


def _variant(shape: Tiling, dtype: DType, modes: Modes = ZEROS, tf32: bool = False, masked: bool = True) -> Variant:
    kernel = Variant("conv3d/portable_weight.cu", "weight_gradient", _Arguments).also(in_=dtype, tiling=shape.define())
    return kernel.also(
        tf32=tf32, masked=masked, **padding_defines(modes), shared_bytes=shape.shared_bytes(dtype, FLOAT32)
    )


def _default_variants(target: Target) -> list[Variant]:
    cases = [(dtype, filters) for dtype in FLOATS for filters in (128, 96)] + [(FLOATS[0], 32)]
    own = [_variant(_tiling(target, dtype, False, filters), dtype) for dtype, filters in cases]
    own.append(_variant(_tiling(target, FLOATS[0], False, 128), FLOATS[0], ("replicate",) * 3, masked=False))
    return [*own, partials.DEFAULT_VARIANT, *bias_gradient.default_variants()]


class _Runner:
    def __init__(self, problem: GradientProblem) -> None:
        forward, info, filters = problem.forward, problem.device.info, problem.forward.group_filters
        self._forward, self._shape = forward, (shape := _tiling(info, forward.dtype, forward.tf32, filters))
        self.name, self._staging = shape.define(), layouts.WeightStaging(problem, needs_matrix=True)
        channels = packing.padded(forward.group_channels, forward.dtype)
        self._partial = (*forward.spec(forward.w).shape[:4], channels)  # the shape of each
        rows = math.prod(self._partial[1:])
        self._tiles = forward.settings.groups * ceil_div(rows, shape.rows) * ceil_div(filters, shape.used_columns)

        pixels = math.prod(forward.pixels) // len(self._staging.boxes)
        to_fill = info.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // self._tiles
        most = symbols.minimum(pixels // _SHORTEST_SPLIT, _MOST_PARTIAL_BYTES // (4 * math.prod(self._partial)))
        wanted = symbols.maximum(to_fill, ceil_div(pixels, _LONGEST_SPLIT))
        self._splits = symbols.maximum(symbols.minimum(wanted, most), 1)

    @property
    def description(self) -> str:
        tiles = self._shape.describe(self._forward.device.info, self._forward.dtype, self._forward.tf32)
        return f"an implicit product of {tiles}, in {self._splits} split-K partial(s)"

    def __call__(self, operands: GradientOperands, out: View, stream: Queue) -> None:
        self._staging.run(self._launch, operands, out, stream)

    def _launch(self, x: View, dy: View, dw: View, adds: bool, axes: Geometry, stream: Queue) -> None:
        forward, shape, groups, rows = self._forward, self._shape, self._forward.settings.groups, layouts.as_matrix(dy)
        partial = views.new(stream, (self._splits, *self._partial), FLOAT32)
        factors = Input.of(x, groups, math.prod(self._partial[1:])), Matrix.of(rows.mT)
        sizes = rows.shape[0], self._splits, groups, forward.group_filters, rows.shape[1] // groups
        arguments = _Arguments(partial, *factors, KernelGeometry.of(axes), *sizes)
        variant = _variant(shape, x.dtype, forward.modes, forward.tf32, is_masked(forward.modes, axes))
        blocks, threads = elementwise.grid(x.device, self._splits * self._tiles), shape.threads(x.device.info)
        launch(stream, variant, blocks, threads, arguments, shape.shared_bytes(x.dtype, FLOAT32))
        partials.reduce(dw, partial[..., : dw.shape[4]], dw if adds else None, stream)


def _runners(problem: GradientProblem) -> Iterator[Runner[GradientOperands]]:
    is_empty = 0 in (*problem.forward.x.shape, problem.forward.filters)
    if is_empty or problem.forward.has_thin_groups:
        yield naive.WeightRunner(problem)
    if not is_empty:
        yield _Runner(problem)


PORTABLE = Implementation("portable", _runners, default_variants=_default_variants)
