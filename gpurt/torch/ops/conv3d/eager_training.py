"""A convolution with gradients in a plain eager call: one node of autograd, and one call of gpurt in each pass."""

import functools
from typing import Any

import torch
from torch import Tensor

from gpurt.ops.conv3d import training
from gpurt.torch import calls
from gpurt.torch.operations import eager_function, is_direct
from gpurt.torch.ops.chains import Step
from gpurt.torch.ops.conv3d import custom_ops
from gpurt.torch.ops.conv3d.options import Convolution, keywords, resolve
from gpurt.torch.ops.relayout import has_channels_last


def convolve(
    x: Tensor, w: Tensor, bias: Any, residual: Any, options: Convolution, last: bool, shape: Any = None
) -> Tensor | None:
    """Convolve, or return None if that takes several calls. Only a transposed layer gives its result's ``shape``."""
    try:
        layer = _layer(options, w.shape, shape is not None)
    except TypeError:  # If an option is wrong, the caller's other path says so again.
        return None
    dtype = calls.autocast_type(x)
    if not layer or calls.autocast_type(w) is not dtype or (residual is not None and residual.dtype is not dtype):
        return None
    return _apply(x if x.dtype is dtype else x.to(dtype), w, bias, residual, (layer, last, shape))


@functools.lru_cache(maxsize=1024)
def _layer(
    options: Convolution, w_shape: torch.Size, is_transposed: bool
) -> tuple[training.Options, tuple[Any, ...]] | None:
    """Its options as gpurt takes them, and as the custom ops do."""
    plan = resolve(options, w_shape)
    if "circular" in plan.modes or max(plan.upsample) > 1 or plan.activation:
        return None
    return training.Options(is_transposed, **keywords(*plan.geometry())), plan.geometry()


def _forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, residual: Any, settings: Any) -> Tensor:
    layer, last, shape = settings
    fixed = w, bias, layer[0], custom_ops.precision(x), last
    y, *cast = calls.run(training.FORWARD.call, (x, residual, shape, calls.IN_THEIR_OWN_ORDER), fixed, None)
    ctx.save_for_backward(x, cast[0] if cast else w)
    ctx.rest = layer, w if cast else None, None if bias is None else bias.dtype
    return y


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), (layer, wide, bias_type), needed = ctx.saved_tensors, ctx.rest, ctx.needs_input_grad
    own = w if wide is None else wide
    found: Any = ()
    if torch.is_grad_enabled() or not is_direct((dy, x, w)) or calls.INTERNALS.is_batched(dy):
        found = _through_custom_ops(dy, x, w if wide is None else _as_cast(wide, w), bias_type, layer, needed)
    elif needed[0] or needed[1] or needed[2]:
        orders = has_channels_last(x) if needed[0] else None, has_channels_last(own) if needed[1] else None
        wanted = training.Wanted(*orders, own.dtype, bias_type if needed[2] else None)
        fixed = w, layer[0], custom_ops.precision(x), wanted
        found = calls.run(training.BACKWARD.call, (dy, x, calls.IN_THEIR_OWN_ORDER), fixed, None)
    gradients = iter(found)
    return *[next(gradients) if each else None for each in needed[:3]], dy if needed[3] else None, None


_apply = eager_function("conv3d_step", _forward, _backward)


def step(options: Convolution, w_shape: torch.Size) -> Step | None:
    """The convolution as a step of a chain. Its result is channels-last."""
    layer = _layer(options, w_shape, False)
    return layer and Step(_forward, _backward, _apply, (None, (layer, True, None)))


def _as_cast(wide: Tensor, saved: Tensor) -> Tensor:
    """A differentiable cast with the values that the forward pass used, which an optimizer may since have changed."""
    cast = wide.to(saved.dtype)
    cast.detach().copy_(saved)
    return cast


def _through_custom_ops(dy: Tensor, x: Tensor, w: Tensor, bias_type: Any, layer: Any, needed: Any) -> list[Tensor]:
    """These have derivatives of their own, and can be traced."""
    options, geometry = layer
    names, operands = (("dy", "w"), (dy, w, x)) if options.is_transposed else (("x", "w"), (x, w, dy))
    found = [custom_ops.derivative(by, geometry, *operands) for by, each in zip(names, needed, strict=False) if each]
    return [*found, custom_ops.backward_bias(dy, bias_type)] if needed[2] else found
