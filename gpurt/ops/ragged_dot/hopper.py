"""Ragged dot on Hopper's wgmma and TMA, through kernels_src/ragged_dot/hopper*.cu."""

from __future__ import annotations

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
from gpurt.ops.ragged_dot.intake import Intake
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, weight_order
from gpurt.ops.specs import Spec
from gpurt.runtime import kernels, scratch
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "hopper"

_PROBLEM_TAIL = struct.Struct("Qiiii")


def refusal(problem: RaggedProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    if not problem.k or not problem.groups:
        return "needs k and the number of groups to be at least 1"
    return hopper_gradient.refusal(problem) if problem.splits_k else hopper_kernels.refusal(problem)


def default_variants(target: Target) -> list[Variant]:
    return [] if hopper.refusal(target) else [*hopper_kernels.default_variants(), *hopper_gradient.default_variants()]


def _tokens_map(lhs: Spec, shape: Tiling) -> TensorMap:
    m, k = lhs.shape
    size = lhs.dtype.itemsize
    strides = checked_stride(m, lhs.strides[0]), checked_stride(1, 0)
    return TensorMap(size, (k, m, 1), strides, (BOX_BYTES // size, shape.load_rows))


def _weights_map(rhs: Spec) -> TensorMap:
    groups, k, n = zip(rhs.shape, rhs.strides, strict=True)
    inner, outer = (k, n) if weight_order(rhs)[0] == "k" else (n, k)
    size = rhs.dtype.itemsize
    strides = checked_stride(*outer), checked_stride(*groups)
    return TensorMap(size, (inner[0], outer[0], groups[0]), strides, (BOX_BYTES // size, COLUMNS // 2))


class Launcher:
    """Launches any kernel that is built on hopper.cuh. They differ in how they get their tokens."""

    def __init__(self, problem: RaggedProblem, shape: Tiling, variant: Variant) -> None:
        self._shape, self._variant = shape, variant
        self._weights = _weights_map(problem.rhs.data)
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


class _Runner:
    def __init__(self, problem: RaggedProblem, choice: Choice) -> None:
        self._intake = Intake(problem, row_scales=True)
        self._launch = Launcher(problem, choice.shape, choice.variant_for(problem))
        self._tokens = _tokens_map(self._intake.lhs.data, choice.shape)
        self.name = str(choice.shape)
        self.description = "; ".join([self._launch.description, *self._intake.notes])
        self.workspace_bytes = self._intake.nbytes

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        operands, sizes = self._intake(operands, stream)
        tokens = hopper.encode(self._tokens, operands.lhs.data)
        in_fp8 = [factor for factor in (operands.lhs, operands.rhs.mT) if factor.data._type in dtypes.FP8]
        scaling = [b"".join(map(matrices.pack_scales, in_fp8))] if in_fp8 else []
        self._launch(tokens, operands, sizes, out, stream, *scaling)


def runners(problem: RaggedProblem) -> Iterator[_Runner | hopper_gradient.Runner]:
    if problem.splits_k:
        return hopper_gradient.runners(problem)
    return (_Runner(problem, choice) for choice in hopper_kernels.choices(problem))
