"""Flash attention, and its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpurt.ops.attention import cudnn, examples, portable, reference
from gpurt.ops.attention.problem import (
    BACKWARD,
    FORWARD,
    AttentionOperands,
    AttentionProblem,
    describe,
    describe_backward,
)
from gpurt.ops.dispatch import Op
from gpurt.ops.operands import Operand
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import StreamLike

_FEW_QUERIES = 16


def _reservation(name: str, problem: AttentionProblem) -> str | None:
    decodes = problem.q.shape[2] <= _FEW_QUERIES
    if name == cudnn.NAME and decodes and cudnn.exists_for(problem.device):
        return "would build a plan for every length, so decoding is left to portable"
    if name == portable.NAME and problem.settings.dropout and not decodes and not cudnn.refusal(problem):
        return "would drop other weights than cudnn does"
    return None


def _op(
    name: str, arguments: str, backward: bool, leader: Op[Any, Any] | None = None
) -> Op[AttentionProblem, AttentionOperands]:
    describing: Any = describe_backward if backward else describe
    implementations: Any = [reference, cudnn, portable]
    return Op(
        name, arguments, describing, implementations, {}, examples.of(backward), reservation=_reservation, leader=leader
    )


ATTENTION = _op(FORWARD, "q k v mask lengths seed out causal scale window dropout return_stats impl", backward=False)
ATTENTION_BACKWARD = _op(
    BACKWARD,
    "dout q k v output stats mask lengths seed out causal scale window dropout impl",
    backward=True,
    leader=ATTENTION,
)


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
    return_stats: bool = False,
    out: Any = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Any:
    """``softmax(scale * q @ k.mT + mask) @ v`` on [batch, heads, seq, dim], where k and v may have fewer heads.

    ``causal`` is True (the diagonal starts at the top left) or "bottom_right". ``mask`` broadcasts to the scores, and
    is boolean (True attends) or added. ``window`` is the (left, right) keys beside the diagonal. ``lengths`` is
    (q, kv), each with an entry for every batch element. A query with nothing to attend to gives zeros.

    With ``return_stats`` the result is (out, stats), where stats is each query's log-sum-exp in float32.
    """
    arrays, options = (q, k, v, mask, lengths, seed, out), (causal, scale, window, dropout, return_stats, impl)
    return ATTENTION._call(arrays, options, stream)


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
    out: Sequence[Operand] | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> tuple[Array, Array, Array]:
    """(dq, dk, dv), given the ``output`` and ``stats`` of ``attention`` with the same options.

    With dropout, it also needs the same seed and the same ``impl``.
    """
    arrays, options = (dout, q, k, v, output, stats, mask, lengths, seed, out), (causal, scale, window, dropout, impl)
    result: tuple[Array, Array, Array] = ATTENTION_BACKWARD._call(arrays, options, stream)
    return result
