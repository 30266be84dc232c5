"""Formulas for PyTorch's FlopCounterMode.

As in PyTorch's own, a multiply-add is two operations, only products count, and only shapes matter: masks, padding,
rows past the last group and skipped experts take nothing off. A backward op counts what it computes again.
Packed sequences are the exception, in PyTorch too: each counts its own queries by its own keys.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gpurt.torch.calls import PLAIN
from gpurt.torch.factors import Factor


def _formula(*names: str) -> Callable[[Callable[..., int]], object]:
    """The function gets the op's arguments, and its result as ``out_val``."""
    return register_flop_formula([getattr(torch.ops.gpurt, name) for name in names], get_raw=True)


@_formula("matmul")
def _matmul(*inputs: Any, out_val: Sequence[Tensor]) -> int:
    return 2 * out_val[0].numel() * Factor(*inputs[:3]).shape[-1]


@_formula("ragged_dot")
def _ragged_dot(*inputs: Any, out_val: Tensor) -> int:
    """The groups split m, or k in the weight gradient, so their number never matters."""
    return 2 * math.prod(Factor(*inputs[:3]).shape) * out_val.shape[-1]


def _expert_products(inputs: Sequence[Any]) -> tuple[int, int]:
    """The counts of a layer's first and second products."""
    w_up, w_down, pairs = Factor(*inputs[3:6]), Factor(*inputs[6:9]), inputs[9].numel()
    return 2 * pairs * math.prod(w_up.shape[1:]), 2 * pairs * math.prod(w_down.shape[1:])


@_formula("moe", "moe_forward")
def _moe(*inputs: Any, out_val: Any) -> int:
    return sum(_expert_products(inputs))


@_formula("moe_backward", "moe_backward_kept")
def _moe_backward(d_out: Tensor, wanted: Sequence[bool], *inputs: Any, out_val: Any) -> int:
    (up, down), (x, w_up, w_down, *_) = _expert_products(inputs), wanted
    recomputes = not any(isinstance(each, Tensor) for each in inputs[16:])  # A kept first product comes last.
    return up * (recomputes + x + w_up) + down * (1 + w_down)


def _convolution(y: Tensor, w: Tensor) -> int:
    return 2 * y.numel() * math.prod(w.shape[1:])


@_formula("conv3d", "conv3d_fused")
def _conv3d(x: Tensor, w: Tensor, *others: Any, out_val: Tensor) -> int:
    return _convolution(out_val, w)


@_formula("conv3d_backward_data")
def _conv3d_backward_data(dy: Tensor, w: Tensor, *others: Any, out_val: Tensor) -> int:
    return _convolution(dy, w)


@_formula("conv3d_backward_weight")
def _conv3d_backward_weight(x: Tensor, dy: Tensor, *others: Any, out_val: Tensor) -> int:
    """PyTorch counts this gradient as if there were one group, and the two counts must be comparable."""
    return 2 * dy.numel() * x.shape[1] * math.prod(out_val.shape[2:])


def _scores(inputs: Sequence[Any]) -> int:
    """``inputs`` are the forward op's, of which PyTorch leaves off any defaults at the end."""
    (q, k), (q_totals, kv_totals, page_table) = inputs[:2], (*inputs[15:], None, None, None)[:3]
    scores: int = math.prod(q.shape[:3]) * k.shape[2]
    if q_totals is None or kv_totals is None:
        return scores if page_table is None else scores * page_table.shape[1]
    if any(type(each) not in PLAIN or each.is_meta for each in (q_totals, kv_totals)):
        return scores // max(q_totals.numel() - 1, 1)  # With no values to read, the sequences count as equal.
    queries, keys = _packed_lengths(q_totals, q), _packed_lengths(kv_totals, k)
    return int(q.shape[1] * (queries * keys).sum())


def _packed_lengths(totals: Tensor, operand: Tensor) -> Tensor:
    return totals.long().clamp(0, operand.shape[2]).diff().clamp(min=0)


@_formula("attention")
def _attention(*inputs: Any, out_val: Any) -> int:
    q, _, v = inputs[:3]
    return 2 * _scores(inputs) * (q.shape[3] + v.shape[3])


@_formula("attention_backward")
def _attention_backward(*inputs: Any, out_val: Any) -> int:
    """The scores, dq and dk are as wide as q. The gradients of the weights and of v are as wide as v."""
    q, _, v = inputs[3:6]
    return 2 * _scores(inputs[3:]) * (3 * q.shape[3] + 2 * v.shape[3])
