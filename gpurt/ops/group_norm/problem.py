"""Checks the arguments that only group_norm has."""

from typing import Any

from gpurt import settings
from gpurt.families.norms import problem
from gpurt.families.norms.problem import NormOperands, NormProblem
from gpurt.layout import as_int
from gpurt.operands import Operand
from gpurt.runtime import importing

ANY_RANK = "NC..."  # PyTorch's layout
_LAYOUTS = ("ndhwc", "ncdhw", "nhwc", "nchw", "nwc", "ncw", "nc")


def describe(
    x: Operand,
    groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
    layout: str = "NDHWC",
    **shared: Any,
) -> tuple[NormProblem, NormOperands]:
    x, groups = importing.view(x, "group_norm: x"), as_int(groups, "group_norm: groups")
    if layout != ANY_RANK:
        layout = settings.one_of(layout, _LAYOUTS, "group_norm: layout").upper()
        if x.ndim != len(layout):
            raise ValueError(f"group_norm: x has shape {x.shape}, but layout {layout} names {len(layout)} axes")
    elif x.ndim < 2:
        raise ValueError(f"group_norm: x has shape {x.shape}, and must be [n, c, ...]")
    axis = layout.index("C")
    if groups < 1 or x.shape[axis] % groups:
        raise ValueError(f"group_norm: groups is {groups}, and must divide x's {x.shape[axis]} channels")
    own = {"groups": groups, "layout": layout}
    return problem.describe("group_norm", x, axis, groups, own, weight=weight, bias=bias, eps=eps, **shared)
