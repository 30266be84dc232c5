"""The weight gradient on Hopper, through kernels_src/ragged_dot/hopper_gradient.cu."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import hopper
from gpurt.ops.hopper import Tiling
from gpurt.ops.ragged_dot.intake import Intake
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import kernels, scratch
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_DEPTH = 64  # of a stage, and the width of a box

_TALL = Tiling(rows=256, stages=4, cluster=2, load_rows=_DEPTH, held=192)
_SHORT = Tiling(rows=64, stages=8, cluster=1, load_rows=_DEPTH)
_PROBLEM_TAIL = struct.Struct("Qiii4x")


def refusal(problem: RaggedProblem) -> str | None:
    lhs, rhs = problem.lhs.data.dtype, problem.rhs.data.dtype
    if lhs is not rhs or lhs not in hopper.WIDE_TYPES:
        return f"needs a weight gradient's operands both in bfloat16 or float16, not {lhs} and {rhs}"
    return None


def _variant(shape: Tiling, dtype: DType, out_type: DType) -> Variant:
    types = {"in": dtype.in_kernels, "out": out_type.in_kernels}
    return Variant.of("ragged_dot/hopper_gradient.cu", "ragged_dot", **types, **shape.defines(out_type))


def default_variants() -> list[Variant]:
    return [_variant(shape, dtype, dtype) for shape in (_TALL, _SHORT) for dtype in hopper.WIDE_TYPES]


def _in_windows(matrix: Array) -> bytes:
    """The map of a matrix that is indexed (k, index). Its last windows pass the end, where nothing is read."""
    k, width = matrix.shape
    stride = hopper.checked_stride(k, matrix.strides[0])
    return hopper.encode(TensorMap(2, (width, _DEPTH, k), (stride, stride), (_DEPTH, _DEPTH)), matrix)


class Runner:
    def __init__(self, problem: RaggedProblem, shape: Tiling) -> None:
        self._intake = Intake(problem)
        self._shape = shape
        self._variant = _variant(shape, problem.dtype, problem.out_type)
        self._shared = shape.defines(problem.out_type)["shared_bytes"]
        blocks = shape.blocks(problem.device, problem.most_row_tiles(shape.rows), problem.n)
        self.name = str(shape)
        self.description = "; ".join([shape.describe(blocks), *self._intake.notes])
        self.workspace_bytes = self._intake.nbytes

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        operands, sizes = self._intake(operands, stream)
        lhs, rhs, shape = operands.lhs.data.T, operands.rhs.data, self._shape
        if abs(out.strides[1]) < abs(out.strides[2]):  # the transpose is the same kind of product
            lhs, rhs, out = rhs, lhs, out.mT
        groups, m, n = out.shape
        kernel = kernels.own(stream.device, self._variant)
        tickets, counters = scratch.zeroed_counters(stream)
        out_map, output = hopper.output(out, shape)
        problem = sizes + output + _PROBLEM_TAIL.pack(tickets, m, n, len(lhs))
        values = _in_windows(lhs), _in_windows(rhs), out_map, problem
        blocks = shape.blocks(stream.device, groups * ceil_div(m, shape.rows), n)
        reads, writes = operands.buffers(), [out._buffer, *counters]
        kernel._submit(stream, blocks, hopper.THREADS, self._shared, values, reads, writes)


def runners(problem: RaggedProblem) -> Iterator[Runner]:
    shapes = (_SHORT, _TALL) if problem.m <= _SHORT.rows else (_TALL, _TALL._replace(cluster=1))
    return (Runner(problem, shape) for shape in shapes)
