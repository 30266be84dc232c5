"""moe on tensors."""

import itertools
from typing import Any

import torch
from torch import Tensor

import gpurt
from gpurt.ops.moe import activations
from gpurt.ops.moe.activations import Activation
from gpurt.ops.moe.backward import moe_backward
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
    activation: str | tuple[str, float] = "swiglu",
    bias_up: Tensor | None = None,
    bias_down: Tensor | None = None,
    precision: str = "highest",
    impl: str | None = None,
) -> Tensor:
    """``gpurt.moe`` of the tokens ``x`` [t, h], with gradients for every real operand. It saves only the operands.

    A quantized operand is a Scaled, (data, scale[, block]) in fp8, or (blocks, scales, "mxfp4") for [..., k, n].
    It raises ValueError if one of those requires a gradient.
    """
    others = expert_ids, weights, bias_up, bias_down, activation, precision, impl
    if direct := factors.direct_operands((x, w_up, w_down), expert_ids, weights, bias_up, bias_down):
        return calls.run(_layer, *direct, others)
    tokens, others = factors.as_factor(x, "moe: x"), (*others[:4], _as_text(activation), precision, impl)
    return _op(*tokens, *factors.as_factor(w_up, "moe: w_up"), *factors.as_factor(w_down, "moe: w_down"), *others)


def specialized(value: Any) -> Any:
    """Make torch.compile treat a number as a constant, and compile again if it changes."""
    if torch.compiler.is_compiling() and isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def _as_text(activation: Any) -> str:
    """The custom ops take the activation as a string, in which ("swiglu", 7) is "swiglu:7.0"."""
    if isinstance(activation, (tuple, list)):
        activation = tuple([specialized(each) for each in activation])
    found = activations.checked(activation)
    return found if isinstance(found, str) else f"{found[0]}:{found[1]}"


def _from_text(text: str) -> Activation:
    name, _, limit = text.partition(":")
    return (name, float(limit)) if limit else text


@operation("moe", f"({_OPERANDS}) -> Tensor")
def _op(*inputs: Any) -> Tensor:
    return _layer(*_operands(inputs), (*inputs[9:13], _from_text(inputs[13]), *inputs[14:]))


def _operands(inputs: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    return factors.operand(*inputs[:3]), factors.operand(*inputs[3:6]), factors.operand(*inputs[6:9])


def _layer(x: Any, w_up: Any, w_down: Any, others: tuple[Any, ...]) -> Any:
    ids, weights, bias_up, bias_down, activation, precision, impl = others
    options = {"activation": activation, "precision": precision, "out": calls.CONTIGUOUS, "impl": impl}
    return gpurt.moe(x, w_up, w_down, ids, weights, bias_up=bias_up, bias_down=bias_down, **options)


@_op.fake
def _result(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(Factor(x, *others[:2]).shape, dtype=factors.product_type(x, others[2]))


@operation("moe_backward", f"(Tensor d_out, bool[] wanted, {_OPERANDS}) -> Tensor[]")
def _backward_op(d_out: Tensor, wanted: list[bool], *inputs: Any) -> list[Tensor]:
    out = dict(zip(itertools.compress(_PLACES, wanted), _gradients(d_out, wanted, *inputs), strict=True))
    others, activation, (precision, impl) = inputs[9:13], _from_text(inputs[13]), inputs[14:]
    moe_backward(d_out, *_operands(inputs), *others, activation=activation, precision=precision, out=out, impl=impl)
    return list(out.values())


@_backward_op.fake
def _gradients(d_out: Tensor, wanted: list[bool], *inputs: Any) -> list[Tensor]:
    return [torch.empty_like(inputs[place]) for place in itertools.compress(_PLACES.values(), wanted)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if factors.is_quantized(inputs[0]):
        raise ValueError("moe: an operand requires a gradient, which gpurt does not compute when x is fp8; detach it")
    for name in ("w_up", "w_down"):
        Factor(*inputs[_PLACES[name] :][:3]).check_gradient(f"moe: {name}")
    ctx.others = [None if isinstance(each, Tensor) else each for each in inputs]
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    inputs = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    found = iter(_backward_op(d_out, [ctx.needs_input_grad[place] for place in _PLACES.values()], *inputs))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


_op.differentiate(_save, _backward)
