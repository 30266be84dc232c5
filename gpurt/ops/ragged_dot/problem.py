"""Checks a ragged dot's arguments, and describes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints, ceil_div
from gpurt.ops import limits, matrices
from gpurt.ops.factors import Factor, FactorSpec
from gpurt.ops.operands import (
    FLOATS,
    MAX_EXTENT,
    Operand,
    Values,
    cached_checks,
    check_type,
    common_device,
    permits_tf32,
    present,
    product_type,
)
from gpurt.ops.outputs import ArrayOutput
from gpurt.ops.ragged_dot import sizes
from gpurt.ops.ragged_dot.sizes import Sizes
from gpurt.ops.scaled import Scaled, as_factor
from gpurt.ops.specs import Spec, bucket
from gpurt.runtime import importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.devices import Device

_FEW_ROWS = 24  # in the average group


class RaggedOperands(NamedTuple):
    lhs: Factor
    rhs: Factor
    sizes: Array | Values  # on the device, or checked int32 on the host
    bias: Array | None = None

    def arrays(self) -> dict[str, Array]:
        every = *self.lhs[:2], *self.rhs[:2], *self[2:]
        return present(("lhs", "lhs's scale", "rhs", "rhs's scale", "group_sizes", "bias"), every)

    def buffers(self) -> list[Buffer]:
        return [each._buffer for each in (*self.lhs[:2], *self.rhs[:2], *self[2:]) if type(each) is Array]


class RaggedProblem(NamedTuple):
    device: Device
    lhs: FactorSpec
    rhs: FactorSpec
    bias: Spec | None
    groups: int
    dtype: DType  # holds every value of both operands
    out_type: DType
    tf32: bool = False
    clears: bool = True  # whether rows past the last group must be written

    @property
    def m(self) -> int:
        return self.lhs.data.shape[0]

    @property
    def k(self) -> int:
        return self.lhs.data.shape[1]

    @property
    def n(self) -> int:
        return self.rhs.data.shape[-1]

    @property
    def splits_k(self) -> bool:
        """Whether it is the weight gradient."""
        return len(self.rhs.data.shape) == 2

    @property
    def has_few_rows(self) -> bool:
        """Then memory is the limit, and not arithmetic."""
        return self.m <= _FEW_ROWS * (1 if self.splits_k else max(self.groups, 1))

    @property
    def output(self) -> ArrayOutput:
        return ArrayOutput((*[self.groups] * self.splits_k, self.m, self.n), self.out_type, has_type_option=True)

    def most_row_tiles(self, rows: int) -> int:
        """How many tiles of up to ``rows`` rows any group sizes can need."""
        if self.splits_k:
            return self.groups * ceil_div(self.m, rows)
        return ceil_div(self.m, rows) + max(min(self.groups, self.m) - 1, 0)

    def fixed(self) -> dict[str, Any]:
        shape = self.output.shape if self.splits_k else self.rhs.data.shape
        return {
            "the device": self.device,
            "the ragged axis": "k" if self.splits_k else "m",
            "the result's shape" if self.splits_k else "rhs's shape": shape,
            "lhs's dtype": self.lhs.data.dtype,
            "rhs's dtype": self.rhs.data.dtype,
            "bias": self.bias and self.bias.dtype,
        }

    def options(self) -> dict[str, Any]:
        return {"out_dtype": self.out_type, "precision": "tf32" if self.tf32 else "highest"}

    def bucket(self) -> object:
        return self.lhs.bucket(), self.rhs.bucket(), self.bias and self.bias.dtype, bucket(self.groups), self[5:]

    def operands(self, make: Callable[[Spec], Array]) -> RaggedOperands:
        total, shares = self.k if self.splits_k else self.m, sizes.uneven_shares(self.groups)
        uneven = np.random.default_rng(0).multinomial(total, shares) if self.groups else shares
        bias = make(self.bias) if self.bias else None
        return RaggedOperands(self.lhs.make(make), self.rhs.make(make), uneven.astype(np.int32), bias)

    def type_defines(self) -> dict[str, str | int]:
        bias = {"bias": (self.bias.dtype if self.bias else self.dtype).in_kernels, "has_bias": int(bool(self.bias))}
        return {"out": self.out_type.in_kernels, **bias}  # type: ignore[dict-item]

    def __str__(self) -> str:
        groups = f" in {self.groups} groups of k" * self.splits_k
        bias = f" + {self.bias.dtype} bias" if self.bias else ""
        return f"{self.lhs} x {self.rhs}{groups}{bias} -> {self.out_type} on {self.device}"


def weight_order(rhs: Spec) -> tuple[str, bool]:
    """Which axis of [g, k, n] is contiguous or nearest to it, "k" or "mn", and whether it is chunked."""
    if matrices.is_chunked(rhs, 1):
        return "k", True
    if matrices.is_chunked(rhs, 2):
        return "mn", True
    return "k" if abs(rhs.strides[1]) < abs(rhs.strides[2]) else "mn", False


def describe(
    lhs: Operand | Scaled,
    rhs: Operand | Scaled,
    group_sizes: Sizes,
    bias: Operand | None = None,
    *,
    out_dtype: DTypeLike = None,
    precision: str = "highest",
) -> tuple[RaggedProblem, RaggedOperands]:
    lhs, rhs = as_factor(lhs, "ragged_dot: lhs"), as_factor(rhs, "ragged_dot: rhs")
    bias = None if bias is None else importing.view(bias, "ragged_dot: bias")
    if type(group_sizes) is range:  # before it becomes an array
        _check_groups(len(group_sizes[: limits.MAX_GROUPS + 1]))
    operands = RaggedOperands(lhs, rhs, sizes.view(group_sizes), bias)
    device, groups = common_device("ragged_dot", operands.arrays()), operands.sizes.shape[0]
    problem = _problem(
        device, lhs.spec(), rhs.spec(), None if bias is None else Spec.of(bias), groups, out_dtype, precision
    )
    if isinstance(operands.sizes, Array):
        return problem, operands
    ragged_axis = (problem.k, "columns") if problem.splits_k else (problem.m, "rows")
    return problem, operands._replace(sizes=sizes.checked(operands.sizes, *ragged_axis))


@cached_checks
def _problem(
    device: Device,
    lhs: FactorSpec,
    rhs: FactorSpec,
    bias: Spec | None,
    groups: int,
    out_dtype: DTypeLike,
    precision: str,
) -> RaggedProblem:
    _check_shapes(lhs.data.shape, rhs.data.shape, bias and bias.shape, groups)
    dtype = product_type("ragged_dot", {"lhs": lhs.data.dtype, "rhs": rhs.data.dtype}, FLOATS)
    out_type = dtype if out_dtype is None else check_type("ragged_dot: out_dtype", out_dtype, FLOATS)
    if bias:
        check_type("ragged_dot: bias", bias.dtype, FLOATS)
    tf32 = permits_tf32("ragged_dot", precision) and dtype is dtypes.FLOAT32
    return RaggedProblem(device, lhs, rhs, bias, groups, dtype, out_type, tf32)


def _check_shapes(lhs: Ints, rhs: Ints, bias: Ints | None, groups: int) -> None:
    if len(lhs) != 2:
        raise ValueError(f"ragged_dot: lhs has shape {lhs}, and must be [m, k]")
    if len(rhs) not in (2, 3):
        raise ValueError(
            f"ragged_dot: rhs has shape {rhs}, and must be [groups, k, n], or [k, n] for the sizes to split k"
        )
    *stacked, k, n = rhs
    if lhs[1] != k:
        hint = "; for weights stored [groups, n, k], pass rhs.mT" * (bool(stacked) and lhs[1] == n)
        hint += "; for a weight gradient, pass lhs.T" * (not stacked and lhs[0] == k)
        raise ValueError(f"ragged_dot: lhs {lhs} has k = {lhs[1]} but rhs {rhs} has k = {k}{hint}")
    if stacked and stacked[0] != groups:
        raise ValueError(f"ragged_dot: rhs has {stacked[0]} groups but group_sizes has {groups} entries")
    if bias is not None and not stacked:
        raise ValueError(f"ragged_dot: rhs has shape {rhs}, so this is a weight gradient, which takes no bias")
    if bias is not None and bias != (groups, n):
        raise ValueError(f"ragged_dot: bias has shape {bias}, and must be [groups, n] = {(groups, n)}")
    _check_groups(groups)
    if max(*lhs, *rhs) > MAX_EXTENT:
        raise ValueError(f"ragged_dot: lhs is {lhs} and rhs {rhs}, but no axis may pass {MAX_EXTENT:,}")
    limits.check_elements("ragged_dot", lhs=lhs, rhs=rhs, result=(*[groups] * (not stacked), lhs[0], n))


def _check_groups(groups: int) -> None:
    if groups > limits.MAX_GROUPS:
        raise ValueError(f"ragged_dot: group_sizes has too many entries; the limit is {limits.MAX_GROUPS:,}")
