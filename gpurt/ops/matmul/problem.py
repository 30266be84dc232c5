"""Checks a matmul's arguments, and describes it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes, layout, settings
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints
from gpurt.ops import limits
from gpurt.ops.factors import Factor, FactorSpec
from gpurt.ops.operands import (
    FLOATS,
    MAX_EXTENT,
    Operand,
    cached_checks,
    check_type,
    common_device,
    permits_tf32,
    present,
    product_type,
)
from gpurt.ops.outputs import ArrayOutput, ScaledOutput
from gpurt.ops.quantize.problem import as_number
from gpurt.ops.scaled import Scaled, as_factor, as_scale
from gpurt.ops.specs import Spec
from gpurt.runtime import importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device

WIDE_TYPES = (dtypes.FLOAT64, dtypes.BY_NAME["complex64"], dtypes.BY_NAME["complex128"])
_ACTIVATIONS = ("relu", "gelu")


class MatmulOperands(NamedTuple):
    a: Factor
    b: Factor
    bias: Array | None
    c: Array | None
    out_scale: Array | None

    def arrays(self) -> dict[str, Array]:
        every = *self.a[:2], *self.b[:2], *self[2:]
        return present(("a", "a's scale", "b", "b's scale", "bias", "c", "scale"), every)


class MatmulProblem(NamedTuple):
    device: Device
    a: FactorSpec
    b: FactorSpec
    bias: Spec | None
    c: Spec | None
    out_scale: Spec | None
    shape: Ints  # of the result
    dtype: DType  # holds every value of both operands
    out_type: DType
    activation: str | None = None
    alpha: complex = 1
    beta: complex = 0
    tf32: bool = False
    planned_scale: float | None = None  # out_scale, if it was a number: a plan is called with the arrays alone

    @property
    def output(self) -> ArrayOutput | ScaledOutput:
        data = ArrayOutput(self.shape, self.out_type, may_be="c", has_type_option=True)
        if self.out_type not in dtypes.FP8:
            return data
        return ScaledOutput(data, (), None)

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

    def operands(self, make: Callable[[Spec], Array]) -> MatmulOperands:
        bias, c, out_scale = (make(spec) if spec else None for spec in (self.bias, self.c, self.out_scale))
        return MatmulOperands(self.a.make(make), self.b.make(make), bias, c, out_scale)

    def __str__(self) -> str:
        extras = (
            [" + c"] * bool(self.c) + [" + bias"] * bool(self.bias) + [f", {self.activation}"] * bool(self.activation)
        )
        return f"{self.a} x {self.b}{''.join(extras)} -> {self.out_type} on {self.device}"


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
    alpha, beta = _scalar("alpha", alpha), _scalar("beta", beta)
    out_scale = planned_scale if out_scale is None else out_scale
    a, b = as_factor(a, "matmul: a"), as_factor(b, "matmul: b")
    bias = None if bias is None else importing.view(bias, "matmul: bias")
    c = None if c is None else importing.view(c, "matmul: c")
    operands = MatmulOperands(a, b, bias, c if beta else None, None if out_scale is None else _out_scale(out_scale, a))
    specs = [None if array is None else Spec.of(array) for array in (bias, c, operands.out_scale)]
    options = activation, alpha, beta, out_dtype, precision, as_number(out_scale)
    return _problem(common_device("matmul", operands.arrays()), a.spec(), b.spec(), *specs, *options), operands


@cached_checks
def _problem(
    device: Device,
    a: FactorSpec,
    b: FactorSpec,
    bias: Spec | None,
    c: Spec | None,
    out_scale: Spec | None,
    activation: str | None,
    alpha: complex,
    beta: complex,
    out_dtype: DTypeLike,
    precision: str,
    planned_scale: float | None,
) -> MatmulProblem:
    shape = _result_shape(a.data.shape, b.data.shape)
    limits.check_elements("matmul", a=a.data.shape, b=b.data.shape, result=shape)
    dtype = product_type("matmul", {"a": a.data.dtype, "b": b.data.dtype}, (*FLOATS, *WIDE_TYPES))
    related = FLOATS if dtype in FLOATS else (dtype,)
    out_types = (*FLOATS, *dtypes.FP8) if dtype in FLOATS else related
    out_type = dtype if out_dtype is None else check_type("matmul: out_dtype", out_dtype, out_types)
    if out_scale and out_type not in dtypes.FP8:
        raise ValueError(f"matmul: out_scale needs an fp8 out_dtype, and the result is {out_type}")
    if (alpha.imag or beta.imag) and dtype.kind != "c":
        raise TypeError(f"matmul: alpha is {alpha} and beta {beta}, but for {dtype} each must be a real number")
    for name, number in (("alpha", alpha), ("beta", beta)):
        for part in (number.real, number.imag):
            layout.as_float(part, f"matmul: {name}", itemsize=8 if dtype.name in ("float64", "complex128") else 4)
    if beta and not c:
        raise ValueError(f"matmul: beta is {beta}, but there is no c to multiply by it")
    if activation is not None:
        activation = settings.one_of(activation, _ACTIVATIONS, "matmul: activation")
        if dtype.kind == "c":
            raise TypeError(f"matmul: {activation} is not defined for {dtype}")
    for name, addend in (("bias", bias), ("c", c)):
        if addend:
            _check_addend(f"matmul: {name}", addend, shape, related)
    tf32 = permits_tf32("matmul", precision) and dtype is dtypes.FLOAT32
    options = activation, alpha, beta, tf32, planned_scale
    return MatmulProblem(device, a, b, bias, c if beta else None, out_scale, shape, dtype, out_type, *options)


def _result_shape(a: Ints, b: Ints) -> Ints:
    if not a or not b:
        raise ValueError(f"matmul: a has shape {a} and b {b}, but each needs at least one axis")
    k = b[max(-2, -len(b))]
    if a[-1] != k:
        hint = "; for weights stored [n, k], pass b.mT" if a[-1] == b[-1] else ""
        raise ValueError(f"matmul: a {a} has k = {a[-1]} but b {b} has k = {k}{hint}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"matmul: the batch axes of a {a} and b {b} do not broadcast") from None
    if max(*a, *b, math.prod(batch)) > MAX_EXTENT:
        raise ValueError(f"matmul: a is {a} and b {b}, but no axis, nor the whole batch, may pass {MAX_EXTENT:,}")
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _scalar(name: str, value: complex) -> complex:
    if not isinstance(value, int | float | numbers.Complex):
        raise TypeError(f"matmul: {name} is a {type(value).__name__}, and must be a number")
    return complex(value) if value.imag else layout.as_float(value.real, f"matmul: {name}")


def _check_addend(what: str, addend: Spec, shape: Ints, types: tuple[DType, ...]) -> None:
    check_type(what, addend.dtype, types)
    if layout.broadcast_strides(addend.shape, addend.strides, shape) is None:
        raise ValueError(f"{what} has shape {addend.shape}, which does not broadcast to the result's {shape}")


def _out_scale(given: Operand | float, beside: Factor) -> Array:
    scale = as_scale("matmul: out_scale", given, beside.data)
    if scale.size != 1:
        raise ValueError(f"matmul: out_scale has shape {scale.shape}, and must be one number")
    return scale._view((), ())
