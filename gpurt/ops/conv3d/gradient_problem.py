"""Checks and describes the gradient of a convolution's input or of its weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import as_ints
from gpurt.operands import FLOATS, ArrayOutput, Operand, Spec, check_type, checks
from gpurt.ops.conv3d.problem import ConvProblem, Settings, checked
from gpurt.runtime import Device, View, importing

DATA, WEIGHT = "conv3d_backward_data", "conv3d_backward_weight"


class GradientOperands(NamedTuple):
    """Their axes are in the order that the caller's ``layout`` names."""

    dy: View
    factor: View  # w for the gradient of x, and x for that of w
    bias: View | None
    factor_name: str

    def arrays(self) -> dict[str, View]:
        return checks.present(("dy", self.factor_name, "bias"), self[:3])


class GradientProblem(NamedTuple):
    forward: ConvProblem  # The operand that is differentiated is dense here, since only its shape is known.
    dy: Spec
    bias: Spec | None
    of_weights: bool
    out_type: DType

    @property
    def device(self) -> Device:
        return self.forward.device

    @property
    def factor(self) -> Spec:
        return self.forward.x if self.of_weights else self.forward.w

    @property
    def output(self) -> ArrayOutput:
        forward = self.forward
        shape, like = (forward.w.shape, forward.x) if self.of_weights else (forward.x.shape, self.dy)
        return ArrayOutput(shape, self.out_type, forward.order_like(like), has_type_option=self.of_weights)

    def options(self) -> dict[str, Any]:
        forward, options = self.forward, self.forward.options()
        del options["activation"], options["upsample"]
        if self.of_weights:
            return options | {"w_shape": forward.w.shape, "out_dtype": self.out_type}
        return options | {"x_shape": forward.x.shape}

    def fixed(self) -> dict[str, Any]:
        return self.forward.fixed() | {"bias": self.bias and self.bias.dtype}

    def bucket(self) -> object:
        return self.forward.bucket(), self.dy.bucket(), bool(self.bias), self.out_type

    def operands(self, make: Callable[[Spec], View]) -> GradientOperands:
        bias = make(self.bias) if self.bias else None
        return GradientOperands(make(self.dy), make(self.factor), bias, "x" if self.of_weights else "w")

    def __str__(self) -> str:
        return f"of {self.forward}"


def describe_data(
    dy: Operand, w: Operand, x_shape: Sequence[int], *, bias: Operand | None = None, **options: Any
) -> tuple[GradientProblem, GradientOperands]:
    addend = None if bias is None else importing.view(bias, f"{DATA}: bias")
    operands = GradientOperands(importing.view(dy, f"{DATA}: dy"), importing.view(w, f"{DATA}: w"), addend, "w")
    return _describe_gradient(DATA, operands, x_shape, None, options), operands


def describe_weight(
    x: Operand, dy: Operand, w_shape: Sequence[int], *, out_dtype: DTypeLike = None, **options: Any
) -> tuple[GradientProblem, GradientOperands]:
    operands = GradientOperands(importing.view(dy, f"{WEIGHT}: dy"), importing.view(x, f"{WEIGHT}: x"), None, "x")
    return _describe_gradient(WEIGHT, operands, w_shape, out_dtype, options), operands


def _describe_gradient(
    op: str, operands: GradientOperands, shape: Any, out_dtype: DTypeLike, options: dict[str, Any]
) -> GradientProblem:
    if forward_only := options.keys() & {"activation", "upsample"}:
        raise TypeError(f"{op}() got an unexpected keyword argument '{min(forward_only)}'")
    given = Settings(**options).frozen()
    of_weights, name, other = op == WEIGHT, operands.factor_name, "w" if op == WEIGHT else "x"
    dy, factor, bias = Spec.of(operands.dy), Spec.of(operands.factor), Spec.of(operands.bias) if operands.bias else None
    shape, device = as_ints(shape, f"{op}: {other}_shape"), checks.common_device(op, operands.arrays())
    if factor.dtype is not (dtype := check_type(f"{op}: dy", dy.dtype, FLOATS)):
        raise TypeError(f"{op}: dy is {dtype} but {name} is {factor.dtype}; convert one with astype")
    if len(shape) != 5 or any(extent < 0 for extent in shape):
        raise ValueError(f"{op}: {other}_shape is {shape}, and must be five sizes")
    x, w = (factor, Spec.dense(shape, dtype)) if of_weights else (Spec.dense(shape, dtype), factor)
    forward = checked(device, given, x, w, None, None)
    if dy.shape != forward.output.shape:
        gives = f"x {x.shape} and w {w.shape} give {forward.output.shape}"
        raise ValueError(f"{op}: dy has shape {dy.shape}, but with these options {gives}")
    if bias:
        check_type(f"{op}: bias", bias.dtype, FLOATS)
        if bias.shape != (channels := forward.spec(x).shape[4:]):
            raise ValueError(f"{op}: bias has shape {bias.shape}, and must be {channels}")
    out_type = dtype if out_dtype is None else check_type(f"{op}: out_dtype", out_dtype, FLOATS)
    return GradientProblem(forward, dy, bias, of_weights, out_type)
