"""Ragged dot on Hopper's wgmma and TMA, through kernels_src/ragged_dot/hopper*.cu."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops import hopper, matrices
from gpurt.ops.hopper import BOX_BYTES, COLUMNS, Tiling, checked_stride
from gpurt.ops.ragged_dot import hopper_gradient, hopper_kernels
from gpurt.ops.ragged_dot.hopper_kernels import Choice
from gpurt.ops.ragged_dot.intake import Intake, shares_scales, with_row_scales
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, weight_order
from gpurt.ops.specs import Spec
from gpurt.runtime import kernels, scratch
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "hopper"

_SECTOR_BYTES, _TALL_GROUP = 32, 128
_PROBLEM_TAIL = struct.Struct("Qiiii")


def refusal(problem: RaggedProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    if not problem.k or not problem.groups:
        return "needs k and the number of groups to be at least 1"
    return hopper_gradient.refusal(problem) if problem.splits_k else hopper_kernels.refusal(problem)


def default_variants(target: Target) -> list[Variant]:
    return [] if hopper.refusal(target) else [*hopper_kernels.default_variants(), *hopper_gradient.default_variants()]


def _weights_map(rhs: Spec) -> TensorMap:
    groups, k, n = zip(rhs.shape, rhs.strides, strict=True)
    inner, outer = (k, n) if weight_order(rhs)[0] == "k" else (n, k)
    size, strides = rhs.dtype.itemsize, (checked_stride(*outer), checked_stride(*groups))
    return TensorMap(size, (inner[0], outer[0], groups[0]), strides, (BOX_BYTES // size, COLUMNS // 2))


class Launcher:
    """Launches any kernel that is built on hopper.cuh. They differ in how they get their tokens."""

    def __init__(self, problem: RaggedProblem, shape: Tiling, variant: Variant) -> None:
        self._shape, self._variant, self._weights = shape, variant, _weights_map(problem.rhs.data)
        self._shared = int(dict(variant.defines)["GPURT_SHARED_BYTES"])
        self._sizes = problem.m, problem.n, problem.k, problem.clears
        self._blocks = shape.blocks(problem.device, problem.most_row_tiles(shape.rows), problem.n)
        self.description = shape.describe(self._blocks)

    def __call__(
        self, tokens: bytes, operands: RaggedOperands, sizes: bytes, out: Array, stream: Stream, *extras: bytes
    ) -> None:
        kernel = kernels.own(stream.device, self._variant)
        tickets, counters = scratch.zeroed_counters(stream)
        windows, output = hopper.output(out, self._shape)
        problem = sizes + matrices.pack(operands.bias) + output + _PROBLEM_TAIL.pack(tickets, *self._sizes)
        values = tokens, hopper.encode(self._weights, operands.rhs.data), windows, problem, *extras
        reads, writes = operands.buffers(), [out._buffer, *counters]
        kernel._submit(stream, self._blocks, hopper.THREADS, self._shared, values, reads, writes)


def _bytes_of_copied_scales(problem: RaggedProblem) -> int:
    """Each stage reads a scale from every row. Where arithmetic is the limit, scattered ones cost a fifth."""
    if not (scales := problem.lhs.scales) or not problem.lhs.varies_along(0):
        return 0
    scattered = (
        scales.shape[1] > 1 and abs(scales.strides[0]) > _SECTOR_BYTES and problem.m >= _TALL_GROUP * problem.groups
    )
    return 4 * problem.m * scales.shape[1] if scattered or shares_scales(problem.lhs) else 0


class _Runner:
    def __init__(self, problem: RaggedProblem, choice: Choice) -> None:
        self._intake, self._launch = Intake(problem), Launcher(problem, choice.shape, choice.variant_for(problem))
        lhs, shape = self._intake.lhs.data, choice.shape
        size, strides = lhs.dtype.itemsize, (checked_stride(problem.m, lhs.strides[0]), checked_stride(1, 0))
        self._tokens = TensorMap(size, (problem.k, problem.m, 1), strides, (BOX_BYTES // size, shape.load_rows))
        self._fp8 = [dtype in dtypes.FP8 for dtype in (lhs.dtype, problem.rhs.data.dtype)]
        self._scale_bytes = _bytes_of_copied_scales(problem)
        notes = self._intake.notes + ["lhs's scales are copied, so that those of adjacent rows are adjacent"] * bool(
            self._scale_bytes
        )
        self.name, self.description = str(shape), "; ".join([self._launch.description, *notes])
        self.workspace_bytes = self._intake.nbytes + self._scale_bytes

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        operands, sizes = self._intake(operands, stream)
        if self._scale_bytes:
            operands = operands._replace(lhs=with_row_scales(operands.lhs, stream))
        scaling = []
        if any(self._fp8):
            factors = itertools.compress((operands.lhs, operands.rhs.mT), self._fp8)
            scaling.append(b"".join(map(matrices.pack_scales, factors)))
        self._launch(hopper.encode(self._tokens, operands.lhs.data), operands, sizes, out, stream, *scaling)


def runners(problem: RaggedProblem) -> Iterator[_Runner | hopper_gradient.Runner]:
    if problem.splits_k:
        return hopper_gradient.runners(problem)
    return (_Runner(problem, choice) for choice in hopper_kernels.choices(problem))
