"""Checks a matmul's arguments, and describes it."""

import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from gpurt import dtypes, layout, settings, symbols
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints
from gpurt.operands import FLOATS, ArrayOutput, Factor, FactorSpec, Operand, ScaledOutput, Spec, checks, limits
from gpurt.operands.scaled import Scaled, as_factor, as_scale
from gpurt.runtime import Device, View, importing

_WIDE_TYPES = (dtypes.FLOAT64, dtypes.BY_NAME["complex64"], dtypes.BY_NAME["complex128"])
_ACTIVATIONS = ("relu", "gelu")


class MatmulOperands(NamedTuple):
    a: Factor
    b: Factor
    bias: View | None
    c: View | None
    out_scale: View | float | None
    unread: int = 0  # 1 if c was given with a beta of 0; see Call

    def arrays(self) -> dict[str, View]:
        every = *self.a[:2], *self.b[:2], *self[2:5]
        return checks.present(("a", "a's scale", "b", "b's scale", "bias", "c", "scale"), every)


class MatmulProblem(NamedTuple):
    device: Device
    a: FactorSpec
    b: FactorSpec
    bias: Spec | None
    c: Spec | None
    out_scale: Spec | None  # that of a single element, if it is a number
    shape: Ints  # of the result
    dtype: DType  # holds every value of both operands
    out_type: DType
    activation: str | None = None
    alpha: complex = 1
    beta: complex = 0
    tf32: bool = False
    planned_scale: float | None = None  # That number is kept here, since a Plan is called with the arrays alone.

    @property
    def output(self) -> ArrayOutput | ScaledOutput:
        data = ArrayOutput(self.shape, self.out_type, may_be="c", has_type_option=True)
        return ScaledOutput(data, (), None) if self.out_type in dtypes.FP8 else data

    def options(self) -> dict[str, Any]:
        scalars = {"alpha": self.alpha, "beta": self.beta, "precision": "tf32" if self.tf32 else "highest"}
        result = {"out_dtype": self.out_type, "planned_scale": self.planned_scale}
        return {"activation": self.activation, **result, **scalars}

    def fixed(self) -> dict[str, Any]:
        types = {"a's dtype": self.a.data.dtype, "b's dtype": self.b.data.dtype, "bias": self.bias and self.bias.dtype}
        return {"the device": self.device, **types, "out_scale": self.out_scale and self.out_scale.dtype}

    def bucket(self) -> object:
        arrays = [each and each.bucket() for each in (self.a, self.b, self.bias, self.c, self.out_scale)]
        return arrays, self.out_type, self.activation, self.tf32

    def operands(self, make: Callable[[Spec], View]) -> MatmulOperands:
        bias, c, out_scale = (make(spec) if spec else None for spec in (self.bias, self.c, self.out_scale))
        return MatmulOperands(self.a.make(make), self.b.make(make), bias, c, out_scale)

    def __str__(self) -> str:
        extras = " + c" * bool(self.c) + " + bias" * bool(self.bias) + f", {self.activation}" * bool(self.activation)
        return f"{self.a} x {self.b}{extras} -> {self.out_type} on {self.device}"


def describe(
    a: Operand | Scaled,
    b: Operand | Scaled,
    bias: Operand | None = None,
    c: Operand | None = None,
    out_scale: Operand | float | None = None,
    *,
    activation: str | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    out_dtype: DTypeLike = None,
    precision: str = "highest",
    planned_scale: float | None = None,
) -> tuple[MatmulProblem, MatmulOperands]:
    for name, number in (("alpha", alpha), ("beta", beta)):
        if not isinstance(symbols.example(number), numbers.Complex):
            raise TypeError(f"matmul: {name} is a {type(number).__name__}, and must be a number")
    left, right = as_factor(a, "matmul: a"), as_factor(b, "matmul: b")
    bias = None if bias is None else importing.view(bias, "matmul: bias")
    c = None if c is None else importing.view(c, "matmul: c")
    out_scale = planned_scale if out_scale is None else out_scale
    if isinstance(scale := None if out_scale is None else as_scale("matmul: out_scale", out_scale), View):
        if scale.size != 1:
            raise ValueError(f"matmul: out_scale has shape {scale.shape}, and must be one number")
        scale = scale.strided((), ())
    operands = MatmulOperands(left, right, bias, c if beta else None, scale, unread=bool(c and not beta))
    device = checks.common_device("matmul", operands.arrays())

    shape = _result_shape(left.shape, right.shape)
    limits.check_elements("matmul", a=left.shape, b=right.shape, result=shape)
    dtype = checks.product_type("matmul", {"a": left.data.dtype, "b": right.data.dtype}, (*FLOATS, *_WIDE_TYPES))
    related = FLOATS if dtype in FLOATS else (dtype,)
    out_types = (*FLOATS, *dtypes.FP8) if dtype in FLOATS else related
    out_type = dtype if out_dtype is None else checks.check_type("matmul: out_dtype", out_dtype, out_types)
    if scale is not None and out_type not in dtypes.FP8:
        raise ValueError(f"matmul: out_scale needs an fp8 out_dtype, and the result is {out_type}")
    if (symbols.example(alpha).imag or symbols.example(beta).imag) and dtype.kind != "c":
        raise TypeError(f"matmul: alpha is {alpha} and beta {beta}, but for {dtype} each must be a real number")
    itemsize = 8 if dtype.name in ("float64", "complex128") else 4
    alpha = 1.0 if alpha == 1 else symbols.apply(_as_scalar, "matmul: alpha", alpha, itemsize)  # 1 needs no check.
    beta = symbols.apply(_as_scalar, "matmul: beta", beta, itemsize)
    if beta and not c:
        raise ValueError(f"matmul: beta is {beta}, but there is no c to multiply by it")
    if activation is not None:
        activation = settings.one_of(activation, _ACTIVATIONS, "matmul: activation")
        if dtype.kind == "c":
            raise TypeError(f"matmul: {activation} is not defined for {dtype}")
    for what, addend in (("matmul: bias", bias), ("matmul: c", c)):
        if addend:
            checks.check_type(what, addend.dtype, related)
            if layout.broadcast_strides(addend.shape, addend.strides, shape) is None:
                raise ValueError(f"{what} has shape {addend.shape}, which does not broadcast to the result's {shape}")
    tf32 = checks.permits_tf32("matmul", precision) and dtype is dtypes.FLOAT32

    bias_spec, c_spec = (Spec.of(each) if each else None for each in (bias, operands.c))
    scale_spec, planned_scale = (Spec.of(scale), None) if isinstance(scale, View) else (None, scale)
    scale_spec = scale_spec if planned_scale is None else Spec.dense((), dtypes.FLOAT32)
    specs = left.spec(), right.spec(), bias_spec, c_spec, scale_spec
    return MatmulProblem(device, *specs, shape, dtype, out_type, activation, alpha, beta, tf32, planned_scale), operands


def _result_shape(a: Ints, b: Ints) -> Ints:
    if not a or not b:
        raise ValueError(f"matmul: a has shape {a} and b {b}, but each needs at least one axis")
    k = b[max(-2, -len(b))]
    if a[-1] != k:
        hint = "; for weights stored [n, k], pass b.mT" if a[-1] == b[-1] else ""
        raise ValueError(f"matmul: a {a} has k = {a[-1]} but b {b} has k = {k}{hint}")
    pairs = list(itertools.zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(first != 1 and second not in (1, first) for first, second in pairs):
        raise ValueError(f"matmul: the batch axes of a {a} and b {b} do not broadcast")
    batch = [second if first == 1 else first for first, second in pairs]
    if limits.exceeds(*a, *b, math.prod(batch)):
        most = limits.MAX_EXTENT
        raise ValueError(f"matmul: a is {a} and b {b}, but no axis, nor the whole batch, may pass {most:,}")
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _as_scalar(what: str, value: complex, itemsize: int) -> complex:
    """A float unless it has an imaginary part. Each part must fit in ``itemsize`` bytes."""
    real = layout.as_float(value.real, what, itemsize)
    return complex(real, layout.as_float(value.imag, what, itemsize)) if value.imag else real
