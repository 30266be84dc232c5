"""conv3d's weight gradient, through kernels_src/conv3d/hopper/gradient*.cu."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target, TensorMap
from gpurt.dispatch import Implementation
from gpurt.dtypes import BFLOAT16, DType
from gpurt.families import hopper
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.ops.conv3d import layouts
from gpurt.ops.conv3d.geometry import ZEROS, Geometry, Modes, padding_defines
from gpurt.ops.conv3d.gradient_problem import GradientOperands, GradientProblem
from gpurt.ops.conv3d.hopper import costs, gradient_designs, layers
from gpurt.ops.conv3d.hopper.gradient_designs import ITEMSIZE, Design
from gpurt.ops.conv3d.hopper.layers import Layer, Pixels
from gpurt.ops.conv3d.hopper.tiles import SIDE, HaloTiles, PixelTiling
from gpurt.runtime import Queue, Tma, View, launch, views

_STRIP_THREADS, _STRIP_BYTES = 128, 2048


class _Problem(NamedTuple):
    dw: Pixels
    dw_channel_stride: int
    x: Pixels
    partials: View | None
    tiling: PixelTiling
    filter_blocks: Divisor
    halo_sets: Divisor
    passes: Divisor
    split_tiles: Divisor
    whole_tiles: int
    splits: int
    filters: int
    channels: int
    padded_filters: int
    padded_channels: int


class _Arguments(NamedTuple):
    x: Tma
    dy: Tma
    problem: _Problem


class _ReduceArguments(NamedTuple):
    problem: _Problem


class _Form(NamedTuple):
    """What specialises the kernels, beside their design."""

    in_: DType = BFLOAT16
    out: DType = BFLOAT16
    adds: bool = False
    modes: Modes = ZEROS
    has_whole_tiles: bool = False


@functools.lru_cache(maxsize=1024)
def _variants(design: Design, form: _Form, whole_lines: bool = False) -> tuple[Variant, Variant]:
    """The product, and the reduction of its partials."""
    product = Variant("conv3d/hopper/gradient.cu", "weight_gradient", _Arguments)
    product = product.also(**design.defines(), **padding_defines(form.modes), in_=form.in_, out=form.out)
    product = product.also(adds=form.adds, has_whole_tiles=form.has_whole_tiles, whole_lines=whole_lines)
    return product, Variant("conv3d/hopper/gradient_reduce.cu", "reduce_partials", _ReduceArguments, product.defines)


def _default_variants(target: Target) -> list[Variant]:
    typical = () if hopper.refusal(target) else layers.TYPICAL
    best = (gradient_designs.ranked(*each, costs.MULTIPROCESSORS)[0] for each in typical)
    return [variant for design in best for variant in _variants(design, _Form())]


def _refusal(problem: GradientProblem) -> str | None:
    if reason := layers.refusal(forward := problem.forward, has_tf32=False):
        return reason
    return None if symbols.decide(gradient_designs.can_serve, Layer.of(forward, forward.geometry)) else layers.TOO_WIDE


def _loads(
    design: Design, form: _Form, x: tuple[Ints, Ints], dy: tuple[Ints, Ints], axes: Geometry
) -> tuple[TensorMap | None, TensorMap, Variant, Variant]:
    """The tensor maps of x and dy, and the variants that read them."""
    whole_lines = design.kind.has_whole_lines(x, design.row_bytes, ITEMSIZE)
    x_map = design.kind.tensor_map(x, axes, design.row_bytes, ITEMSIZE, 1, whole_lines)
    dy_map = TensorMap(ITEMSIZE, *dy, (design.dy_row_bytes // ITEMSIZE, SIDE, SIDE))
    return x_map, dy_map, *_variants(design, form, whole_lines)


@functools.lru_cache(maxsize=1024)
def _schedule(design: Design, layer: Layer, m_tiles: int, multiprocessors: int) -> Ints:
    splitting = design.splitting(layer, m_tiles, multiprocessors)
    return *splitting, design.tile_bytes, *design.grid(layer), design.passes(layer)


class _Runner(layers.DesignRunner[GradientProblem, Design]):
    def __call__(self, operands: GradientOperands, out: View, stream: Queue) -> None:
        layouts.WeightStaging(self.problem, needs_matrix=False).run(self._launch, operands, out, stream)

    def _launch(self, x: View, dy: View, dw: View, adds: bool, axes: Geometry, stream: Queue) -> None:
        forward, design = self.problem.forward, self.design
        layer, pixels, multiprocessors = Layer.of(forward, axes), dy.shape[:4], stream.device.info.multiprocessors
        m_tiles = HaloTiles.m_tiles(pixels, pixels[1])
        whole, split, splits, tile_bytes, *grid = symbols.apply(_schedule, design, layer, m_tiles, multiprocessors)
        form, mapped = _Form(x.dtype, dw.dtype, adds, layer.modes, whole > 0), map(layers.map_axes, (x, dy))
        x_map, dy_map, product, reduction = symbols.apply(_loads, design, form, *mapped, axes)

        partials = views.new(stream, (split * splits * tile_bytes // 4,), dtypes.FLOAT32) if split else None
        arrays = Pixels.of(dw), dw.steps[4], Pixels.of(x), partials
        tiling, divisors = PixelTiling.of(axes, pixels, pixels[1], m_tiles), map(Divisor.of, (*grid, split or 1))
        sizes = whole, splits, layer.filters, forward.group_channels, dy.shape[4] // layer.groups, layer.channels
        described = _Problem._make((*arrays, tiling, *divisors, *sizes))
        arguments = _Arguments(Tma(x_map, x), Tma(dy_map, dy), described)
        blocks = symbols.minimum(whole + split * splits, multiprocessors)
        launch(stream, product, blocks, hopper.THREADS, arguments, costs.SHARED_BYTES)
        if partials:
            launch(stream, reduction, split * tile_bytes // _STRIP_BYTES, _STRIP_THREADS, _ReduceArguments(described))


def _runners(problem: GradientProblem) -> Iterator[_Runner]:
    layouts.WeightStaging(problem, needs_matrix=False)  # It refuses a problem with too many slabs.
    return (_Runner(problem, design) for design in layers.candidates(problem.forward, gradient_designs.ranked))


HOPPER = Implementation("hopper", _runners, _refusal, _default_variants)
