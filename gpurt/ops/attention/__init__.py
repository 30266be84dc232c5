"""Flash attention, and its backward pass."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from gpurt.dispatch import Op
from gpurt.operands import Operand
from gpurt.ops.attention.cudnn import CUDNN
from gpurt.ops.attention.examples import BACKWARD_EXAMPLES, FORWARD_EXAMPLES
from gpurt.ops.attention.hopper import HOPPER
from gpurt.ops.attention.portable import PORTABLE
from gpurt.ops.attention.problem import BACKWARD, FORWARD, describe, describe_backward
from gpurt.ops.attention.reference import NUMPY
from gpurt.runtime import Array, StreamLike

_IMPLEMENTATIONS = [NUMPY, HOPPER, CUDNN, PORTABLE]
_VARYING, _FIXED = "q k v mask lengths seed scale dropout softcap sinks cu_seqlens page_table out", "causal window impl"

ATTENTION = Op(FORWARD, describe, _IMPLEMENTATIONS, FORWARD_EXAMPLES, varying=_VARYING, fixed=f"{_FIXED} return_stats")
ATTENTION_BACKWARD = Op(
    BACKWARD,
    describe_backward,
    [each for each in _IMPLEMENTATIONS if each is not HOPPER],
    BACKWARD_EXAMPLES,
    varying=f"{_VARYING} dout output stats",
    fixed=_FIXED,
    aliases={HOPPER.name: ()},  # It has no backward pass, so naming it leaves the choice open.
    leader=ATTENTION,
)


class _Options(TypedDict, total=False):
    causal: bool | str
    scale: float | None
    mask: Operand | None
    window: Sequence[int | None] | None
    lengths: Sequence[Any] | None
    dropout: float
    seed: int | Operand | None
    softcap: float | None
    sinks: Operand | None
    cu_seqlens: Sequence[Any] | None
    page_table: Operand | None
    out: Any
    stream: StreamLike
    impl: str | None


@overload
def attention(
    q: Operand, k: Operand, v: Operand, *, return_stats: Literal[False] = False, **options: Unpack[_Options]
) -> Array: ...
@overload
def attention(
    q: Operand, k: Operand, v: Operand, *, return_stats: Literal[True], **options: Unpack[_Options]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Operand, k: Operand, v: Operand, *, return_stats: bool, **options: Unpack[_Options]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: Operand | None = None,
    window: Sequence[int | None] | None = None,
    lengths: Sequence[Any] | None = None,
    dropout: float = 0.0,
    seed: int | Operand | None = None,
    softcap: float | None = None,
    sinks: Operand | None = None,
    cu_seqlens: Sequence[Any] | None = None,
    page_table: Operand | None = None,
    return_stats: bool = False,
    out: Any = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Any:
    """``softmax(scale * q @ k.mT + mask) @ v`` on [batch, heads, seq, dim], where k and v may have fewer heads.

    ``causal`` is True (the diagonal starts at the top left) or "bottom_right". ``mask`` broadcasts to the scores, and
    is boolean (True attends) or added. ``window`` is the (left, right) keys beside the diagonal. ``lengths`` is
    (q, kv), each with an entry for every batch element. A query with nothing to attend to gives zeros.

    ``softcap`` turns a score into ``softcap * tanh(score / softcap)``, before the mask. ``sinks`` [heads] are logits
    that join each head's softmax and carry no value. ``cu_seqlens`` is (q, kv), each [sequences + 1] running totals of
    sequences that lie end to end in a batch of 1. With ``page_table`` [batch, n], k and v are
    [pages, heads, page_size, dim], and ``lengths`` counts the keys.

    q, k and v are all bfloat16, float16 or float32. The result has that type, and q's shape with v's dim. With
    ``return_stats`` it is (out, stats), where stats [batch, heads, seq] is each query's log-sum-exp in float32.
    It raises TypeError or ValueError for bad arguments, and UnsupportedError if ``impl`` cannot serve them.
    """
    varying = q, k, v, mask, lengths, seed, scale, dropout, softcap, sinks, cu_seqlens, page_table, out
    return ATTENTION.call(varying, (causal, window, impl, return_stats), stream)


def attention_backward(
    dout: Operand,
    q: Operand,
    k: Operand,
    v: Operand,
    output: Operand,
    stats: Operand,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: Operand | None = None,
    window: Sequence[int | None] | None = None,
    lengths: Sequence[Any] | None = None,
    dropout: float = 0.0,
    seed: int | Operand | None = None,
    softcap: float | None = None,
    sinks: Operand | None = None,
    cu_seqlens: Sequence[Any] | None = None,
    page_table: Operand | None = None,
    out: Sequence[Operand] | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> tuple[Array, Array, Array]:
    """(dq, dk, dv), given the ``output`` and ``stats`` of ``attention`` with the same options.

    ``dout`` is the gradient of ``output``, and each result has its operand's shape and type. With dropout, it needs
    the forward pass's ``seed`` and ``impl``. It raises what ``attention`` does, and ValueError for a ``page_table``.
    """
    varying = (
        q,
        k,
        v,
        mask,
        lengths,
        seed,
        scale,
        dropout,
        softcap,
        sinks,
        cu_seqlens,
        page_table,
        out,
        dout,
        output,
        stats,
    )
    result: tuple[Array, Array, Array] = ATTENTION_BACKWARD.call(varying, (causal, window, impl), stream)
    return result
