"""conv3d's weight gradient, through kernels_src/conv3d/hopper/gradient*.cu."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.ops import divisors, hopper
from gpurt.ops.conv3d import slabs
from gpurt.ops.conv3d.backward_weight import staging
from gpurt.ops.conv3d.backward_weight.staging import Staged
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.hopper import costs, gradient_designs, layers, patches
from gpurt.ops.conv3d.hopper.gradient_designs import Design
from gpurt.ops.conv3d.hopper.patches import ITEMSIZE, SIDE
from gpurt.ops.conv3d.problem import ConvProblem
from gpurt.ops.specs import Spec
from gpurt.runtime import buffers, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "hopper"

_STRIP_THREADS, _STRIP_BYTES = 128, 2048
_STRIDE, _ADDRESS, _SIZES = struct.Struct("q"), struct.Struct("Q"), struct.Struct("IIiiii")


def _ranked(problem: GradientProblem) -> list[Design]:
    return gradient_designs.ranked(layers.of(problem.forward), problem.device.info.multiprocessors)


def refusal(problem: GradientProblem) -> str | None:
    return layers.refusal(problem.forward) or (None if _ranked(problem) else layers.TOO_WIDE)


def _variants(design: Design, dtype: DType, out: DType, **flags: bool) -> tuple[Variant, Variant]:
    """The product, and the sum of its shares."""
    defines = design.defines() | {"in": dtype.in_kernels, "out": out.in_kernels}
    defines |= {name: int(flags.get(name, False)) for name in ("adds", "replicate", "whole_lines", "has_whole_tiles")}
    product = Variant.of("conv3d/hopper/gradient.cu", "weight_gradient", **defines)
    return product, product._replace(path="conv3d/hopper/gradient_sum.cu", kernel="add_shares")


def default_variants(target: Target) -> list[Variant]:
    if hopper.refusal(target):
        return []
    best = (gradient_designs.ranked(layers.typical(count), costs.MULTIPROCESSORS)[0] for count in (32, 64, 128))
    return [variant for design in best for variant in _variants(design, dtypes.BFLOAT16, dtypes.BFLOAT16)]


class _Launch(NamedTuple):
    """All of a launch but its addresses."""

    variants: tuple[Variant, Variant]
    blocks: int
    strips: int  # in the shared tiles
    share_bytes: int
    x: TensorMap | None
    dy: TensorMap
    sizes: bytes


@functools.lru_cache(maxsize=1024)
def _prepare(
    forward: ConvProblem, design: Design, axes: Geometry, x: Spec, dy: Spec, out: DType, adds: bool
) -> _Launch:
    layer, multiprocessors = layers.of(forward, x.shape[0], axes), forward.device.info.multiprocessors
    halos = design.kind.tensor_map(x, layer, design.row_bytes, 1)
    flags = {
        "adds": adds,
        "replicate": layer.replicates,
        "whole_lines": patches.has_whole_lines(halos, design.row_bytes),
    }
    whole, shared, splits = design.sharing(layer, multiprocessors)
    sizes = (
        patches.pack(design.kind, layer, axes[0].outputs)
        + divisors.pack(*design.grid(layer), design.passes(layer), max(shared, 1))
        + _SIZES.pack(whole, splits, layer.filters, forward.group_channels, dy.shape[4] // layer.groups, layer.channels)
    )
    return _Launch(
        _variants(design, forward.dtype, out, **flags, has_whole_tiles=whole > 0),
        min(whole + shared * splits, multiprocessors),
        shared * design.tile_bytes // _STRIP_BYTES,
        shared * splits * design.tile_bytes,
        halos,
        TensorMap(ITEMSIZE, *patches.map_axes(dy), (design.dy_row_bytes // ITEMSIZE, SIDE, SIDE)),
        sizes,
    )


class Runner:
    def __init__(self, problem: GradientProblem, design: Design) -> None:
        self._forward, self._design, self._staging = problem.forward, design, staging.stage(problem, evenly=False)
        parts = {
            layers.of(problem.forward, slabs.extents(each.outputs)[0], each.geometry) for each in self._staging.slabs
        }
        ways = [design.sharing(layer, problem.device.info.multiprocessors) for layer in parts]
        self.name, self.description = str(design), "; ".join([design.describe(), *self._staging.notes])
        shares = max(way.shared_tiles * way.splits for way in ways)
        self.workspace_bytes = self._staging.workspace_bytes + shares * design.tile_bytes

    def __call__(self, operands: GradientOperands, out: Array, stream: Stream) -> None:
        self._staging.run(self._launch, operands, out, stream)

    def _launch(self, staged: Staged, stream: Stream) -> None:
        x, dy, dw, adds, axes = staged
        launch = _prepare(self._forward, self._design, axes, Spec.of(x), Spec.of(dy), dw._type, adds)
        product, total = launch.variants
        writes, address = [dw._buffer], 0
        if launch.strips:
            shares, address = buffers.obtain(stream, launch.share_bytes, "scratch")
            writes.append(shares)
        result = layers.pack_pixels(dw) + _STRIDE.pack(dw.strides[4] // dw.itemsize)
        problem = result + layers.pack_pixels(x) + _ADDRESS.pack(address) + launch.sizes
        values, reads = (layers.encode(launch.x, x), layers.encode(launch.dy, dy), problem), [x._buffer, dy._buffer]
        kernel = kernels.own(stream.device, product)
        kernel._submit(stream, launch.blocks, hopper.THREADS, costs.SHARED_BYTES, values, reads, writes)
        if launch.strips:
            kernels.own(stream.device, total)._submit(stream, launch.strips, _STRIP_THREADS, 0, [problem], [], writes)


def runners(problem: GradientProblem) -> Iterator[Runner]:
    return (Runner(problem, design) for design in _ranked(problem)[: layers.CANDIDATES])
