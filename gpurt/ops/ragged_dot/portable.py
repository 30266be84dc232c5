"""Ragged dot on any device, through kernels_src/ragged_dot/portable*.cu."""

from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation
from gpurt.dtypes import DType
from gpurt.families import portable
from gpurt.families.portable import Tiling
from gpurt.families.structs import Batch, Matrix, Scales
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import FLOATS, mxfp4
from gpurt.ops.ragged_dot import conversions, layouts
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, weight_order
from gpurt.ops.ragged_dot.sizes import GroupSizes
from gpurt.runtime import Queue, View, launch, resident_blocks


class _Arguments(NamedTuple):
    lhs: Matrix
    rhs: Batch
    lhs_scales: Scales
    rhs_scales: Scales
    sizes: GroupSizes
    bias: Matrix
    out: Matrix
    m: int
    n: int
    k: int
    clears: bool


class _GradientArguments(NamedTuple):
    lhs: Matrix
    rhs: Batch
    lhs_scales: Scales
    rhs_scales: Scales
    sizes: GroupSizes
    out: Batch
    m: int
    n: int
    k: int


_FORWARD = Variant("ragged_dot/portable.cu", "ragged_dot", _Arguments)
_GRADIENT = Variant("ragged_dot/portable_gradient.cu", "ragged_dot", _GradientArguments)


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
        if self.rhs in dtypes.MXFP4 and self.lhs is dtypes.FLOAT16:  # Its scales are multiplied in, and need the range.
            return dtypes.FLOAT32
        return next((each for each in FLOATS[::-1] if each in (self.lhs, self.rhs)), dtypes.BFLOAT16)

    def tilings(self, target: Target, few_rows: bool, wide: bool = False) -> list[Tiling]:
        dtype = self.in_tiles(target)
        direct = self.rhs_chunked and self.lhs is self.rhs is dtype
        return portable.candidates(target, dtype, self.tf32, few_rows, direct, self.scaled, wide)

    def variant(self, target: Target, shape: Tiling, out_type: DType, bias: DType, has_bias: bool) -> Variant:
        dtype, (kernel, lhs_major) = self.in_tiles(target), (_GRADIENT, "mn") if self.splits_k else (_FORWARD, "k")
        shared = shape.shared_bytes(dtype, out_type, self.scaled)
        return (
            kernel.also(lhs=self.lhs, rhs=self.rhs, in_=dtype, out=out_type, bias=bias)
            .also(lhs_major=lhs_major, rhs_major=self.rhs_major, rhs_chunked=self.rhs_chunked)
            .also(tf32=self.tf32, scaled=self.scaled, tiling=shape.define(), shared_bytes=shared, has_bias=has_bias)
        )


def _default_variants(target: Target) -> list[Variant]:
    def variant(inputs: _Inputs, few_rows: bool, wide: bool = False) -> Variant:
        out = inputs.lhs if inputs.lhs in FLOATS else dtypes.BFLOAT16
        return inputs.variant(target, inputs.tilings(target, few_rows, wide)[0], out, out, has_bias=False)

    fp8 = dtypes.resolve(next(iter(target.fp8_types), dtypes.E4M3FN))
    forward = [_Inputs(dtype, dtype, major) for dtype in FLOATS for major in ("k", "mn")]
    forward += [_Inputs(fp8, fp8), *(_Inputs(dtypes.BFLOAT16, weights) for weights in (dtypes.E4M3FN, dtypes.FP4))]
    gradients = [_Inputs(dtype, dtype, "mn", splits_k=True) for dtype in FLOATS]
    tall = [variant(inputs, False, wide) for inputs in (*forward, *gradients) for wide in (False, True)]
    return [*tall, *(variant(inputs, True) for inputs in forward)]


class _Runner:
    def __init__(self, problem: RaggedProblem, inputs: _Inputs, shape: Tiling) -> None:
        self._problem, self._inputs, self._shape, self.name = problem, inputs, shape, shape.define()

    @property
    def description(self) -> str:
        info, inputs = self._problem.device.info, self._inputs
        dtype = inputs.in_tiles(info)
        notes = [f"{each} is widened to {dtype}" for each in dict.fromkeys(inputs[:2]) if each is not dtype]
        if not inputs.rhs_chunked:
            notes.append("rhs is read one element at a time, since it is not 16-byte aligned")
        return "; ".join([self._shape.describe(info, dtype, inputs.tf32), *notes])

    def __call__(self, operands: RaggedOperands, out: View, stream: Queue) -> None:
        problem, inputs, shape, info = self._problem, self._inputs, self._shape, stream.device.info
        lhs_route, rhs_route = layouts.routes(problem)
        lhs = lhs_route.take(operands.lhs, stream)
        rhs = rhs_route.take(mxfp4.in_checkpoint_order(operands.rhs, stream), stream).mT
        factors = Matrix.of(lhs.data), Batch.of(rhs.data), Scales.of(lhs), Scales.of(rhs)
        sizes, extents, bias = GroupSizes.of(operands.sizes, stream), (problem.m, problem.n, problem.k), operands.bias
        arguments: _Arguments | _GradientArguments
        if problem.splits_k:
            arguments = _GradientArguments(*factors, sizes, Batch.of(out), *extents)
        else:
            arguments = _Arguments(*factors, sizes, Matrix.of(bias), Matrix.of(out), *extents, problem.clears)
        variant = inputs.variant(info, shape, out.dtype, bias.dtype if bias else problem.dtype, bool(bias))
        threads, shared = shape.threads(info), shape.shared_bytes(inputs.in_tiles(info), out.dtype, inputs.scaled)
        tiles = problem.most_row_tiles(shape.rows) * ceil_div(problem.n, shape.columns)
        blocks = symbols.minimum(resident_blocks(stream, variant, threads, shared), tiles)
        launch(stream, variant, blocks, threads, arguments, shared)


def _runners(problem: RaggedProblem) -> Iterator[_Runner]:
    lhs, rhs = (route.spec.data for route in layouts.routes(problem))
    major, chunked = ("mn", True) if problem.splits_k else weight_order(rhs)
    if rhs.dtype in dtypes.MXFP4:
        major, chunked = "k", rhs.is_chunked(1) or rhs.dtype is dtypes.FP4_PREPACKED
    inputs = _Inputs(lhs.dtype, rhs.dtype, major, problem.splits_k, chunked, problem.tf32)
    info, rows = problem.device.info, problem.m * (problem.groups if problem.splits_k else 1)
    shapes = inputs.tilings(info, problem.has_few_rows, portable.fills_wide_tiles(info, rows, problem.n))
    return (_Runner(problem, inputs, shape) for shape in shapes)


PORTABLE = conversions.added_to(Implementation("portable", _runners, default_variants=_default_variants))
