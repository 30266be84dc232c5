"""Checks a ragged dot's arguments, and describes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes, symbols
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints, ceil_div, next_power_of_two
from gpurt.operands import FLOATS, ArrayOutput, Factor, FactorSpec, Operand, Scaled, Spec, as_factor, checks, limits
from gpurt.ops.ragged_dot import sizes
from gpurt.ops.ragged_dot.sizes import Sizes
from gpurt.runtime import Device, View, importing

_FEW_ROWS = 24  # in the average group


class RaggedOperands(NamedTuple):
    lhs: Factor
    rhs: Factor
    sizes: View | Ints  # on the device, or checked and on the host
    bias: View | None = None

    def arrays(self) -> dict[str, View]:
        every = *self.lhs[:2], *self.rhs[:2], *self[2:]
        return checks.present(("lhs", "lhs's scale", "rhs", "rhs's scale", "group_sizes", "bias"), every)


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
        return self.lhs.shape[0]

    @property
    def k(self) -> int:
        return self.lhs.shape[1]

    @property
    def n(self) -> int:
        return self.rhs.shape[-1]

    @property
    def splits_k(self) -> bool:
        """Whether it is the weight gradient."""
        return len(self.rhs.data.shape) == 2

    @property
    def has_few_rows(self) -> bool:
        """Whether the groups are so short that memory limits the speed, and not arithmetic."""
        return self.m <= _FEW_ROWS * (1 if self.splits_k else self.groups or 1)

    @property
    def output(self) -> ArrayOutput:
        return ArrayOutput((*[self.groups] * self.splits_k, self.m, self.n), self.out_type, has_type_option=True)

    def most_row_tiles(self, rows: int) -> int:
        """How many tiles of up to ``rows`` rows any group sizes can need."""
        if self.splits_k:
            return self.groups * ceil_div(self.m, rows)
        return ceil_div(self.m, rows) + symbols.minimum(self.groups or 1, self.m or 1) - 1

    def fixed(self) -> dict[str, Any]:
        shape = {"the result's shape": self.output.shape} if self.splits_k else {"rhs's shape": self.rhs.shape}
        types = {"lhs's dtype": self.lhs.data.dtype, "rhs's dtype": self.rhs.data.dtype}
        axis, bias = "k" if self.splits_k else "m", self.bias and self.bias.dtype
        return {"the device": self.device, "the ragged axis": axis, **shape, **types, "bias": bias}

    def options(self) -> dict[str, Any]:
        return {"out_dtype": self.out_type, "precision": "tf32" if self.tf32 else "highest"}

    def bucket(self) -> object:
        bias = self.bias and self.bias.dtype
        return self.lhs.bucket(), self.rhs.bucket(), bias, next_power_of_two(self.groups), self[5:]

    def operands(self, make: Callable[[Spec], View]) -> RaggedOperands:
        total, shares = self.k if self.splits_k else self.m, sizes.uneven_shares(self.groups)
        uneven = np.random.default_rng(0).multinomial(total, shares) if self.groups else shares
        bias = make(self.bias) if self.bias else None
        return RaggedOperands(self.lhs.make(make), self.rhs.make(make), tuple(uneven.tolist()), bias)

    def __str__(self) -> str:
        groups = f" in {self.groups} groups of k" * self.splits_k
        bias = f" + {self.bias.dtype} bias" if self.bias else ""
        return f"{self.lhs} x {self.rhs}{groups}{bias} -> {self.out_type} on {self.device}"


def weight_order(rhs: Spec) -> tuple[str, bool]:
    """Which axis of [g, k, n] is contiguous or nearest to it, "k" or "mn", and whether it is chunked."""
    if rhs.is_chunked(1):
        return "k", True
    if rhs.is_chunked(2):
        return "mn", True
    return "k" if abs(rhs.strides[1]) < abs(rhs.strides[2]) else "mn", False


def is_transposed(matrices: View) -> bool:
    """Whether a weight gradient lies by columns. Its transpose is then written, which is the same kind of product."""
    return abs(matrices.strides[1]) < abs(matrices.strides[2])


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
    if isinstance(group_sizes, range) or (isinstance(group_sizes, np.ndarray) and group_sizes.ndim):
        _check_groups(len(group_sizes[: limits.MAX_GROUPS + 1]))  # A vast one must not become a tuple first.
    operands = RaggedOperands(lhs, rhs, given := sizes.read(group_sizes), bias)
    device = checks.common_device("ragged_dot", operands.arrays())
    groups = given.shape[0] if isinstance(given, View) else len(given)
    check_shapes(lhs.shape, rhs.shape, bias.shape if bias else None, groups)
    dtype = checks.product_type("ragged_dot", {"lhs": lhs.data.dtype, "rhs": rhs.data.dtype}, FLOATS)
    out_type = dtype if out_dtype is None else checks.check_type("ragged_dot: out_dtype", out_dtype, FLOATS)
    if bias:
        checks.check_type("ragged_dot: bias", bias.dtype, FLOATS)
    tf32 = checks.permits_tf32("ragged_dot", precision) and dtype is dtypes.FLOAT32
    specs = lhs.spec(), rhs.spec(), Spec.of(bias) if bias else None
    problem = RaggedProblem(device, *specs, groups, dtype, out_type, tf32)
    if not isinstance(given, View):
        symbols.apply(sizes.check, given, *((problem.k, "columns") if problem.splits_k else (problem.m, "rows")))
    return problem, operands


def check_shapes(lhs: Ints, rhs: Ints, bias: Ints | None, groups: int) -> None:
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
    if limits.exceeds(*lhs, *rhs):
        raise ValueError(f"ragged_dot: lhs is {lhs} and rhs {rhs}, but no axis may pass {limits.MAX_EXTENT:,}")
    limits.check_elements("ragged_dot", lhs=lhs, rhs=rhs, result=(*[groups] * (not stacked), lhs[0], n))


def _check_groups(groups: int) -> None:
    if groups > limits.MAX_GROUPS:
        raise ValueError(f"ragged_dot: group_sizes has too many entries; the limit is {limits.MAX_GROUPS:,}")
