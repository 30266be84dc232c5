"""A matmul by quantized weights, as a ragged dot of one group. Those kernels widen the weights as they read them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TypeAlias

from gpurt import dtypes
from gpurt.dispatch import Implementation, Runner
from gpurt.dispatch.dry_runs import DryRun
from gpurt.operands import FLOATS, MAX_EXTENT, Factor, FactorSpec, ScaledView, Spec, mxfp4, staging
from gpurt.ops.matmul import epilogue
from gpurt.ops.matmul.batches import Result
from gpurt.ops.matmul.problem import MatmulOperands, MatmulProblem
from gpurt.ops.quantize.portable import quantize_into
from gpurt.ops.ragged_dot import hopper, portable
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import Queue, View, copies, views

_Implementation: TypeAlias = Implementation[MatmulProblem, MatmulOperands]

_WORTH_WIDENING_ROWS = 2048  # From here on, a library's speed repays a widened copy of the weights.


def _is_by_weights(problem: MatmulProblem) -> bool:
    a, b = problem.a, problem.b
    is_one_product = len(b.shape) == 2 and 0 < math.prod(a.shape[:-1]) <= MAX_EXTENT and 0 not in b.shape
    return a.data.dtype in FLOATS and b.data.dtype in dtypes.QUANTIZED and is_one_product


def reads_mxfp4(problem: MatmulProblem) -> bool:
    """Whether b is MXFP4 that the kernels read as it is."""
    return problem.b.data.dtype in dtypes.MXFP4 and _is_by_weights(problem) and mxfp4.packed_axis(problem.b) == 0


def _needs_epilogue(problem: MatmulProblem) -> bool:
    is_row = not problem.bias or math.prod(problem.bias.shape[:-1]) == 1
    return not is_row or problem.alpha != 1 or bool(problem.c or problem.activation) or problem.out_type not in FLOATS


def _as_group(problem: MatmulProblem, operands: MatmulOperands, stream: Queue) -> RaggedOperands:
    a, (k, n), bias = operands.a.data, operands.b.shape, None if _needs_epilogue(problem) else operands.bias
    shape = math.prod(a.shape[:-1]), k
    if not (rows := a.reshaped(shape)):
        stream.note("a is copied, since its batch axes and its rows are not evenly spaced")
        rows = copies.clone(a, a.dtype, stream).reshape(*shape)
    bias = bias and bias.reshape(1, bias.size).broadcast((1, n))
    return RaggedOperands(Factor(rows), operands.b.with_first_axis(), shape[:1], bias)


def _product(problem: MatmulProblem) -> RaggedProblem:
    dry, out_type = DryRun(problem.device), dtypes.FLOAT32 if _needs_epilogue(problem) else problem.out_type
    lhs, rhs, _, bias = _as_group(problem, problem.operands(dry.placeholder), dry)
    specs: tuple[FactorSpec, FactorSpec, Spec | None] = lhs.spec(), rhs.spec(), Spec.of(bias) if bias else None
    return RaggedProblem(problem.device, *specs, 1, problem.dtype, out_type, problem.tf32, clears=False)


class _Runner:
    def __init__(self, problem: MatmulProblem, product: Runner[RaggedOperands]) -> None:
        self._problem, self._product, self.name = problem, product, product.name

    @property
    def description(self) -> str:
        return f"b is widened as it is read; {self._product.description}"

    def __call__(self, operands: MatmulOperands, out: View | ScaledView, stream: Queue) -> None:
        if isinstance(out, ScaledView):
            self(operands, values := views.new(stream, out.data.shape, dtypes.FLOAT32), stream)
            quantize_into(out, values, operands.out_scale, stream)
            return
        problem, group = self._problem, _as_group(self._problem, operands, stream)
        shape = group.lhs.shape[0], out.shape[-1]
        if _needs_epilogue(problem):
            sums = views.new(stream, out.shape, dtypes.FLOAT32)
            self._product(group, sums.reshape(*shape), stream)
            epilogue.apply(problem, Result(out, operands.c, operands.bias), sums, [None, None], problem.alpha, stream)
            return
        scratch = None if out.reshaped(shape) else views.new(stream, out.shape, out.dtype)
        with staging.copied_out(stream, out, scratch, "the result is copied from a dense one") as target:
            self._product(group, target.reshape(*shape), stream)


def _hopper_runners(problem: MatmulProblem) -> Iterator[_Runner]:
    return (_Runner(problem, each) for each in hopper.HOPPER.runners(_product(problem)))


def _hopper_refusal(problem: MatmulProblem) -> str | None:
    if not _is_by_weights(problem) or (problem.b.data.dtype in dtypes.MXFP4 and not reads_mxfp4(problem)):
        return "serves only a 16-bit a times one matrix b of fp8, or of MXFP4 that is packed along k"
    return hopper.HOPPER.refusal(_product(problem))


def _hopper_reservation(problem: MatmulProblem) -> str | None:
    is_tall = math.prod(problem.a.shape[:-1]) >= _WORTH_WIDENING_ROWS
    is_cheap_to_widen = problem.b.data.dtype in dtypes.FP8 and not problem.b.varies_along(0)
    return "is slower than a library at so many rows" if is_tall and is_cheap_to_widen else None


HOPPER: _Implementation = Implementation("hopper", _hopper_runners, _hopper_refusal, reservation=_hopper_reservation)


def added_to(engine: _Implementation) -> _Implementation:
    """The portable implementation, which leaves MXFP4 weights to the portable ragged dot."""

    def runners(problem: MatmulProblem) -> Iterator[Runner[MatmulOperands]]:
        if reads_mxfp4(problem):
            return (_Runner(problem, each) for each in portable.PORTABLE.runners(_product(problem)))
        return iter(engine.runners(problem))

    return dataclasses.replace(engine, runners=runners)
