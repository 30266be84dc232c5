"""Checks a top-k's arguments, and describes it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes
from gpurt.layout import as_int, next_power_of_two
from gpurt.operands import ArrayOutput, Operand, Spec, TupleOutput, check_type, limits
from gpurt.runtime import Device, View, importing

_ORDERED = tuple(dtype for dtype in dtypes.ALL if dtype.kind in "iuf" and dtype is not dtypes.E8M0)


class TopKOperands(NamedTuple):
    x: View

    def arrays(self) -> dict[str, View]:
        return {"x": self.x}


class TopKProblem(NamedTuple):
    device: Device
    x: Spec
    k: int
    axis: int  # as it was given, perhaps negative
    largest: bool

    @property
    def length(self) -> int:
        return self.x.shape[self.axis]

    @property
    def rows(self) -> int:
        return math.prod(self.x.shape) // (self.length or 1)

    @property
    def output(self) -> TupleOutput:
        shape = list(self.x.shape)
        shape[self.axis] = self.k
        parts = tuple(ArrayOutput(tuple(shape), dtype) for dtype in (self.x.dtype, dtypes.INT64))
        return TupleOutput(("values", "indices"), parts)

    def options(self) -> dict[str, Any]:
        return {"k": self.k, "axis": self.axis, "largest": self.largest}

    def fixed(self) -> dict[str, Any]:
        return {"the device": self.device, "x's dtype": self.x.dtype}

    def bucket(self) -> object:
        return self.x.bucket(), next_power_of_two(self.k), self.axis % len(self.x.shape)

    def operands(self, make: Callable[[Spec], View]) -> TopKOperands:
        return TopKOperands(make(self.x))

    def __str__(self) -> str:
        end = "largest" if self.largest else "smallest"
        return f"the {self.k} {end} along axis {self.axis} of {self.x.dtype} {list(self.x.shape)} on {self.device}"


def describe(x: Operand, k: int, *, axis: int = -1, largest: bool = True) -> tuple[TopKProblem, TopKOperands]:
    x = importing.view(x, "top_k: x")
    if not isinstance(largest, bool | np.bool_):
        raise TypeError(f"top_k: largest must be True or False, not {largest!r}")
    k, axis = as_int(k, "top_k: k"), as_int(axis, "top_k: axis")
    check_type("top_k: x", x.dtype, _ORDERED)
    limits.check_elements("top_k", x=x.shape)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"top_k: axis is {axis}, but x has shape {x.shape}")
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"top_k: k is {k}; use 0 to {x.shape[axis]}, the length of x's axis {axis}")
    return TopKProblem(x.device, Spec.of(x), k, axis, bool(largest)), TopKOperands(x)
