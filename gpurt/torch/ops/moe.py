"""moe on tensors."""

import itertools
from typing import Any

import torch
from torch import Tensor

import gpurt
from gpurt.ops.moe import activations
from gpurt.ops.moe.activations import Activation
from gpurt.ops.moe.backward import moe_backward, moe_forward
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
    recompute: bool = True,
    impl: str | None = None,
) -> Tensor:
    """Run ``gpurt.moe`` on the tokens ``x`` [t, h], with gradients for every floating operand that is not quantized.

    The arguments and the result [t, h] are that op's. A quantized operand is a Scaled, (data, scale) or (data, scale,
    block) in fp8, or (blocks, scales, "mxfp4") for weights [e, k, n].

    By default it saves only the operands, and the backward pass computes the first product again. With
    ``recompute=False`` it also saves that product, [t * choices, 2i] or [t * choices, i] without a gate, if a gradient
    is needed and ``x`` is not quantized.

    It raises what ``gpurt.moe`` does, and ValueError if a quantized operand requires a gradient.
    """
    others = expert_ids, weights, bias_up, bias_down, activation, precision, impl
    if direct := factors.direct_operands((x, w_up, w_down), expert_ids, weights, bias_up, bias_down):
        return calls.run(_layer, *direct, others)
    tokens, others = factors.as_factor(x, "moe: x"), (*others[:4], _as_text(activation), precision, impl)
    inputs = *tokens, *factors.as_factor(w_up, "moe: w_up"), *factors.as_factor(w_down, "moe: w_down"), *others
    if not recompute and not factors.is_quantized(tokens.data) and _needs_gradient(inputs):
        return _forward_op(*inputs)[0]
    return _op(*inputs)


def _needs_gradient(inputs: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in inputs)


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


def _options(inputs: tuple[Any, ...]) -> dict[str, Any]:
    return {"activation": _from_text(inputs[13]), "precision": inputs[14], "impl": inputs[15]}


@operation("moe_forward", f"({_OPERANDS}) -> (Tensor, Tensor)")
def _forward_op(*inputs: Any) -> Any:
    """The result, and the first product."""
    return moe_forward(*_operands(inputs), *inputs[9:13], out=calls.CONTIGUOUS, **_options(inputs))


@_forward_op.fake
def _result_and_kept(*inputs: Any) -> tuple[Tensor, Tensor]:
    out = _result(*inputs)
    return out, out.new_empty([inputs[9].numel(), *Factor(*inputs[3:6]).shape[-1:]])


def _differentiate(d_out: Tensor, wanted: list[bool], *inputs: Any) -> list[Tensor]:
    out = dict(zip(itertools.compress(_PLACES, wanted), _gradients(d_out, wanted, *inputs), strict=True))
    kept = inputs[16] if len(inputs) > 16 else None
    moe_backward(d_out, *_operands(inputs), *inputs[9:13], kept=kept, out=out, **_options(inputs))
    return list(out.values())


_BACKWARD = f"Tensor d_out, bool[] wanted, {_OPERANDS}"
_backward_op = operation("moe_backward", f"({_BACKWARD}) -> Tensor[]")(_differentiate)
_kept_backward_op = operation("moe_backward_kept", f"({_BACKWARD}, Tensor kept) -> Tensor[]")(_differentiate)


@_backward_op.fake
@_kept_backward_op.fake
def _gradients(d_out: Tensor, wanted: list[bool], *inputs: Any) -> list[Tensor]:
    return [torch.empty_like(inputs[place]) for place in itertools.compress(_PLACES.values(), wanted)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if factors.is_quantized(inputs[0]):
        raise ValueError("moe: an operand requires a gradient, which gpurt does not compute when x is fp8; detach it")
    for name in ("w_up", "w_down"):
        Factor(*inputs[_PLACES[name] :][:3]).check_gradient(f"moe: {name}")
    ctx.others = [None if isinstance(each, Tensor) else each for each in inputs]
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))


def _save_kept(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Zeros for the first product would cost its size again.
    _save(ctx, (*inputs, output[1]), output[0])


def _backward(ctx: Any, d_out: Tensor | None, *d_kept: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * len(ctx.needs_input_grad)
    inputs = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    op = _kept_backward_op if d_kept else _backward_op
    found = iter(op(d_out, [ctx.needs_input_grad[place] for place in _PLACES.values()], *inputs))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


_op.differentiate(_save, _backward)
_forward_op.differentiate(_save_kept, _backward)
