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
    """Compute ``softmax(scale * q @ k.mT + mask) @ v``, in memory that is linear in the sequence lengths.

    ``q`` is [batch, heads, queries, dim], ``k`` is [batch, kv_heads, keys, dim] and ``v`` is
    [batch, kv_heads, keys, v_dim], where kv_heads divides heads. They share a type: bfloat16, float16 or float32.

    - ``causal`` is True for a diagonal that starts at the top left, or "bottom_right" for one that ends there.
    - ``scale`` defaults to ``1 / sqrt(dim)``.
    - ``mask`` broadcasts to [batch, heads, queries, keys]. It is boolean, where True attends, or a float to add.
    - ``window`` is (left, right), the numbers of keys that a query sees beside the diagonal. None on a side means all.
    - ``lengths`` is (q, kv), each None or [batch] integers that count the queries or keys in use.
    - ``dropout`` is a rate below 1. It needs a ``seed``, which is an integer or an array of one int64.
    - ``softcap`` turns a scaled score into ``softcap * tanh(score / softcap)``, before the mask.
    - ``sinks`` is [heads] logits, each of which joins its head's softmax and carries no value.
    - ``cu_seqlens`` is (q, kv), each [sequences + 1] running totals of sequences that lie end to end in a batch of 1.
      It excludes ``lengths``, ``mask`` and ``page_table``.
    - ``page_table`` is [batch, n] page numbers. ``k`` and ``v`` are then [pages, kv_heads, page_size, dim], and
      ``lengths`` counts the keys. It excludes ``mask`` and ``dropout``.

    The result is [batch, heads, queries, v_dim] in ``q``'s type, and a query with nothing to attend to gives zeros.
    With ``return_stats`` it is (result, stats), where stats [batch, heads, queries] is each query's log-sum-exp in
    float32. It raises TypeError or ValueError for bad arguments, and UnsupportedError if ``impl`` cannot serve them.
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
    """Return the gradients (dq, dk, dv) of ``attention``, each with its operand's shape and type.

    ``output`` and ``stats`` are the results of ``attention`` with the same operands and options, and ``dout`` is the
    gradient of ``output``. With dropout, pass the forward pass's ``seed`` and ``impl``. ``out`` is a tuple of three
    arrays. It raises what ``attention`` does, and ValueError for a ``page_table``.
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
