"""Ragged dot: the grouped product at the heart of a mixture-of-experts layer."""

from gpurt.dispatch import Op
from gpurt.dtypes import DTypeLike
from gpurt.operands import Operand, Scaled
from gpurt.ops.ragged_dot.cudnn import CUDNN
from gpurt.ops.ragged_dot.examples import EXAMPLES
from gpurt.ops.ragged_dot.expand import EXPAND
from gpurt.ops.ragged_dot.hopper import HOPPER
from gpurt.ops.ragged_dot.portable import PORTABLE
from gpurt.ops.ragged_dot.problem import describe
from gpurt.ops.ragged_dot.reference import NUMPY
from gpurt.ops.ragged_dot.sizes import Sizes
from gpurt.runtime import Array, StreamLike

RAGGED_DOT = Op(
    "ragged_dot",
    describe,
    [HOPPER, NUMPY, PORTABLE, CUDNN, EXPAND],  # Since portable serves everything, cudnn is never the default.
    EXAMPLES,
    varying="lhs rhs group_sizes bias out",
    fixed="out_dtype precision impl",
    aliases={"fused": ("hopper", "portable")},
)


def ragged_dot(
    lhs: Operand | Scaled,
    rhs: Operand | Scaled,
    group_sizes: Sizes,
    *,
    bias: Operand | None = None,
    out_dtype: DTypeLike = None,
    precision: str = "highest",
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """Multiply each group of rows of ``lhs`` [m, k] by its own matrix of ``rhs`` [g, k, n], giving [m, n].

    The integers ``group_sizes`` [g] split the rows in order, and ``bias`` [g, n] is added to each group's rows. Rows
    past the last group are zero. Sizes in a list or a NumPy array are checked. Sizes on the device are read only there:
    a negative one counts as 0, and groups are clipped at the last row.

    With ``rhs`` [k, n] the sizes split k instead, and the result is [g, m, n]. That is the weight gradient, and it
    takes no ``bias``.

    ``lhs`` and ``rhs`` share a type, bfloat16, float16 or float32, and either or both may instead be fp8 or MXFP4.
    ``out_dtype`` defaults to that type, or to bfloat16 if both are quantized. Sums are kept in float32, and
    ``precision="tf32"`` permits TF32 for float32 operands.

    It raises TypeError or ValueError for bad arguments, and UnsupportedError if ``impl`` cannot serve them.
    """
    result: Array = RAGGED_DOT.call((lhs, rhs, group_sizes, bias, out), (out_dtype, precision, impl), stream)
    return result
