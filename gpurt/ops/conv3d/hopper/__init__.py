"""conv3d on Hopper's wgmma and TMA, through kernels_src/conv3d/hopper/."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.cuda import tensor_map
from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import round_up
from gpurt.ops import hopper, matrices
from gpurt.ops.conv3d import geometry, staging
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.hopper import designs, patches
from gpurt.ops.conv3d.hopper.designs import Design
from gpurt.ops.conv3d.hopper.patches import ITEMSIZE, Layer
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.staging import Staged
from gpurt.ops.divisors import Divisor
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.specs import Spec
from gpurt.runtime import kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "hopper"

_CANDIDATES = 8  # for the autotuner
_THIN_GROUP = 16  # channels times filters
_PIXELS, _BIAS, _SIZES = struct.Struct("Q4q"), struct.Struct("Qq"), struct.Struct("iiIi4x")


def _layer(problem: ConvProblem, samples: int, axes: Geometry) -> Layer:
    settings, channels = problem.settings, round_up(problem.group_channels, CHUNK_BYTES // ITEMSIZE)
    replicates = settings.padding_mode == "replicate" and any(axis.before > 0 or axis.after > 0 for axis in axes)
    return Layer(samples, axes, settings.groups, channels, problem.filters // settings.groups, replicates)


def _ranked(problem: ConvProblem) -> list[Design]:
    return designs.ranked(_layer(problem, problem.x.shape[0], problem.geometry), problem.device.info.multiprocessors)


def refusal(problem: ConvProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    if problem.dtype not in hopper.WIDE_TYPES:
        return f"needs bfloat16 or float16, and x is {problem.dtype}"
    if 0 in (*problem.x.shape, problem.filters):
        return "needs at least one sample, channel and filter"
    groups = problem.settings.groups
    if groups > 1 and problem.group_channels * problem.filters // groups <= _THIN_GROUP:
        return "would multiply little but padding in groups this thin"
    return None if _ranked(problem) else "cannot hold the input that this filter, stride and dilation reach"


def _variant(
    design: Design, dtype: DType, bias: DType | None = None, activation: str | None = None, **flags: bool
) -> Variant:
    defines: dict[str, str | int] = design.defines() | {
        "in": dtype.in_kernels,
        "bias": (bias or dtype).in_kernels,
        "has_bias": int(bool(bias)),
    }
    defines |= {name: int(flags.get(name, False)) for name in ("has_residual", "replicate", "chunked", "whole_lines")}
    return Variant.of("conv3d/hopper/forward.cu", "conv3d", **defines, activation=activation or "none")


def default_variants(target: Target) -> list[Variant]:
    if hopper.refusal(target):
        return []
    axes = geometry.resolve((64,) * 3, (3,) * 3, 1, 1, 1)
    best = (designs.ranked(Layer(1, axes, 1, channels, channels, False), 132)[0] for channels in (32, 64, 128))
    return [_variant(design, dtypes.BFLOAT16, chunked=True) for design in best]


def _pack(array: Array | None) -> bytes:
    if array is None:
        return bytes(_PIXELS.size)
    return _PIXELS.pack(array._ptr, *[stride // ITEMSIZE for stride in array.strides[:4]])


class _Launch(NamedTuple):
    """All of a launch but its addresses."""

    variant: Variant
    blocks: int
    x: TensorMap | None
    w: TensorMap
    sizes: bytes


@functools.lru_cache(maxsize=1024)
def _prepare(problem: ConvProblem, design: Design, axes: Geometry, x: Spec, *results: Spec) -> _Launch:
    layer, kind = _layer(problem, x.shape[0], axes), design.kind
    chunked = layer.filters * ITEMSIZE % CHUNK_BYTES == 0 and all(matrices.is_chunked(each, 4) for each in results)
    flags = {"has_residual": len(results) > 1, "replicate": layer.replicates, "chunked": chunked}
    pixels = kind.tensor_map(x, layer, design.row_bytes, 2 * design.patches)
    flags["whole_lines"] = bool(pixels and pixels.box[0] * ITEMSIZE > design.row_bytes)
    bias = problem.bias.dtype if problem.bias else None
    term = design.term_taps * layer.channels
    extents = term, problem.filters, kind.passes(layer), design.pass_terms, 1
    weights = TensorMap(
        ITEMSIZE,
        extents,
        tuple(ITEMSIZE * term * count for count in (math.prod(extents[2:]), design.pass_terms, 1, 1)),
        (design.weight_row_bytes // ITEMSIZE, design.filters, design.stack, design.terms),
    )
    divisors = -(-layer.filters // design.filters), layer.groups, design.channel_blocks(layer)
    sizes = b"".join(Divisor.of(each).pack() for each in divisors)
    multiprocessors = problem.device.info.multiprocessors
    sweeps = design.sweeps(layer, multiprocessors)
    tiles = design.tiles(layer, sweeps)
    sizes += _SIZES.pack(layer.filters, layer.channels, tiles, design.keeps_weights(layer))
    return _Launch(
        _variant(design, problem.dtype, bias, problem.settings.activation, **flags),
        tiles * design.split if design.split > 1 else min(tiles, multiprocessors),
        pixels,
        weights,
        patches.pack(kind, layer, sweeps) + sizes,
    )


class Runner:
    def __init__(self, problem: ConvProblem, design: Design) -> None:
        self._problem, self._design, usual = problem, design, staging.stage(problem, evenly=False)
        self.name, self.description = str(design), "; ".join([design.describe(), *usual.notes])
        self.workspace_bytes = usual.workspace_bytes

    def __call__(self, operands: ConvOperands, out: Array, stream: Stream) -> None:
        staging.stage(self._problem, Spec.of(out), evenly=False).run(self._launch, operands, out, stream)

    def _launch(self, staged: Staged, stream: Stream) -> None:
        x, w, bias, residual, out, axes = staged
        specs = [Spec.of(each) for each in (x, out, residual) if each is not None]
        launch = _prepare(self._problem, self._design, axes, *specs)
        addend = bytes(_BIAS.size) if bias is None else _BIAS.pack(bias._ptr, bias.strides[0] // bias.itemsize)
        values = (
            hopper.encode(launch.x, x) if launch.x else bytes(tensor_map.NBYTES),
            hopper.encode(launch.w, w),
            _pack(out) + _pack(x) + _pack(residual) + addend + launch.sizes,
        )
        reads = [each._buffer for each in staged[:4] if each is not None]
        kernel = kernels.own(stream.device, launch.variant)
        kernel._submit(stream, launch.blocks, hopper.THREADS, designs.SHARED_BYTES, values, reads, [out._buffer])


def runners(problem: ConvProblem) -> Iterator[Runner]:
    return (Runner(problem, design) for design in _ranked(problem)[:_CANDIDATES])
