"""Ragged dot on any device, through kernels_src/ragged_dot/portable*.cu."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import matrices, tiling
from gpurt.ops.operands import FLOATS
from gpurt.ops.ragged_dot.intake import Intake
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, weight_order
from gpurt.ops.tiling import Tiling
from gpurt.runtime import kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.kernels import Kernel
from gpurt.runtime.streams import Stream

NAME = "portable"


class _Inputs(NamedTuple):
    """What a kernel reads."""

    lhs: DType
    rhs: DType
    rhs_major: str = "k"
    splits_k: bool = False
    rhs_chunked: bool = True
    tf32: bool = False

    @property
    def scaled(self) -> bool:
        return self.lhs in dtypes.FP8 or self.rhs in dtypes.FP8

    def in_tiles(self, target: Target) -> DType:
        """The type that is multiplied. An operand of another type is widened to it as it is loaded."""
        if self.lhs is self.rhs and self.lhs.name in target.matrix_types and self.rhs_major == "k":
            return self.lhs
        return next((each for each in FLOATS[::-1] if each in (self.lhs, self.rhs)), dtypes.BFLOAT16)

    def tilings(self, target: Target, few_rows: bool) -> list[Tiling]:
        dtype = self.in_tiles(target)
        direct = self.rhs_chunked and self.lhs is self.rhs is dtype
        return tiling.candidates(target, dtype, self.tf32, few_rows, direct, self.scaled)

    def variant(self, target: Target, shape: Tiling, out_type: DType, **types: str | int) -> Variant:
        dtype = self.in_tiles(target)
        return Variant.of(
            "ragged_dot/portable_gradient.cu" if self.splits_k else "ragged_dot/portable.cu",
            "ragged_dot",
            **{"lhs": self.lhs.in_kernels, "rhs": self.rhs.in_kernels, "in": dtype.in_kernels, **types},
            lhs_major="mn" if self.splits_k else "k",
            rhs_major=self.rhs_major,
            rhs_chunked=int(self.rhs_chunked),
            tf32=int(self.tf32),
            scaled=int(self.scaled),
            tiling=shape.define(),
            shared_bytes=shape.shared_bytes(dtype, out_type, self.scaled),
        )


def refusal(problem: RaggedProblem) -> str | None:
    return None


def default_variants(target: Target) -> list[Variant]:
    def variant(inputs: _Inputs, few_rows: bool) -> Variant:
        out = inputs.lhs if inputs.lhs in FLOATS else dtypes.BFLOAT16
        shape = inputs.tilings(target, few_rows)[0]
        return inputs.variant(target, shape, out, out=out.in_kernels, bias=out.in_kernels, has_bias=0)

    fp8 = dtypes.resolve(next(iter(target.fp8_types), dtypes.E4M3FN))
    forward = [_Inputs(dtype, dtype, major) for dtype in FLOATS for major in ("k", "mn")]
    forward += [_Inputs(fp8, fp8), _Inputs(dtypes.BFLOAT16, dtypes.E4M3FN)]
    gradients = [variant(_Inputs(dtype, dtype, "mn", splits_k=True), False) for dtype in FLOATS]
    return [variant(inputs, few_rows) for inputs in forward for few_rows in (False, True)] + gradients


class _Runner:
    def __init__(self, problem: RaggedProblem, intake: Intake, inputs: _Inputs, shape: Tiling) -> None:
        info, dtype = problem.device.info, inputs.in_tiles(problem.device.info)
        self._problem, self._intake, self._shape = problem, intake, shape
        self._variant = inputs.variant(info, shape, problem.out_type, **problem.type_defines())
        self._threads, self._shared = shape.threads(info), shape.shared_bytes(dtype, problem.out_type, inputs.scaled)
        notes = [f"{each} is widened to {dtype}" for each in dict.fromkeys(inputs[:2]) if each is not dtype]
        if not inputs.rhs_chunked:
            notes.append("rhs is read one element at a time, since it is not 16-byte aligned")
        self.name, self.workspace_bytes = shape.define(), intake.nbytes
        self.description = "; ".join([shape.describe(info, dtype, inputs.tf32), *notes, *intake.notes])

    @functools.cached_property
    def _launch(self) -> tuple[Kernel, int]:
        """The kernel, and as many blocks as the device runs at once or can have tiles."""
        problem, shape = self._problem, self._shape
        kernel = kernels.own(problem.device, self._variant)
        resident = kernel._loaded[0].resident_blocks(self._threads, self._shared) * problem.device.info.multiprocessors
        return kernel, min(resident, problem.most_row_tiles(shape.rows) * ceil_div(problem.n, shape.columns))

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        problem = self._problem
        kernel, blocks = self._launch
        operands, sizes = self._intake(operands, stream)
        lhs, rhs, extents = operands.lhs, operands.rhs.mT, (problem.m, problem.n, problem.k)
        values: list[bytes | int] = [matrices.pack(lhs.data), matrices.pack_batch(rhs.data)]
        values += matrices.pack_scales(lhs), matrices.pack_scales(rhs), sizes
        if problem.splits_k:
            values += matrices.pack_batch(out), *extents
        else:
            values += matrices.pack(operands.bias), matrices.pack(out), *extents, problem.clears
        kernel._submit(stream, blocks, self._threads, self._shared, values, operands.buffers(), [out._buffer])


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    intake = Intake(problem)
    major, chunked = ("mn", True) if problem.splits_k else weight_order(intake.rhs.data)
    inputs = _Inputs(intake.lhs.data.dtype, intake.rhs.data.dtype, major, problem.splits_k, chunked, problem.tf32)
    for shape in inputs.tilings(problem.device.info, problem.has_few_rows):
        yield _Runner(problem, intake, inputs, shape)
