"""moe on tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gpurt
from gpurt.ops.moe import MOE
from gpurt.ops.moe.backward import moe_backward
from gpurt.ops.repeats import Filling
from gpurt.torch import calls, factors
from gpurt.torch.factors import Factor, FactorLike
from gpurt.torch.operations import operation

_OPERANDS = (
    "Tensor x, Tensor? x_scale, int[]? x_block, Tensor w_up, Tensor? w_up_scale, int[]? w_up_block, "
    "Tensor w_down, Tensor? w_down_scale, int[]? w_down_block, Tensor expert_ids, Tensor weights, "
    "Tensor? bias_up, Tensor? bias_down, str activation, str precision, str? impl"
)
_PLACES = {"x": 0, "w_up": 3, "w_down": 6, "weights": 10, "bias_up": 11, "bias_down": 12}  # among those


def moe(
    x: FactorLike,
    w_up: FactorLike,
    w_down: FactorLike,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "swiglu",
    bias_up: Tensor | None = None,
    bias_down: Tensor | None = None,
    precision: str = "highest",
    impl: str | None = None,
) -> Tensor:
    """``gpurt.moe``, with gradients for every real operand. The backward pass needs only the operands."""
    tokens = factors.as_factor(x, "moe: x")
    up, down = factors.as_factor(w_up, "moe: w_up"), factors.as_factor(w_down, "moe: w_down")
    return _op(*tokens, *up, *down, expert_ids, weights, bias_up, bias_down, activation, precision, impl)


def _factors(inputs: Sequence[Any]) -> list[Factor]:
    return [Factor(*inputs[place : place + 3]) for place in (0, 3, 6)]


@operation("moe", f"({_OPERANDS}) -> Tensor")
def _op(*inputs: Any) -> Tensor:
    operands = *(factor.operand() for factor in _factors(inputs)), *inputs[9:11]
    options = dict(zip(("bias_up", "bias_down", "activation", "precision", "impl"), inputs[11:], strict=True))
    return calls.run(gpurt.moe, inputs[0].device, *operands, out=_result(*inputs), **options)


@_op.fake
def _result(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=factors.product_type(x, others[2]))


@operation("moe_backward", f"(Tensor d_out, bool[] wanted, {_OPERANDS}) -> Tensor[]")
def _backward_op(d_out: Tensor, wanted: list[bool], *inputs: Any) -> list[Tensor]:
    operands = *(factor.operand() for factor in _factors(inputs)), *inputs[9:13]
    options = tuple(itertools.compress(_PLACES, wanted)), *inputs[13:]
    out = _gradients(d_out, wanted, *inputs)
    return calls.run(_FILL_GRADIENTS, d_out.device, (d_out, *operands), out=out, options=options)


def _fill(operands: Any, out: Any, wanted: Any, activation: str, precision: str, impl: Any, stream: Any) -> None:
    gradients = dict(zip(wanted, out, strict=True))
    moe_backward(*operands, out=gradients, activation=activation, precision=precision, impl=impl, stream=stream)


_FILL_GRADIENTS = Filling(_fill, MOE._preferences)


@_backward_op.fake
def _gradients(d_out: Tensor, wanted: list[bool], *inputs: Any) -> list[Tensor]:
    return [torch.empty_like(inputs[place]) for place in itertools.compress(_PLACES.values(), wanted)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if factors.is_fp8(inputs[0]):
        raise ValueError("moe: an operand requires a gradient, which gpurt does not compute when x is fp8; detach it")
    for name, factor in zip(_PLACES, _factors(inputs), strict=False):
        factor.check_gradient(f"moe: {name}")
    ctx.others = [None if isinstance(each, Tensor) else each for each in inputs]
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    inputs = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    found = iter(_backward_op(d_out, [ctx.needs_input_grad[place] for place in _PLACES.values()], *inputs))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


_op.differentiate(_save, _backward)
