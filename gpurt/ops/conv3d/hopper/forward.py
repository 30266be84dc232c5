"""conv3d through kernels_src/conv3d/hopper/forward.cu."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from gpurt import symbols
from gpurt.backends.protocol import Target, TensorMap
from gpurt.dispatch import Implementation
from gpurt.dtypes import BFLOAT16, DType
from gpurt.families import hopper
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div
from gpurt.operands import CHUNK_BYTES, Spec, activations
from gpurt.operands.activations import Activation
from gpurt.ops.conv3d import layouts
from gpurt.ops.conv3d.geometry import Geometry, Phasing, padding_defines
from gpurt.ops.conv3d.hopper import costs, forward_designs, layers
from gpurt.ops.conv3d.hopper.forward_designs import Design
from gpurt.ops.conv3d.hopper.layers import Layer, MapAxes, Pixels
from gpurt.ops.conv3d.hopper.tiles import PixelTiling
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.runtime import Queue, Tma, View, launch

_NO_PHASING = (Phasing(1, 0, 0, 0),) * 3
_LONG_SUM, _SMALL_RESULT = 3000, 1 << 22  # in terms of one result, and in elements


class _PhaseAxis(NamedTuple):
    stride: Divisor
    first_tap: int
    taps: int
    length: int


class _FilterStrides(NamedTuple):
    out: int
    residual: int
    bias: int


class _Problem(NamedTuple):
    out: Pixels
    x: Pixels
    history: Pixels
    residual: Pixels
    bias: View | None
    strides: _FilterStrides
    tiling: PixelTiling
    phase_axes: Annotated[tuple[_PhaseAxis, ...], 3]
    filter_blocks: Divisor
    groups: Divisor
    channel_blocks: Divisor
    filters: int
    channels: int
    history_frames: int
    tiles: int
    weights_resident: bool


class _Arguments(NamedTuple):
    x: Tma
    history: Tma
    w: Tma
    problem: _Problem


class Form(NamedTuple):
    """What specialises the kernel, beside its design and its layer."""

    dtype: DType = BFLOAT16
    out: DType = BFLOAT16
    bias: DType | None = BFLOAT16
    activation: Activation = None
    chunked: bool = True  # whether the result and the residual can be accessed in chunks


@functools.lru_cache(maxsize=1024)
def variant_of(design: Design, layer: Layer, form: Form, whole_lines: bool = False) -> Variant:
    dtype, out, bias, activation, chunked = form
    kernel = Variant("conv3d/hopper/forward.cu", "conv3d", _Arguments).also(**design.defines())
    kernel = kernel.also(in_=dtype, out=out, bias=bias or dtype, has_residual=layer.has_residual)
    kernel = kernel.also(**padding_defines(layer.modes), chunked=chunked, whole_lines=whole_lines)
    kernel = kernel.also(has_history=layer.has_history)
    return kernel.also(phased=bool(layer.phasing), has_bias=bool(bias), **activations.defines(activation))


def _default_variants(target: Target) -> list[Variant]:
    typical = () if hopper.refusal(target) else layers.TYPICAL
    return [variant_of(forward_designs.ranked(*each, costs.MULTIPROCESSORS)[0], each[0], Form()) for each in typical]


def _refusal(problem: ConvProblem) -> str | None:
    if reason := layers.refusal(problem):
        return reason
    return None if symbols.decide(forward_designs.can_serve, *layers.workload(problem)) else layers.TOO_WIDE


def is_faster(first: Sequence[ConvProblem], second: Sequence[ConvProblem]) -> bool:
    """Whether one series of problems is estimated to take less time than another. It must serve them all."""

    def workload(problem: ConvProblem) -> tuple[Any, ...]:
        layer, pixels, multiprocessors = layers.workload(problem)
        elements = math.prod(problem.x.shape) + math.prod(pixels) * layer.phases * problem.filters
        return layer, pixels, multiprocessors, elements

    return symbols.decide(_is_faster, tuple(map(workload, first)), tuple(map(workload, second)))


def _is_faster(first: Sequence[tuple[Any, ...]], second: Sequence[tuple[Any, ...]]) -> bool:
    """It ranks the second series' designs only until the answer is known."""

    def cycles(layer: Layer, pixels: Ints, multiprocessors: int, elements: int) -> float:
        in_memory = layer.itemsize * elements / costs.MEMORY_BYTES_PER_CYCLE
        return max(float(forward_designs.cycles(layer, pixels, multiprocessors).min()), in_memory)

    lead = sum(itertools.starmap(cycles, first)) + costs.LAUNCH_CYCLES * (len(first) - len(second))
    return any(spent > lead for spent in itertools.accumulate(itertools.starmap(cycles, second), initial=0.0))


@functools.lru_cache(maxsize=1024)
def _weight_loads(design: Design, layer: Layer) -> tuple[TensorMap, int, int, bool]:
    """Their tensor map, their blocks of filters and of channels, and whether they stay in shared memory."""
    term, passes, terms = design.term_taps * layer.channels, design.kind.passes(layer), design.pass_terms
    if layer.phasing:
        passes, terms = layer.phasing[0].taps, layer.phasing[1].taps * layer.phasing[2].taps
    extents = term, layer.groups * layer.filters, passes, terms, 1
    strides = tuple(layer.itemsize * term * count for count in (math.prod(extents[2:]), terms, 1, 1))
    box = design.weight_row_bytes // layer.itemsize, design.filters, design.stack, design.terms
    blocks = ceil_div(layer.filters, design.filters), design.channel_blocks(layer)
    return layers.input_map(layer.itemsize, extents, strides, box), *blocks, design.has_resident_weights(layer)


def _pixel_loads(
    design: Design, layer: Layer, form: Form, x: MapAxes, history: MapAxes | None, axes: Geometry
) -> tuple[TensorMap | None, TensorMap | None, Variant]:
    """The tensor maps of x and of its history, and the variant that reads them."""
    kind, row = design.kind, (design.row_bytes, layer.itemsize)
    whole_lines = kind.has_whole_lines(x, *row) and (not history or kind.has_whole_lines(history, *row))
    x_map = kind.tensor_map(x, axes, *row, 2 * design.m_tiles, whole_lines)
    history_map = kind.tensor_map(history, axes, *row, 2 * design.m_tiles, whole_lines) if history else None
    return x_map, history_map, variant_of(design, layer, form, whole_lines)


def _schedule(design: Design, layer: Layer, pixels: Ints, multiprocessors: int) -> tuple[int, int, int, int]:
    """The numbers of sweeps, M tiles, tiles and blocks."""
    sweeps = design.sweeps(layer, pixels, multiprocessors)
    m_tiles, phases = design.kind.m_tiles(pixels, sweeps), layer.phases
    count = ceil_div(m_tiles, 2 * design.m_tiles) * design.n_tiles(layer)
    # Phases differ in cost, so every block must meet them all.
    most = next(blocks for blocks in range(multiprocessors, 0, -1) if math.gcd(blocks, phases) == 1)
    return sweeps, m_tiles, count, count * design.split if design.split > 1 else min(count, most)


class _Runner(layers.DesignRunner[ConvProblem, Design]):
    def __call__(self, operands: ConvOperands, out: View, stream: Queue) -> None:
        if self.problem.phasing:
            self._launch(operands, out, self.problem.geometry, stream)
        else:
            _staging(self.problem, Spec.of(out)).run(self._launch, operands, out, stream)

    def _launch(self, operands: ConvOperands, out: View, axes: Geometry, stream: Queue) -> None:
        problem, design, (x, w, bias, residual, history) = self.problem, self.design, operands
        layer, pixels = Layer.of(problem, axes), (x.shape[0], *(axis.outputs for axis in axes))
        whole_chunks = layer.filters * layer.itemsize % CHUNK_BYTES == 0
        chunked = whole_chunks and all(Spec.of(each).is_chunked(4) for each in (out, residual) if each)
        form = Form(x.dtype, out.dtype, bias.dtype if bias else None, problem.settings.activation, chunked)
        inputs = layers.map_axes(x), history and layers.map_axes(history)
        x_map, history_map, variant = symbols.apply(_pixel_loads, design, layer, form, *inputs, axes)
        w_map, filter_blocks, channel_blocks, is_resident = symbols.apply(_weight_loads, design, layer)
        sweeps, m_tiles, count, blocks = symbols.apply(_schedule, design, layer, pixels, x.device.info.multiprocessors)

        strides = _FilterStrides._make(each.steps[-1] if each else 0 for each in (out, residual, bias))
        arrays = *map(Pixels.of, (out, x, history, residual)), bias, strides
        phase_axes = tuple(_PhaseAxis(Divisor.of(each.stride), *each[1:]) for each in problem.phasing or _NO_PHASING)
        divisors = Divisor.of(filter_blocks), Divisor.of(layer.groups), Divisor.of(channel_blocks)
        tiling = PixelTiling.of(axes, pixels, sweeps, m_tiles)
        sizes = layer.filters, layer.channels, history.shape[1] if history else 0, count
        described = _Problem._make((*arrays, tiling, phase_axes, *divisors, *sizes, is_resident))
        arguments = _Arguments(
            Tma(x_map, x), Tma(history_map if history else None, history or x), Tma(w_map, w), described
        )
        launch(stream, variant, blocks, hopper.THREADS, arguments, costs.SHARED_BYTES)


def _staging(problem: ConvProblem, out: Spec) -> layouts.Staging:
    """The epilogue can write a channels-first result itself, though only half a sector at a time.

    That beats a transposing copy if a launch costs more than the writes, or if the products take much longer.
    """
    result, depth = problem.spec(out), math.prod(problem.w.shape[1:])
    is_planar = not layouts.has_rows(result, needs_matrix=False) and result.strides[3] == result.dtype.itemsize
    is_direct = is_planar and (depth >= _LONG_SUM or math.prod(result.shape) <= _SMALL_RESULT)
    return layouts.Staging(problem, out, needs_matrix=False, reads_history=True, writes_any_strides=is_direct)


def _runners(problem: ConvProblem) -> Iterator[_Runner]:
    _staging(problem, problem.output.spec)  # It refuses a problem with too many slabs.
    return (_Runner(problem, design) for design in layers.candidates(problem, forward_designs.ranked))


HOPPER = Implementation("hopper", _runners, _refusal, _default_variants)
