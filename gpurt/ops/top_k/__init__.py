"""The k largest or smallest elements along an axis."""

from __future__ import annotations

from gpurt.ops.dispatch import Op
from gpurt.ops.operands import Operand
from gpurt.ops.top_k import portable, reference
from gpurt.ops.top_k.examples import EXAMPLES
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem, describe
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import StreamLike

TOP_K: Op[TopKProblem, TopKOperands] = Op(
    "top_k", "x out k axis largest impl", describe, [reference, portable], {}, EXAMPLES
)


def top_k(
    x: Operand,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    out: tuple[Operand, Operand] | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> tuple[Array, Array]:
    """The ``k`` largest (or smallest) values along ``axis``, in order, and their int64 indices.

    It equals the start of a stable sort: NaN ranks above every number, -0 equals +0, and the lower index wins a tie.
    """
    arrays, options = (x, out), (k, axis, largest, impl)
    result: tuple[Array, Array] = TOP_K._call(arrays, options, stream)
    return result
