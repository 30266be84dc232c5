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
    """Quantize ``x``, which is bfloat16, float16, float32 or float64, and return a Scaled of the same shape.

    With an fp8 ``dtype``, the codes are ``x / scale`` in float32, saturated and rounded to nearest even. ``block`` has
    one extent for each axis, where -1 means the whole axis, and None gives one scale. ``scale`` is as in ``Scaled``. It
    defaults to each block's largest magnitude over the type's maximum, and to 1 where that is 0.

    ``dtype="mxfp4"`` quantizes the last axis, a multiple of 32, by the OCP MX rule. It takes no ``block`` or ``scale``.

    ``out`` is a Scaled, whose scales are overwritten too, or an array for the codes alone. It raises TypeError or
    ValueError for bad arguments, and UnsupportedError if ``impl`` cannot serve them.
    """
    result: Scaled = QUANTIZE.call((x, scale, out), (dtype, block, impl), stream)
    return result
