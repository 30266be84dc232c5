"""Checks a quantization's arguments, and describes it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpurt import dtypes, layout
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints
from gpurt.operands import FLOATS, ArrayOutput, Operand, ScaledOutput, Spec, checks, limits, mxfp4
from gpurt.operands.scaled import as_block, as_scale, check_scale_shape
from gpurt.runtime import Device, View, importing


class QuantizeOperands(NamedTuple):
    x: View
    scale: View | float | None

    def arrays(self) -> dict[str, View]:
        return checks.present(self._fields, self)


class QuantizeProblem(NamedTuple):
    device: Device
    x: Spec
    dtype: DType
    block: Ints | None  # as it was given, with any -1
    scale: Spec | None  # that of a single element, if it is a number
    planned_scale: float | None = None  # That number is kept here, since a Plan is called with the arrays alone.

    @property
    def output(self) -> ScaledOutput:
        if self.dtype is dtypes.FP4:
            *outer, k = self.x.shape
            data = ArrayOutput((*outer, k // 2), dtypes.UINT8)
            return ScaledOutput(data, (*outer, k // mxfp4.BLOCK), mxfp4.block(len(self.x.shape)))
        block = as_block("quantize", self.block, self.x.shape)
        scale_shape = self.scale.shape if self.scale else tuple(map(layout.ceil_div, self.x.shape, block or ()))
        order = tuple(layout.memory_order(self.x.strides))
        return ScaledOutput(ArrayOutput(self.x.shape, self.dtype, order), scale_shape, block)

    def options(self) -> dict[str, Any]:
        dtype = mxfp4.NAME if self.dtype is dtypes.FP4 else self.dtype
        return {"dtype": dtype, "block": self.block, "planned_scale": self.planned_scale}

    def fixed(self) -> dict[str, Any]:
        return {"the device": self.device, "x's dtype": self.x.dtype, "scale": self.scale and self.scale.dtype}

    def bucket(self) -> object:
        return self.x.bucket(), self.dtype, self.block, self.scale is None

    def operands(self, make: Callable[[Spec], View]) -> QuantizeOperands:
        return QuantizeOperands(make(self.x), make(self.scale) if self.scale else None)

    def __str__(self) -> str:
        blocks = f" in blocks of {list(self.block)}" if self.block else ""
        return f"{self.x.dtype} {list(self.x.shape)} -> {self.dtype}{blocks} on {self.device}"


def describe(
    x: Operand,
    dtype: DTypeLike,
    *,
    block: Sequence[int] | None = None,
    scale: Operand | float | None = None,
    planned_scale: float | None = None,
) -> tuple[QuantizeProblem, QuantizeOperands]:
    x, scale = importing.view(x, "quantize: x"), planned_scale if scale is None else scale
    operands = QuantizeOperands(x, given := None if scale is None else as_scale("quantize: scale", scale))
    device = checks.common_device("quantize", operands.arrays())
    checks.check_type("quantize: x", x.dtype, (*FLOATS, dtypes.FLOAT64))
    limits.check_elements("quantize", x=x.shape)
    if isinstance(dtype, str) and dtype == mxfp4.NAME:
        if block is not None or given is not None:
            raise ValueError("quantize: mxfp4 has its own blocks and scales, so it takes neither block nor scale")
        if not x.ndim or x.shape[-1] % mxfp4.BLOCK:
            raise ValueError(f"quantize: x has shape {x.shape}, but mxfp4 needs a last axis that is a multiple of 32")
        return QuantizeProblem(device, Spec.of(x), dtypes.FP4, None, None), operands
    wanted = checks.check_type("quantize: dtype", dtype, dtypes.FP8)
    block = None if block is None else layout.as_ints(block, "quantize: block")
    extents = as_block("quantize", block, x.shape)
    problem = QuantizeProblem(device, Spec.of(x), wanted, block, None)
    if given is None:
        return problem, operands
    spec, number = (Spec.of(given), None) if isinstance(given, View) else (Spec.dense((), dtypes.FLOAT32), given)
    check_scale_shape("quantize", x.shape, spec.shape, extents)
    return problem._replace(scale=spec, planned_scale=number), operands
