"""Checks a quantization's arguments, and describes it."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpurt import dtypes, layout
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints
from gpurt.ops import limits
from gpurt.ops.operands import FLOATS, Operand, cached_checks, check_type, common_device
from gpurt.ops.outputs import ArrayOutput, ScaledOutput
from gpurt.ops.scaled import as_block, as_scale, check_scale_shape, grid_of
from gpurt.ops.specs import Spec
from gpurt.runtime import importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device


class QuantizeOperands(NamedTuple):
    x: Array
    scale: Array | None

    def arrays(self) -> dict[str, Array]:
        return {"x": self.x} if self.scale is None else {"x": self.x, "scale": self.scale}


class QuantizeProblem(NamedTuple):
    device: Device
    x: Spec
    dtype: DType
    block: Ints | None  # as it was given, with any -1
    scale: Spec | None
    planned_scale: float | None = None  # the scale, if it was a number: a plan is called with the arrays alone

    @property
    def output(self) -> ScaledOutput:
        block = as_block("quantize", self.block, self.x.shape)
        scale_shape = self.scale.shape if self.scale else grid_of(self.x.shape, block) if block else ()
        order = tuple(layout.memory_order(self.x.strides))
        return ScaledOutput(ArrayOutput(self.x.shape, self.dtype, order), scale_shape, block)

    def options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "block": self.block, "planned_scale": self.planned_scale}

    def fixed(self) -> dict[str, Any]:
        return {"the device": self.device, "x's dtype": self.x.dtype, "scale": self.scale and self.scale.dtype}

    def bucket(self) -> object:
        return self.x.bucket(), self.dtype, self.block, self.scale is None

    def operands(self, make: Callable[[Spec], Array]) -> QuantizeOperands:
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
    operands = QuantizeOperands(x, None if scale is None else as_scale("quantize: scale", scale, x))
    scale_spec = None if operands.scale is None else Spec.of(operands.scale)
    device = common_device("quantize", operands.arrays())
    block = None if block is None else layout.as_ints(block, "quantize: block")
    return _problem(device, Spec.of(x), dtype, block, scale_spec, as_number(scale)), operands


def as_number(scale: Operand | float | None) -> float | None:
    return float(scale) if isinstance(scale, numbers.Real) else None


@cached_checks
def _problem(
    device: Device, x: Spec, dtype: DTypeLike, block: Ints | None, scale: Spec | None, number: float | None
) -> QuantizeProblem:
    check_type("quantize: x", x.dtype, (*FLOATS, dtypes.FLOAT64))
    limits.check_elements("quantize", x=x.shape)
    wanted, extents = check_type("quantize: dtype", dtype, dtypes.FP8), as_block("quantize", block, x.shape)
    if scale:
        check_scale_shape("quantize", x.shape, scale.shape, extents)
    return QuantizeProblem(device, x, wanted, block, scale, number)
