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
from gpurt.torch import calls
from gpurt.torch.operations import is_direct, operation

_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? q_lengths, Tensor? kv_lengths, Tensor? seed"
_OPTIONS = "str? causal, float? scale, int? left, int? right, float dropout, str? impl"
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
    return_stats: bool = False,
    impl: str | None = None,
) -> Any:
    """``gpurt.attention`` on [batch, heads, seq, dim], with gradients for ``q``, ``k`` and ``v``, also of the stats.

    Without a ``seed``, dropout draws one from PyTorch's generator. A ``mask`` that requires a gradient is a ValueError.
    """
    sides, counts = _pair(window, "window"), _pair(lengths, "lengths")
    diagonal = causal if isinstance(causal, str) else "top_left" if causal else None
    if not (return_stats or dropout) and is_direct((q, k, v), mask, *counts):  # Then nothing needs the stats.
        return calls.run(_attend, q, k, v, mask, lengths, diagonal or False, scale, window, impl)
    q, k, v = calls.autocast(q, "attention: q"), calls.autocast(k, "attention: k"), calls.autocast(v, "attention: v")
    others = mask, _lengths(counts[0], q), _lengths(counts[1], k), _seed(seed, q) if dropout else None
    out, stats = _op(q, k, v, *others, diagonal, scale, *sides, dropout, impl)
    return (out, stats) if return_stats else out


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, lengths: Any, causal: Any, *others: Any) -> Any:
    (scale, window, impl), out = others, _BY_TOKEN if _keeps_heads_together(q) else calls.CONTIGUOUS
    return gpurt.attention(
        q, k, v, causal=causal, scale=scale, mask=mask, window=window, lengths=lengths, out=out, impl=impl
    )


def _keeps_heads_together(operand: Tensor) -> bool:
    """Models lay out their operands so, and then the result is too."""
    return len(strides := operand.stride()) == 4 and strides[1] < strides[2]


def _pair(given: Sequence[Any] | None, name: str) -> Sequence[Any]:
    if given is not None and not (isinstance(given, (tuple, list)) and len(given) == 2):
        raise TypeError(f"attention: {name} must be a pair, or None")
    return given or (None, None)


def _lengths(given: Any, operand: Tensor) -> Tensor | None:
    if given is None or isinstance(given, Tensor):
        return given
    if not all(0 <= length <= operand.shape[-2] for length in given):
        raise ValueError(f"attention: lengths has {list(given)}, but each must lie from 0 to {operand.shape[-2]}")
    return torch.as_tensor(given, device=operand.device)


def _seed(given: int | Tensor | None, beside: Tensor) -> Tensor:
    if given is None:
        return torch.randint(2**62, (), device=beside.device)
    if isinstance(given, Tensor):
        return given
    return torch.full((), (operator.index(given) + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=beside.device)


def _run(op: Callable[..., Any], operands: Sequence[Tensor], others: Sequence[Any], out: Any, **more: Any) -> Any:
    mask, *lengths, seed, causal, scale, left, right, dropout, impl = others
    window = None if left is None and right is None else (left, right)
    options = {"causal": causal or False, "scale": scale, "window": window, "dropout": dropout, "seed": seed}
    # Both passes must drop the same weights, and autograd's thread would not see the forward pass's preference.
    with _NO_PREFERENCE if dropout else contextlib.nullcontext():
        op(*operands, mask=mask, lengths=lengths, out=out, impl=impl, **options, **more)
    return out


@operation("attention", f"({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor)")
def _op(*inputs: Any) -> Any:
    return _run(gpurt.attention, inputs[:3], inputs[3:], _results(*inputs), return_stats=True)


@_op.fake
def _results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _like(q, v), q.new_empty(q.shape[:3], dtype=torch.float32)


def _like(operand: Tensor, features: Tensor) -> Tensor:
    """It has the last axis of ``features``."""
    if operand.ndim != 4 or features.ndim != 4:
        return torch.empty_like(operand)
    (batch, heads, rows, _), dim = operand.shape, features.shape[3]
    if _keeps_heads_together(operand):
        return operand.new_empty_strided((batch, heads, rows, dim), (rows * heads * dim, dim, heads * dim, 1))
    return operand.new_empty(batch, heads, rows, dim)


@operation(
    "attention_backward",
    f"(Tensor dout, Tensor output, Tensor stats, {_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
def _backward_op(dout: Tensor, output: Tensor, stats: Tensor, *inputs: Any) -> Any:
    out = _gradients(dout, output, stats, *inputs)
    return _run(gpurt.attention_backward, (dout, *inputs[:3], output, stats), inputs[3:], out)


@_backward_op.fake
def _gradients(dout: Tensor, output: Tensor, stats: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(_like(each, each) for each in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    calls.refuse_gradient(inputs[3], "attention: mask")
    ctx.options = inputs[7:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:7])


def _backward(ctx: Any, dout: Tensor | None, d_stats: Tensor | None) -> tuple[Tensor | None, ...]:
    output, stats, q, k, v, *others = ctx.saved_tensors
    dq = dk = dv = None
    if dout is not None:
        dq, dk, dv = _backward_op(dout, output, stats, q, k, v, *others, *ctx.options)
    if d_stats is not None:
        # A score's gradient is its weight times (dout . v - dout . output). With these, that factor is d_stats.
        unit = torch.zeros_like(output)
        unit[..., 0] = 1
        gain = _gain_for_float16(d_stats) if unit.dtype is torch.float16 else None
        shifted = unit * -(d_stats if gain is None else d_stats / gain).to(unit.dtype)[..., None]
        more = _backward_op(unit, shifted, stats, q, k, torch.zeros_like(v), *others, *ctx.options)
        more = [each if gain is None else each.float() * gain for each in more[:2]]
        dq, dk = (each.to(q.dtype) for each in (more if dout is None else (dq + more[0], dk + more[1])))
    return dq, dk, dv, *[None] * (len(ctx.needs_input_grad) - 3)


def _gain_for_float16(values: Tensor) -> Tensor:
    """A power of two that, divided out, leaves the largest finite magnitude well within float16's range."""
    largest = values.abs().nan_to_num(0, 0, 0).amax().clamp(min=2**-126) if values.numel() else values.new_ones(())
    return (largest / largest.clamp(1, 2**14)).log2().ceil().exp2()


_op.differentiate(_save, _backward)
