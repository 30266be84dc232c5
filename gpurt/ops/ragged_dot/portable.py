"""Ragged dot on any device, through kernels_src/ragged_dot/portable.cu."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import matrices, tiling
from gpurt.ops.operands import FLOATS
from gpurt.ops.ragged_dot.problem import KernelOperands, RaggedOperands, RaggedProblem, type_defines
from gpurt.ops.tiling import Tiling
from gpurt.runtime import kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.kernels import Kernel
from gpurt.runtime.streams import Stream

NAME = "portable"

_FEW_ROWS = 24  # in the average group


def refusal(problem: RaggedProblem) -> str | None:
    return None


def _variant(
    shape: Tiling, dtype: DType, out_type: DType, bias_type: DType | None, major: str, chunked: bool, tf32: bool
) -> Variant:
    return Variant.of(
        "ragged_dot/portable.cu",
        "ragged_dot",
        **type_defines(dtype, out_type, bias_type),
        rhs_major=major,
        rhs_chunked=int(chunked),
        tf32=int(tf32),
        tiling=shape.define(),
        shared_bytes=shape.shared_bytes(dtype, out_type),
    )


def default_variants(target: Target) -> list[Variant]:
    return [
        _variant(tiling.choose(target, dtype, False, few_rows, True), dtype, dtype, None, major, True, False)
        for dtype in FLOATS
        for major in ("k", "mn")
        for few_rows in (False, True)
    ]


class _Runner:
    def __init__(self, problem: RaggedProblem, shape: Tiling) -> None:
        info, types = problem.device.info, (problem.dtype, problem.out_type, problem.bias_type)
        self._problem, self._shape = problem, shape
        self._variant = _variant(shape, *types, problem.rhs_major, problem.rhs_chunked, problem.tf32)
        self._threads, self._shared = shape.threads(info), shape.shared_bytes(problem.dtype, problem.out_type)
        self.name, self.description = shape.define(), shape.describe(info, problem.dtype, problem.tf32)
        if not problem.rhs_chunked:
            self.description += "; rhs is read one element at a time, since it is not 16-byte aligned"
        self.description += problem.lhs_copy_note()
        self.workspace_bytes = problem.lhs_copy_bytes()

    @functools.cached_property
    def _launch(self) -> tuple[Kernel, int]:
        """The kernel, and as many blocks as the device runs at once or can have tiles."""
        problem, shape = self._problem, self._shape
        kernel = kernels.own(problem.device, self._variant)
        resident = kernel._loaded[0].resident_blocks(self._threads, self._shared) * problem.device.info.multiprocessors
        return kernel, min(resident, problem.most_row_tiles(shape.rows) * ceil_div(problem.n, shape.columns))

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        problem, rhs = self._problem, operands.rhs
        kernel, blocks = self._launch
        lhs, sizes, reads = KernelOperands.of(problem, operands, stream)
        weights = matrices.pack(rhs, 2, 1), rhs.strides[0] // rhs.itemsize
        values = (matrices.pack(lhs), *weights, sizes, matrices.pack(operands.bias), matrices.pack(out))
        extents = problem.m, problem.n, problem.k
        kernel._submit(stream, blocks, self._threads, self._shared, values + extents, reads, [out._buffer])


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    few_rows = problem.m <= _FEW_ROWS * max(problem.groups, 1)
    shapes = tiling.candidates(problem.device.info, problem.dtype, problem.tf32, few_rows, problem.rhs_chunked)
    return (_Runner(problem, shape) for shape in shapes)
