"""Quantization to fp8."""

from __future__ import annotations

from collections.abc import Sequence

from gpurt.dtypes import DTypeLike
from gpurt.ops.dispatch import Op
from gpurt.ops.operands import Operand
from gpurt.ops.quantize import portable, reference
from gpurt.ops.quantize.examples import EXAMPLES
from gpurt.ops.quantize.problem import QuantizeOperands, QuantizeProblem, describe
from gpurt.ops.scaled import Scaled
from gpurt.runtime.streams import StreamLike

QUANTIZE: Op[QuantizeProblem, QuantizeOperands] = Op(
    "quantize", "x scale out dtype block impl", describe, [reference, portable], {}, EXAMPLES
)


def quantize(
    x: Operand,
    dtype: DTypeLike,
    *,
    block: Sequence[int] | None = None,
    scale: Operand | float | None = None,
    out: Operand | Scaled | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Scaled:
    """``x`` in an fp8 type: the data is ``x / scale`` in float32, saturated and rounded to nearest.

    ``block`` has one extent for each axis, -1 meaning the whole of it; None gives one scale. ``scale``
    defaults to each block's largest magnitude over the type's maximum, and to 1 where that is 0.
    """
    arrays, options = (x, scale, out), (dtype, block, impl)
    result: Scaled = QUANTIZE._call(arrays, options, stream)
    return result
