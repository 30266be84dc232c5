"""top_k on tensors."""

from typing import Any

import torch
from torch import Tensor

import gpurt
from gpurt.torch import calls
from gpurt.torch.operations import Operation, is_direct


def top_k(x: Tensor, k: int, *, axis: int = -1, largest: bool = True, impl: str | None = None) -> tuple[Tensor, Tensor]:
    """Run ``gpurt.top_k`` on ``x``, and return the sorted values, which have a gradient, and their int64 indices.

    Both have ``x``'s shape, with ``k`` along ``axis``. It raises what ``gpurt.top_k`` does.
    """
    if is_direct((x,)):
        return calls.run(_select, x, k, axis, largest, impl)
    return _op(calls.tensor(x, "top_k: x"), k, axis, largest, impl)


def _select(x: Tensor, k: int, axis: int, largest: bool, impl: str | None) -> Any:
    return gpurt.top_k(x, k, axis=axis, largest=largest, out=calls.CONTIGUOUS, impl=impl)


_op = Operation("top_k", "(Tensor x, SymInt k, SymInt axis, bool largest, str? impl) -> (Tensor, Tensor)", _select)


@_op.fake
def _results(x: Tensor, k: int, axis: int, *others: Any) -> tuple[Tensor, Tensor]:
    shape = [*x.shape]
    if axis in range(-x.ndim, x.ndim) and 0 <= k <= shape[axis]:
        shape[axis] = k
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shape, ctx.axis = inputs[0].shape, inputs[2]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, d_values: Tensor, d_indices: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    return d_values.new_zeros(ctx.shape).scatter(ctx.axis, indices, d_values), None, None, None, None


_op.differentiate(_save, _backward)
