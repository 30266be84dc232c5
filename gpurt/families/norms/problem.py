"""Checks a norm's arguments, and describes it or its gradient."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gpurt import dtypes, layout
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints
from gpurt.operands import FLOATS, ArrayOutput, Operand, Spec, TupleOutput, activations, checks, limits
from gpurt.operands.activations import Activation
from gpurt.runtime import Device, View, importing


class NormOperands(NamedTuple):
    x: View
    weight: View | None = None
    bias: View | None = None
    scale: View | None = None
    shift: View | None = None
    dy: View | None = None  # Only a gradient has these two.
    statistics: View | None = None

    def arrays(self) -> dict[str, View]:
        return checks.present(self._fields, self)

    def specs(self) -> tuple[Spec | None, ...]:
        return tuple([Spec.of(each) if each else None for each in self])


class NormProblem(NamedTuple):
    device: Device
    specs: tuple[Spec | None, ...]  # one for each of NormOperands
    axis: int  # that of the channels, from 0
    groups: int | None  # None for rms_norm
    eps: float
    activation: Activation
    out_dtype: DType
    keeps_statistics: bool
    own_options: tuple[tuple[str, Any], ...]  # those that only one of the ops has

    @property
    def x(self) -> Spec:
        assert self.specs[0]
        return self.specs[0]

    @property
    def present(self) -> dict[str, Spec]:
        return {name: spec for name, spec in zip(NormOperands._fields, self.specs, strict=True) if spec}

    @property
    def order(self) -> Ints:
        return memory_order(self.x.shape, self.x.strides)

    @property
    def statistics(self) -> ArrayOutput:
        """The mean and the reciprocal standard deviation of each group, or each reciprocal root mean square."""
        shape = self.x.shape
        if self.groups:
            return ArrayOutput((shape[0], self.groups, 2), dtypes.FLOAT32)
        return ArrayOutput((*shape[: self.axis], 1, *shape[self.axis + 1 :]), dtypes.FLOAT32, self.order)

    @property
    def output(self) -> ArrayOutput | TupleOutput:
        if "dy" in (present := self.present):
            parts = {"dx": ArrayOutput(self.x.shape, self.x.dtype, self.order)}
            for name in ("weight", "bias"):
                if spec := present.get(name):
                    parts[f"d{name}"] = ArrayOutput(spec.shape, spec.dtype)
            return TupleOutput(tuple(parts), tuple(parts.values()))
        y = ArrayOutput(self.x.shape, self.out_dtype, self.order, may_be="x", has_type_option=True)
        return TupleOutput(("y", "statistics"), (y, self.statistics)) if self.keeps_statistics else y

    def options(self) -> dict[str, Any]:
        shared = {"eps": self.eps, "activation": self.activation, "out_dtype": self.out_dtype}
        return {**dict(self.own_options), **shared, "keeps_statistics": self.keeps_statistics}

    def fixed(self) -> dict[str, Any]:
        types = zip(NormOperands._fields, self.specs, strict=True)
        return {"the device": self.device, **{f"{name}'s dtype": spec and spec.dtype for name, spec in types}}

    def bucket(self) -> object:
        return [spec and spec.bucket() for spec in self.specs], self.axis, self.groups, self.activation, self.out_dtype

    def operands(self, make: Callable[[Spec], View]) -> NormOperands:
        return NormOperands._make(spec and make(spec) for spec in self.specs)

    def __str__(self) -> str:
        over = f"in {self.groups} groups" if self.groups else f"along axis {self.axis}"
        return f"{self.x.dtype} {list(self.x.shape)} {over} -> {self.out_dtype} on {self.device}"


def memory_order(shape: Ints, strides: Ints) -> Ints:
    """The axes of a norm's result, from the slowest to the fastest. They follow x, or C order if x is broadcast."""
    axes = range(len(shape))
    if any(strides[axis] == 0 and shape[axis] > 1 for axis in axes):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -abs(strides[axis]) if strides[axis] != 0 else -math.inf))


def describe(
    op: str,
    x: View,
    axis: int,
    groups: int | None,
    own_options: dict[str, Any],
    *,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    scale: Operand | None = None,
    shift: Operand | None = None,
    activation: Activation = None,
    out_dtype: DTypeLike = None,
    keeps_statistics: bool = False,
) -> tuple[NormProblem, NormOperands]:
    """The op has checked its own options, and has found ``axis`` and ``groups`` from them."""
    given = {"weight": weight, "bias": bias, "scale": scale, "shift": shift}
    others = {name: importing.view(each, f"{op}: {name}") for name, each in given.items() if each is not None}
    operands = NormOperands(x, **others)
    device = checks.common_device(op, operands.arrays())
    for name, array in operands.arrays().items():
        checks.check_type(f"{op}: {name}", array.dtype, FLOATS)
    limits.check_elements(op, x=x.shape)
    if limits.exceeds(*x.shape):
        raise ValueError(f"{op}: x has shape {x.shape}, but an axis may have at most {limits.MAX_EXTENT:,} elements")
    for name, array in others.items():
        if name in ("scale", "shift"):
            check_modulation(f"{op}: {name}", array.shape, x.shape, axis)
        elif array.shape != (x.shape[axis],):
            raise ValueError(f"{op}: {name} has shape {array.shape}, but x {x.shape} needs ({x.shape[axis]},)")
    if not 0 <= (eps := layout.as_float(eps, f"{op}: eps", 4)) < math.inf:
        raise ValueError(f"{op}: eps is {eps}, and must be finite and at least 0")
    wanted = x.dtype if out_dtype is None else checks.check_type(f"{op}: out_dtype", out_dtype, FLOATS)
    options = activations.checked(op, activation), wanted, keeps_statistics, tuple(own_options.items())
    return NormProblem(device, operands.specs(), axis, groups, eps, *options), operands


def check_modulation(what: str, shape: Ints, x_shape: Ints, axis: int) -> None:
    pairs = zip(shape, x_shape, strict=False)
    divides = all(have == want or (have > 0 and want % have == 0) for have, want in pairs)
    if len(shape) != len(x_shape) or not divides or shape[axis] != x_shape[axis]:
        raise ValueError(
            f"{what} has shape {tuple(shape)}, but x has {tuple(x_shape)}; "
            f"each extent must divide x's, and that of axis {axis} must equal it"
        )


def describe_backward(
    describe_forward: Callable[..., tuple[NormProblem, NormOperands]], dy: Operand, statistics: Operand, **forward: Any
) -> tuple[NormProblem, NormOperands]:
    """``forward`` are the arguments of the call that kept ``statistics``, which had no scale or shift."""
    problem, operands = describe_forward(**forward)
    what = "a norm's gradient"
    dy, statistics = importing.view(dy, f"{what}: dy"), importing.view(statistics, f"{what}: statistics")
    operands = operands._replace(dy=dy, statistics=statistics)
    checks.common_device(what, operands.arrays())
    checks.check_type(f"{what}: statistics", statistics.dtype, [dtypes.FLOAT32])
    if dy.shape != problem.x.shape or statistics.shape != problem.statistics.shape:
        raise ValueError(f"{what}: dy {dy.shape} and statistics {statistics.shape} do not go with x {problem.x.shape}")
    out_dtype = checks.check_type(f"{what}: dy", dy.dtype, FLOATS)
    return problem._replace(specs=operands.specs(), out_dtype=out_dtype), operands
