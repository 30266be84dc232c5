"""Quantization to fp8 and MXFP4."""

from collections.abc import Sequence

from gpurt.dispatch import Op
from gpurt.dtypes import DTypeLike
from gpurt.operands import Operand, Scaled
from gpurt.ops.quantize.examples import EXAMPLES
from gpurt.ops.quantize.portable import PORTABLE
from gpurt.ops.quantize.problem import describe
from gpurt.ops.quantize.reference import NUMPY
from gpurt.runtime import StreamLike

QUANTIZE = Op("quantize", describe, [NUMPY, PORTABLE], EXAMPLES, varying="x scale out", fixed="dtype block impl")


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

    ``dtype="mxfp4"`` quantizes the last axis, a multiple of 32, by the OCP MX rule. It takes no block or scale.

    The result is a Scaled of ``x``'s shape. It raises TypeError or ValueError for bad arguments.
    """
    result: Scaled = QUANTIZE.call((x, scale, out), (dtype, block, impl), stream)
    return result
