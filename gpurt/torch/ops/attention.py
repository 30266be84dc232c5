"""attention on tensors."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

import gpurt
from gpurt.dispatch.preferences import Preference
from gpurt.dispatch.scripts import NewTensors
from gpurt.ops.attention import ATTENTION
from gpurt.ops.attention.lengths import check_totals
from gpurt.torch import calls
from gpurt.torch.operations import is_direct, operation

_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? q_lengths, Tensor? kv_lengths, Tensor? seed"
_OPTIONS = "str? causal, float? scale, int? left, int? right, float dropout, str? impl"
# These were added after the first release. They come last and have defaults, so that saved graphs still load.
_LATER = "float? softcap=None, " + ", ".join(
    f"Tensor? {name}=None" for name in ("sinks", "q_totals", "kv_totals", "page_table")
)
_SINKS = 14  # This is the index of sinks among the forward op's arguments.
_BY_TOKEN = NewTensors((0, 2, 1, 3))
_NO_PREFERENCE = Preference(ATTENTION.preferences, None)


class _Options(TypedDict, total=False):
    causal: bool | str
    scale: float | None
    mask: Tensor | None
    window: Sequence[int | None] | None
    lengths: Sequence[Any] | None
    dropout: float
    seed: int | Tensor | None
    softcap: float | None
    sinks: Tensor | None
    cu_seqlens: Sequence[Any] | None
    page_table: Tensor | None
    impl: str | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_stats: Literal[False] = False, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_stats: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_stats: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    window: Sequence[int | None] | None = None,
    lengths: Sequence[Any] | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Sequence[Any] | None = None,
    page_table: Tensor | None = None,
    return_stats: bool = False,
    impl: str | None = None,
) -> Any:
    """Run ``gpurt.attention`` on tensors [batch, heads, seq, dim], with gradients for q, k, v and ``sinks``.

    The arguments, results and errors are that op's, and gradients flow through the stats too. Without a ``seed``,
    dropout draws one from PyTorch's generator. It raises ValueError if ``mask`` requires a gradient, or if any input
    does and there is a ``page_table``.
    """
    sides, counts, totals = _pair(window, "window"), _pair(lengths, "lengths"), _pair(cu_seqlens, "cu_seqlens")
    diagonal = causal if isinstance(causal, str) else "top_left" if causal else None
    # A plain call that needs no stats skips the custom op.
    if not (return_stats or dropout) and is_direct((q, k, v), mask, sinks, page_table, *counts, *totals):
        options = mask, lengths, diagonal or False, scale, window, softcap, sinks, cu_seqlens, page_table, impl
        return calls.run(_attend, q, k, v, options)
    q, k, v = calls.autocast(q, "attention: q"), calls.autocast(k, "attention: k"), calls.autocast(v, "attention: v")
    sinks = None if sinks is None else calls.tensor(sinks, "attention: sinks")
    page_table = None if page_table is None else calls.tensor(page_table, "attention: page_table")
    pages = 1 if page_table is None or page_table.ndim != 2 else page_table.shape[1]
    others = mask, _lengths(counts[0], q), _lengths(counts[1], k, pages), _seed(seed, q) if dropout else None
    packing = (None, None) if cu_seqlens is None else (_totals(totals[0], "q", q), _totals(totals[1], "kv", k))
    out, stats = _op(q, k, v, *others, diagonal, scale, *sides, dropout, impl, softcap, sinks, *packing, page_table)
    return (out, stats) if return_stats else out


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Sequence[Any]) -> Any:
    mask, lengths, causal, scale, window, softcap, sinks, cu_seqlens, page_table, impl = options
    return gpurt.attention(
        q,
        k,
        v,
        causal=causal,
        scale=scale,
        mask=mask,
        window=window,
        lengths=lengths,
        softcap=softcap,
        sinks=sinks,
        cu_seqlens=cu_seqlens,
        page_table=page_table,
        out=_BY_TOKEN if _keeps_heads_together(q) else calls.CONTIGUOUS,
        impl=impl,
    )


def _keeps_heads_together(operand: Tensor) -> bool:
    """Models lay out their operands so, and then the result is too."""
    return len(strides := operand.stride()) == 4 and strides[1] < strides[2]


def _pair(given: Sequence[Any] | None, name: str) -> Sequence[Any]:
    if given is not None and not (isinstance(given, (tuple, list)) and len(given) == 2):
        raise TypeError(f"attention: {name} must be a pair, or None")
    return given or (None, None)


def _lengths(given: Any, operand: Tensor, pages: int = 1) -> Tensor | None:
    if given is None or isinstance(given, Tensor):
        return given
    longest = operand.shape[-2] * pages
    if not all(0 <= length <= longest for length in given):
        raise ValueError(f"attention: lengths has {list(given)}, but each must lie from 0 to {longest}")
    return torch.as_tensor(given, device=operand.device)


def _totals(given: Any, side: str, operand: Tensor) -> Tensor:
    if isinstance(given, Tensor):
        return given
    if given is None or isinstance(given, int) or len(given) == 0:
        raise TypeError("attention: cu_seqlens must be a pair (q, kv), each with [sequences + 1] running totals")
    check_totals(f"attention: the {side} totals in cu_seqlens", given, operand.shape[-2])
    return torch.as_tensor(given, device=operand.device)


def _seed(given: int | Tensor | None, beside: Tensor) -> Tensor:
    if given is None:
        return torch.randint(2**62, (), device=beside.device)
    if isinstance(given, Tensor):
        return given
    return torch.full((), (operator.index(given) + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=beside.device)


def _run(op: Callable[..., Any], operands: Sequence[Tensor], others: Sequence[Any], out: Any, **more: Any) -> Any:
    mask, *lengths, seed, causal, scale, left, right, dropout, impl = others[:10]
    softcap, sinks, *totals, page_table = (*others[10:], *[None] * 5)[:5]  # PyTorch leaves off defaults at the end.
    cu_seqlens = None if totals[0] is None and totals[1] is None else totals
    more |= {"softcap": softcap, "sinks": sinks, "cu_seqlens": cu_seqlens, "page_table": page_table}
    window = None if left is None and right is None else (left, right)
    options = {"causal": causal or False, "scale": scale, "window": window, "dropout": dropout, "seed": seed}
    # Both passes must drop the same weights, and autograd's thread would not see the forward pass's preference.
    with _NO_PREFERENCE if dropout else contextlib.nullcontext():
        op(*operands, mask=mask, lengths=lengths, out=out, impl=impl, **options, **more)
    return out


@operation("attention", f"({_TENSORS}, {_OPTIONS}, {_LATER}) -> (Tensor, Tensor)")
def _op(*inputs: Any) -> Any:
    return _run(gpurt.attention, inputs[:3], inputs[3:], _results(*inputs), return_stats=True)


@_op.fake
def _results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _like(q, v), q.new_empty(q.shape[:3], dtype=torch.float32)


def _like(operand: Tensor, features: Tensor) -> Tensor:
    """An empty tensor that is laid out like ``operand``, with the last axis of ``features``."""
    if operand.ndim != 4 or features.ndim != 4:
        return torch.empty_like(operand)
    (batch, heads, rows, _), dim = operand.shape, features.shape[3]
    if _keeps_heads_together(operand):
        return operand.new_empty_strided((batch, heads, rows, dim), (rows * heads * dim, dim, heads * dim, 1))
    return operand.new_empty(batch, heads, rows, dim)


@operation(
    "attention_backward",
    f"(Tensor dout, Tensor output, Tensor stats, {_TENSORS}, {_OPTIONS}, {_LATER}) -> (Tensor, Tensor, Tensor)",
)
def _backward_op(dout: Tensor, output: Tensor, stats: Tensor, *inputs: Any) -> Any:
    out = _gradients(dout, output, stats, *inputs)
    return _run(gpurt.attention_backward, (dout, *inputs[:3], output, stats), inputs[3:], out)


@_backward_op.fake
def _gradients(dout: Tensor, output: Tensor, stats: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(_like(each, each) for each in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    calls.refuse_gradient(inputs[3], "attention: mask")
    if inputs[-1] is not None:
        raise ValueError("attention: a call with a page_table has no gradients; detach its inputs, or use no_grad")
    ctx.options = inputs[7:_SINKS]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:7], *inputs[_SINKS:-1])


def _backward(ctx: Any, dout: Tensor | None, d_stats: Tensor | None) -> tuple[Tensor | None, ...]:
    output, stats, q, k, v, *tensors, sinks, q_totals, kv_totals = ctx.saved_tensors
    others = *tensors, *ctx.options, sinks, q_totals, kv_totals
    dq = dk = dv = None
    if dout is not None:
        dq, dk, dv = _backward_op(dout, output, stats, q, k, v, *others)
    if d_stats is not None:
        # A score's gradient is its weight times (dout . v - dout . output). With these, that factor is d_stats.
        unit = torch.zeros_like(output)
        unit[..., 0] = 1
        gain = _gain_for_float16(d_stats) if unit.dtype is torch.float16 else None
        shifted = unit * -(d_stats if gain is None else d_stats / gain).to(unit.dtype)[..., None]
        more = _backward_op(unit, shifted, stats, q, k, torch.zeros_like(v), *others)
        more = [each if gain is None else each.float() * gain for each in more[:2]]
        dq, dk = (each.to(q.dtype) for each in (more if dout is None else (dq + more[0], dk + more[1])))
    gradients = [dq, dk, dv, *[None] * (len(ctx.needs_input_grad) - 3)]
    if sinks is not None and ctx.needs_input_grad[_SINKS]:
        gradients[_SINKS] = _sinks_gradient(sinks, output, stats, dout, d_stats)
    return tuple(gradients)


def _sinks_gradient(
    sinks: Tensor, output: Tensor, stats: Tensor, dout: Tensor | None, d_stats: Tensor | None
) -> Tensor:
    """A sink is a key whose value is zero, so each row adds its weight times (d_stats - dout . output)."""
    slopes = torch.zeros_like(stats) if d_stats is None else d_stats
    if dout is not None:
        slopes = slopes - (dout.float() * output).sum(3)
    terms = (sinks.float()[:, None] - stats).exp() * slopes
    # The rows past a length have no weights, and their dout may hold NaN.
    return terms.masked_fill(stats == -torch.inf, 0).sum((0, 2)).to(sinks.dtype)


def _gain_for_float16(values: Tensor) -> Tensor:
    """A power of two that, divided out, leaves the largest finite magnitude well within float16's range."""
    largest = values.abs().nan_to_num(0, 0, 0).amax().clamp(min=2**-126) if values.numel() else values.new_ones(())
    return (largest / largest.clamp(1, 2**14)).log2().ceil().exp2()


_op.differentiate(_save, _backward)
