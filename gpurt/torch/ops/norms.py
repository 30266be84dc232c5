"""What group_norm and rms_norm share on tensors: their custom ops, and their last steps in PyTorch's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpurt.dispatch import Op
from gpurt.families.norms.problem import check_modulation, memory_order
from gpurt.layout import dense_strides
from gpurt.operands import activations
from gpurt.operands.activations import Activation
from gpurt.torch import calls
from gpurt.torch.activations import in_pytorch as activate, joined, split
from gpurt.torch.operations import Operation, eager_function, is_direct, needs_only_autograd
from gpurt.torch.ops.chains import Step

_OPERANDS = "Tensor x, Tensor? weight, Tensor? bias"
_NEW = calls.IN_THEIR_OWN_ORDER


class _Layer(NamedTuple):
    """A norm's calls with their options given once, since the host's time limits a small layer."""

    infer: Callable[..., Any]
    train: Callable[..., Any]
    differentiate: Callable[..., Any]
    options: tuple[Any, ...]  # as the custom ops take them


class Norm:
    """One norm's custom ops: for inference, for training, which keeps the statistics, and for the gradient.

    Their options are an integer, which ``option`` names, eps, the activation's name, and any slope. ``last_options``
    end each call of ``forward`` and ``backward``. ``fake_statistics`` is given x and that integer.
    """

    def __init__(
        self,
        forward: Op[Any, Any],
        backward: Op[Any, Any],
        option: str,
        last_options: dict[str, Any],
        in_pytorch: Callable[..., Tensor],
        fake_statistics: Callable[[Tensor, int], Tensor],
    ) -> None:
        self._name, self._option, self._last, self._in_pytorch = forward.name, option, last_options, in_pytorch
        self._op, self._gradient_op = forward, backward
        self._cached_layer = functools.lru_cache(maxsize=1024)(self._new_layer)
        options = f"int {option}, float eps, str? activation, float? slope"

        schema = f"({_OPERANDS}, Tensor? scale, Tensor? shift, {options}, ScalarType? out_dtype) -> Tensor"
        self._inference = Operation(self._name, schema, functools.partial(self._compute, False))
        self._inference.fake(lambda x, *others: empty(x, x.shape, others[-1]))
        self._inference.differentiate(_save, self._through_pytorch)

        schema = schema.replace("-> Tensor", "-> (Tensor, Tensor)")
        self._training = Operation(f"{self._name}_with_statistics", schema, functools.partial(self._compute, True))
        self._training.fake(lambda x, *others: (empty(x, x.shape, others[-1]), fake_statistics(x, others[4])))
        self._training.differentiate(_save, self._through_kernels)

        schema = f"(Tensor dy, Tensor statistics, {_OPERANDS}, {options}) -> Tensor[]"
        self._gradients = Operation(backward.name, schema, self._compute_gradients)
        self._gradients.fake(_fake_gradients)
        self._eager_training = eager_function(self._name, self._eager_forward, self._eager_backward)

    def __call__(
        self, operands: tuple[Any, ...], axis: int, number: int, eps: float, activation: Any, out_dtype: Any
    ) -> Tensor:
        """``operands`` are x, weight, bias, scale and shift. ``axis`` is the channels', and ``number`` the option."""
        x, weight, bias, scale, shift = operands
        if type(number) is int and type(eps) is float and type(x) in calls.PLAIN and not is_compiling():
            if is_direct((x,), weight, bias, scale, shift):
                return calls.run(self._layer(number, eps, activation, out_dtype).infer, (*operands, _NEW), (), None)
            if scale is shift is None and needs_only_autograd(x, weight, bias):
                return self._eager_training(x, weight, bias, self._layer(number, eps, activation, out_dtype))
        is_tracked = calls.tensor(x, f"{self._name}: x").requires_grad
        for each in (weight, bias, scale, shift):
            if each is not None and calls.tensor(each, f"{self._name}: a weight, bias, scale or shift").requires_grad:
                is_tracked = True
        parts, out_dtype = split(self._name, activation), calls.as_dtype(out_dtype)
        if not (is_tracked and torch.is_grad_enabled()):
            return self._inference(*operands, number, eps, *parts, out_dtype)
        if scale is None and shift is None:
            return self._training(*operands, number, eps, *parts, out_dtype)[0]
        result_type = out_dtype or x.dtype
        y = self((x, weight, bias, None, None), axis, number, eps, None, result_type)
        return finish(self._name, y, axis, scale, shift, activation).to(result_type)

    def step(self, number: int, eps: float, activation: Activation, out_dtype: torch.dtype) -> Step:
        """The norm as a step of a chain."""
        layer = self._layer(number, eps, activation, out_dtype)
        return Step(self._eager_forward, self._eager_backward, self._eager_training, (layer,))

    def _layer(self, number: int, eps: float, activation: Any, out_dtype: Any) -> _Layer:
        if activation is not None and type(activation) is not str:
            activation = activations.checked(self._name, activation)
        return self._cached_layer(number, eps, activation, calls.as_dtype(out_dtype))

    def _new_layer(self, number: int, eps: float, activation: Any, out_dtype: Any) -> _Layer:
        shared = {self._option: number, "eps": eps, "activation": activation, **self._last}
        infer, train = (
            self._op.specialised(**shared, out_dtype=out_dtype, keeps_statistics=each) for each in (False, True)
        )
        options = number, eps, *split(self._name, activation), out_dtype
        return _Layer(infer, train, self._gradient_op.specialised(**shared), options)

    def _eager_forward(self, ctx: Any, x: Tensor, weight: Any, bias: Any, layer: _Layer) -> Tensor:
        """Autograd takes time for each argument and result, so this has fewer than the custom op."""
        y, statistics = calls.run(layer.train, (x, weight, bias, None, None, _NEW), (), None)
        ctx.save_for_backward(x, weight, bias, None, None, statistics)
        ctx.differentiate, ctx.options = layer.differentiate, layer.options
        return y

    def _eager_backward(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not is_direct((dy,)) or calls.INTERNALS.is_batched(dy):
            return *self._through_kernels(ctx, dy, None)[:3], None
        x, weight, bias, _, _, statistics = ctx.saved_tensors
        found = calls.run(ctx.differentiate, (dy, statistics, x, weight, bias, _NEW), (), None)
        return *_by_operand(found, weight, bias), None

    def _compute(self, keeps_statistics: bool, *inputs: Any) -> Any:
        number, eps, name, slope, out_dtype = inputs[5:]
        options = number, eps, joined(name, slope), out_dtype, keeps_statistics, *self._last.values()
        return self._op.call((*inputs[:5], _NEW), options, None)

    def _compute_gradients(self, *inputs: Any) -> list[Tensor]:
        number, eps, name, slope = inputs[5:]
        options = number, eps, joined(name, slope), *self._last.values()
        return list(self._gradient_op.call((*inputs[:5], _NEW), options, None))

    def _through_kernels(self, ctx: Any, dy: Tensor | None, d_statistics: None) -> tuple[Tensor | None, ...]:
        """The kernels' results have no gradients of their own, and vmap cannot loop over an op that gives a list."""
        if dy is None or torch.is_grad_enabled() or _may_be_batch(dy):
            return self._through_pytorch(ctx, dy)
        x, weight, bias, _, _, statistics = ctx.saved_tensors
        found = self._gradients(dy, statistics, x, weight, bias, *ctx.options[:-1])
        return *_by_operand(found, weight, bias), *[None] * 7

    def _through_pytorch(self, ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        (number, eps, name, slope, out_dtype), is_differentiated = ctx.options, torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the derivatives partial, even if one operand was computed from another.
            saved = [None if each is None else each.view_as(each) for each in ctx.saved_tensors[:5]]
            if ctx.needs_input_grad[0] and (x := saved[0]) is not None and not x.requires_grad:
                # Inside a chain it has no history, and vmap forbids requires_grad_.
                saved[0] = x + torch.zeros((), dtype=x.dtype, device=x.device, requires_grad=True)
            operands = dict(zip(("x", "weight", "bias", "scale", "shift"), saved, strict=True))
            options = {self._option: number, "eps": eps, "activation": joined(name, slope), "out_dtype": out_dtype}
            y = self._in_pytorch(**operands, **options)
        wanted: list[Any] = [each for each, needed in zip(saved, ctx.needs_input_grad, strict=False) if needed]
        found = iter(torch.autograd.grad(y, wanted, dy, create_graph=is_differentiated))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _may_be_batch(dy: Tensor) -> bool:
    return not is_compiling() and (calls.INTERNALS.has_transform() or calls.INTERNALS.is_batched(dy))


def _by_operand(gradients: Sequence[Tensor], weight: Any, bias: Any) -> tuple[Tensor | None, ...]:
    return gradients[0], None if weight is None else gradients[1], None if bias is None else gradients[-1]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    statistics = () if isinstance(output, Tensor) else output[1:]
    ctx.options = inputs[5:]
    ctx.save_for_backward(*inputs[:5], *statistics)
    ctx.mark_non_differentiable(*statistics)
    ctx.set_materialize_grads(False)  # Zeros for the statistics would cost a launch.


def _fake_gradients(dy: Tensor, statistics: Tensor, x: Tensor, *others: Any) -> list[Tensor]:
    return [empty(x, x.shape, None), *(each.new_empty(each.shape) for each in others[:2] if each is not None)]


def empty(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
    """An empty tensor in the memory order of a norm's result."""
    return x.new_empty_strided(shape, dense_strides(shape, 1, memory_order(x.shape, x.stride())), dtype=dtype)


def widened(x: Tensor) -> Tensor:
    """The kernels compute in float32, and round once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def affine(y: Tensor, axis: int, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1] + [1] * (y.ndim - 1 - axis % y.ndim)
    y = y if weight is None else y * weight.to(y.dtype).reshape(shape)
    return y if bias is None else y + bias.to(y.dtype).reshape(shape)


def finish(op: str, y: Tensor, axis: int, scale: Tensor | None, shift: Tensor | None, activation: Activation) -> Tensor:
    """``activation(y * scale + shift)``, with PyTorch's own ops."""
    y = y if scale is None else y * _enlarged(f"{op}: scale", scale, y, axis % y.ndim)
    y = y if shift is None else y + _enlarged(f"{op}: shift", shift, y, axis % y.ndim)
    return activate(activations.checked(op, activation), y)


def _enlarged(what: str, small: Tensor, y: Tensor, axis: int) -> Tensor:
    """PyTorch's elementwise kernels are slow unless both operands have the channels in the same place."""
    check_modulation(what, small.shape, y.shape, axis)
    place = y.ndim - 1 if y.stride(axis) == 1 else axis
    small = small.movedim(axis, place)
    for at, want in enumerate(y.movedim(axis, place).shape):
        if small.shape[at] != 1 and small.shape[at] != want:
            small = small.repeat_interleave(want // small.shape[at], at)
    return small.movedim(place, axis)
