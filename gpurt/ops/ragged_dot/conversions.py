"""Converts the factors that no kernel reads as they are, before any implementation sees them.

Those are fp8 whose scales are not float32, and MXFP4 anywhere but in weights that are packed along k.
"""

import dataclasses
from typing import TypeAlias

from gpurt import dtypes
from gpurt.dispatch import Implementation, Runner
from gpurt.dispatch.dry_runs import DryRun
from gpurt.operands import Factor, mxfp4, rescaling
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import Queue, View

_Implementation: TypeAlias = Implementation[RaggedProblem, RaggedOperands]


def _convert(problem: RaggedProblem, lhs: Factor, rhs: Factor, stream: Queue) -> tuple[Factor, Factor]:
    if rhs.data.dtype not in dtypes.MXFP4 or problem.splits_k or mxfp4.packed_axis(rhs) != 1:
        rhs = rescaling.readable("rhs", rhs, problem.dtype, stream)
    return rescaling.readable("lhs", lhs, problem.dtype, stream), rhs


def converted(problem: RaggedProblem) -> RaggedProblem:
    """The problem as the kernels see it."""
    if all(not each.scales or each.scales.dtype is dtypes.FLOAT32 for each in (problem.lhs, problem.rhs)):
        return problem
    dry = DryRun(problem.device)
    lhs, rhs = _convert(problem, problem.lhs.make(dry.placeholder), problem.rhs.make(dry.placeholder), dry)
    return problem._replace(lhs=lhs.spec(), rhs=rhs.spec())


class _Runner:
    def __init__(self, problem: RaggedProblem, product: Runner[RaggedOperands]) -> None:
        self._problem, self._product, self.name = problem, product, product.name

    @property
    def description(self) -> str:
        return self._product.description

    def __call__(self, operands: RaggedOperands, out: View, stream: Queue) -> None:
        lhs, rhs = _convert(self._problem, operands.lhs, operands.rhs, stream)
        self._product(operands._replace(lhs=lhs, rhs=rhs), out, stream)


def added_to(kernels: _Implementation) -> _Implementation:
    return dataclasses.replace(
        kernels,
        runners=lambda problem: (_Runner(problem, each) for each in kernels.runners(converted(problem))),
        refusal=lambda problem: kernels.refusal(converted(problem)),
    )
