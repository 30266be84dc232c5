"""top_k on tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import gpurt
from gpurt.torch import calls
from gpurt.torch.operations import operation


def top_k(x: Tensor, k: int, *, axis: int = -1, largest: bool = True, impl: str | None = None) -> tuple[Tensor, Tensor]:
    """``gpurt.top_k``, with a gradient through the values."""
    return _op(calls.tensor(x, "top_k: x"), k, axis, largest, impl)


@operation("top_k")
def _op(x: Tensor, k: int, axis: int, largest: bool, impl: str | None) -> tuple[Tensor, Tensor]:
    out = _results(x, k, axis)
    return calls.run(gpurt.top_k, x.device, x, k, axis=axis, largest=largest, out=out, impl=impl)


@_op.fake
def _results(x: Tensor, k: int, axis: int, *others: Any) -> tuple[Tensor, Tensor]:
    shape = [k if axis in (each, each - x.ndim) and 0 <= k <= size else size for each, size in enumerate(x.shape)]
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shape, ctx.axis = inputs[0].shape, inputs[2]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, d_values: Tensor, d_indices: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    return d_values.new_zeros(ctx.shape).scatter(ctx.axis, indices, d_values), None, None, None, None


_op.differentiate(_save, _backward)
