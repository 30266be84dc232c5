"""The k largest or smallest elements along an axis."""

from gpurt.dispatch import Op
from gpurt.layout import as_int
from gpurt.operands import Operand
from gpurt.ops.top_k.examples import EXAMPLES
from gpurt.ops.top_k.portable import PORTABLE
from gpurt.ops.top_k.problem import describe
from gpurt.ops.top_k.reference import NUMPY
from gpurt.runtime import Array, StreamLike

TOP_K = Op("top_k", describe, [NUMPY, PORTABLE], EXAMPLES, varying="x k out", fixed="axis largest impl")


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
    """Return the ``k`` largest values along ``axis``, or the smallest if not ``largest``, and their int64 indices.

    They are the start of a stable sort: NaN ranks above every number, -0 equals +0, and the lower index wins a tie.

    ``x`` holds floats or integers. Both results have its shape, with ``k`` along the axis, and ``out`` is a pair of
    such arrays. It raises TypeError for any other type, ValueError unless ``k`` is between 0 and the length of the
    axis, and UnsupportedError if ``impl`` cannot serve the call.
    """
    k, axis = as_int(k, "top_k: k"), as_int(axis, "top_k: axis")  # A 0-d array must not be read as an operand.
    result: tuple[Array, Array] = TOP_K.call((x, k, out), (axis, largest, impl), stream)
    return result
