"""conv3d through kernels_src/conv3d/hopper/forward.cu."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import divisors, hopper, matrices
from gpurt.ops.conv3d import staging
from gpurt.ops.conv3d.geometry import Geometry, Phasing
from gpurt.ops.conv3d.hopper import costs, forward_designs, layers, patches
from gpurt.ops.conv3d.hopper.forward_designs import Design
from gpurt.ops.conv3d.hopper.patches import ITEMSIZE, Layer
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.staging import Staged
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.specs import Spec
from gpurt.runtime import kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "hopper"

_FLAGS = ("has_residual", "replicate", "chunked", "whole_lines", "phased")
_NO_PHASING = (Phasing(1, 0, 0, 0),) * 3
_PHASING_TAIL = struct.Struct("iii")
_BIAS, _SIZES = struct.Struct("Qq"), struct.Struct("iiIi4x")


def _ranked(problem: ConvProblem) -> list[Design]:
    return forward_designs.ranked(layers.of(problem), problem.device.info.multiprocessors)


def refusal(problem: ConvProblem) -> str | None:
    return layers.refusal(problem) or (None if _ranked(problem) else layers.TOO_WIDE)


def cycles(problem: ConvProblem) -> float:
    """An estimate for a problem that it serves, the launch and the memory's time included."""
    layer, multiprocessors = layers.of(problem), problem.device.info.multiprocessors
    elements = math.prod(problem.x.shape) + math.prod(problem.pixels) * layer.phases * problem.filters
    in_memory = ITEMSIZE * elements / costs.MEMORY_BYTES_PER_CYCLE
    return costs.LAUNCH_CYCLES + max(_ranked(problem)[0].cycles(layer, multiprocessors), in_memory)


def _variant(
    design: Design, dtype: DType, out: DType, bias: DType | None = None, activation: str | None = None, **flags: bool
) -> Variant:
    defines = design.defines()
    defines |= {"in": dtype.in_kernels, "out": out.in_kernels, "bias": (bias or dtype).in_kernels}
    defines |= {name: int(flags.get(name, False)) for name in _FLAGS}
    defines |= {"has_bias": int(bool(bias)), "activation": activation or "none"}
    return Variant.of("conv3d/hopper/forward.cu", "conv3d", **defines)


def default_variants(target: Target) -> list[Variant]:
    if hopper.refusal(target):
        return []
    best = (forward_designs.ranked(layers.typical(count), costs.MULTIPROCESSORS)[0] for count in (32, 64, 128))
    return [_variant(design, dtypes.BFLOAT16, dtypes.BFLOAT16, dtypes.BFLOAT16, chunked=True) for design in best]


def _weights_map(design: Design, layer: Layer) -> TensorMap:
    term, passes, terms = design.term_taps * layer.channels, design.kind.passes(layer), design.pass_terms
    if layer.phasing:
        passes, terms = layer.phasing[0].taps, layer.phasing[1].taps * layer.phasing[2].taps
    extents = term, layer.groups * layer.filters, passes, terms, 1
    strides = tuple(ITEMSIZE * term * count for count in (math.prod(extents[2:]), terms, 1, 1))
    box = design.weight_row_bytes // ITEMSIZE, design.filters, design.stack, design.terms
    return TensorMap(ITEMSIZE, extents, strides, box)


class _Launch(NamedTuple):
    """All of a launch but its addresses."""

    variant: Variant
    blocks: int
    x: TensorMap | None
    w: TensorMap
    sizes: bytes


@functools.lru_cache(maxsize=1024)
def _prepare(problem: ConvProblem, design: Design, axes: Geometry, x: Spec, *results: Spec) -> _Launch:
    """``results`` are the output and any residual."""
    layer, multiprocessors = layers.of(problem, x.shape[0], axes), problem.device.info.multiprocessors
    pixels = design.kind.tensor_map(x, layer, design.row_bytes, 2 * design.patches)
    whole_chunks = problem.out_type is problem.dtype and layer.filters * ITEMSIZE % CHUNK_BYTES == 0
    variant = _variant(
        design,
        problem.dtype,
        problem.out_type,
        problem.bias.dtype if problem.bias else None,
        problem.settings.activation,
        has_residual=len(results) > 1,
        phased=bool(layer.phasing),
        replicate=layer.replicates,
        chunked=whole_chunks and all(matrices.is_chunked(each, 4) for each in results),
        whole_lines=patches.has_whole_lines(pixels, design.row_bytes),
    )
    sweeps = design.sweeps(layer, multiprocessors)
    tiles = design.tiles(layer, sweeps)
    sizes = (
        patches.pack(design.kind, layer, sweeps)
        + b"".join(divisors.pack(stride) + _PHASING_TAIL.pack(*rest) for stride, *rest in layer.phasing or _NO_PHASING)
        + divisors.pack(ceil_div(layer.filters, design.filters), layer.groups, design.channel_blocks(layer))
        + _SIZES.pack(layer.filters, layer.channels, tiles, design.keeps_weights(layer))
    )
    # Phases differ in cost, so every block must meet them all.
    most = next(count for count in range(multiprocessors, 0, -1) if math.gcd(count, layer.phases) == 1)
    blocks = tiles * design.split if design.split > 1 else min(tiles, most)
    return _Launch(variant, blocks, pixels, _weights_map(design, layer), sizes)


class Runner:
    def __init__(self, problem: ConvProblem, design: Design) -> None:
        self._problem, self._design, usual = problem, design, staging.stage(problem, None, evenly=False)
        self.name, self.description = str(design), "; ".join([design.describe(), *usual.notes])
        self.workspace_bytes = usual.workspace_bytes

    def __call__(self, operands: ConvOperands, out: Array, stream: Stream) -> None:
        if self._problem.phasing:
            self._launch(Staged(*operands, out, self._problem.geometry), stream)
        else:
            staging.stage(self._problem, Spec.of(out), evenly=False).run(self._launch, operands, out, stream)

    def _launch(self, staged: Staged, stream: Stream) -> None:
        x, w, bias, residual, out, axes = staged
        specs = [Spec.of(each) for each in (x, out, residual) if each is not None]
        launch = _prepare(self._problem, self._design, axes, *specs)
        addend = bytes(_BIAS.size) if bias is None else _BIAS.pack(bias._ptr, bias.strides[0] // bias.itemsize)
        problem = b"".join([*map(layers.pack_pixels, (out, x, residual)), addend, launch.sizes])
        values = layers.encode(launch.x, x), layers.encode(launch.w, w), problem
        reads = [each._buffer for each in staged[:4] if each is not None]
        kernel = kernels.own(stream.device, launch.variant)
        kernel._submit(stream, launch.blocks, hopper.THREADS, costs.SHARED_BYTES, values, reads, [out._buffer])


def runners(problem: ConvProblem) -> Iterator[Runner]:
    return (Runner(problem, design) for design in _ranked(problem)[: layers.CANDIDATES])
