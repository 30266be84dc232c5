"""Checks the arguments that only rms_norm has."""

from typing import Any

from gpurt.families.norms import problem
from gpurt.families.norms.problem import NormOperands, NormProblem
from gpurt.layout import as_int
from gpurt.operands import Operand
from gpurt.runtime import importing


def describe(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-6,
    axis: int = -1,
    **shared: Any,
) -> tuple[NormProblem, NormOperands]:
    x, axis = importing.view(x, "rms_norm: x"), as_int(axis, "rms_norm: axis")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"rms_norm: axis is {axis}, but x has shape {x.shape}")
    own = {"axis": axis}
    return problem.describe("rms_norm", x, axis % x.ndim, None, own, weight=weight, bias=bias, eps=eps, **shared)
