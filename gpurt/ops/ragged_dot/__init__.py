"""Ragged dot: the grouped product at the heart of a mixture-of-experts layer."""

from __future__ import annotations

from gpurt.dtypes import DTypeLike
from gpurt.ops.dispatch import Op
from gpurt.ops.operands import Operand
from gpurt.ops.ragged_dot import expand, hopper, portable, reference
from gpurt.ops.ragged_dot.examples import EXAMPLES
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, describe
from gpurt.ops.ragged_dot.sizes import Sizes
from gpurt.ops.scaled import Scaled
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import StreamLike

RAGGED_DOT: Op[RaggedProblem, RaggedOperands] = Op(
    "ragged_dot",
    "lhs rhs group_sizes bias out out_dtype precision impl",
    describe,
    [hopper, reference, portable, expand],
    aliases={"fused": ("hopper", "portable")},
    examples=EXAMPLES,
    only_on_request=("expand",),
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
    """Multiply each group of rows of ``lhs`` [m, k] by its own matrix of ``rhs`` [g, k, n].

    ``group_sizes`` splits the rows in order, and ``bias`` [g, n] is added to each group's rows. Rows past
    the last group are zero. Sizes in a list or a NumPy array are checked. Sizes on the device are read only
    there: a negative one counts as 0, and groups are clipped at the last row.

    With ``rhs`` [k, n] the sizes split k instead, and the result is [g, m, n]: the weight gradient.

    Sums are kept in float32. ``precision="tf32"`` permits TF32 for float32 operands.
    """
    arrays, options = (lhs, rhs, group_sizes, bias, out), (out_dtype, precision, impl)
    result: Array = RAGGED_DOT._call(arrays, options, stream)
    return result
