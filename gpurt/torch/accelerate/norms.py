"""Runs a model's norms, with the activations after them, on gpurt's kernels or PyTorch's."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from gpurt.operands.activations import Activation
from gpurt.torch import activations, calls
from gpurt.torch.accelerate import layer_tuning, orders, regions, switching
from gpurt.torch.calls import INTERNALS
from gpurt.torch.ops import group_norm as by_groups, rms_norm as by_rms
from gpurt.torch.ops.relayout import has_channels_last

_INSTANCE_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
CLASSES = (nn.GroupNorm, nn.BatchNorm3d, *_INSTANCE_RANKS)
_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def is_plain_norm(module: nn.Module) -> bool:
    """Whether it is a group norm, or an instance norm that keeps no running statistics."""
    stock = switching.stock_class(module)
    return stock is nn.GroupNorm or (stock in _INSTANCE_RANKS and not module.track_running_stats)


def activation_of(module: Any) -> Activation:
    """None unless gpurt can fuse it."""
    if type(module) is nn.LeakyReLU:
        return "leaky_relu", float(module.negative_slope)
    if type(module) is nn.GELU and module.approximate == "tanh":
        return "gelu"
    return _ACTIVATIONS.get(type(module))


def fits(layer: Any, x: Any) -> bool:
    """Whether ``x`` is an ordinary batch for a plain norm. PyTorch deals with the rest, or raises its own error."""
    if not isinstance(x, Tensor) or x.ndim < 3:
        return False
    if isinstance(layer, nn.GroupNorm):
        return bool(x.shape[1] == layer.num_channels and x.numel() > x.shape[0] * layer.num_groups)
    has_rank = x.ndim == _INSTANCE_RANKS[switching.stock_class(layer)]
    return bool(has_rank and x.shape[1] == layer.num_features and x.numel() > x.shape[0] * x.shape[1])


def methods(stock: Any) -> dict[str, Any]:
    if stock is nn.BatchNorm3d:  # Unless its check can be replaced it refuses four axes, and then it runs as it did.
        return {"forward": _as_images, INTERNALS.check_rank: lambda self, input: None} if INTERNALS.check_rank else {}

    def fast(self: nn.Module, x: Tensor) -> Tensor:
        return group_norm(self, x) if is_plain_norm(self) and fits(self, x) else stock.forward(self, x)

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        # torch.compile fuses a norm by itself.
        return stock.forward(self, input) if is_compiling() else regions.run_layer(self, fast, stock.forward, input)

    return {"forward": forward}


def group_norm(
    layer: Any,
    x: Tensor,
    activation: Activation = None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    feeds_convolution: bool = False,
) -> Tensor:
    """A plain norm, as ``gpurt.torch.group_norm`` extends it. A convolution would only round autocast's float32."""
    region, is_instance = regions.current(), not isinstance(layer, nn.GroupNorm)
    groups, eps = x.shape[1] if is_instance else layer.num_groups, layer.eps
    region.is_last = region.is_last and not is_instance and orders.group_norm_keeps_last(x.device)
    widens = x.is_cuda and not is_instance and torch.is_autocast_enabled("cuda")
    dtype = calls.autocast_type(x) if feeds_convolution else torch.float32 if widens else x.dtype
    reorders = region.is_exact and not region.is_last

    def ours(x: Tensor, *operands: Any) -> Tensor:
        y = by_groups.group_norm(x, groups, *operands[:2], **options(*operands[2:]), out_dtype=dtype)
        return orders.channels_first(y) if reorders else y

    def theirs(x: Tensor, weight: Any, bias: Any, scale: Any, shift: Any) -> Tensor:
        if scale is not None or shift is not None:
            return by_groups.in_pytorch(x, groups, weight, bias, **options(scale, shift))
        if is_instance:
            return activations.in_pytorch(activation, functional.instance_norm(x, None, None, weight, bias, eps=eps))
        return activations.in_pytorch(activation, functional.group_norm(x, groups, weight, bias, eps))

    def options(scale: Any, shift: Any) -> dict[str, Any]:
        return {"eps": eps, "activation": activation, "scale": scale, "shift": shift}

    operands = x, layer.weight, layer.bias, scale, shift
    return layer_tuning.run(ours, theirs, operands, ("group", groups, activation, dtype, reorders), lambda: True)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation = None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """``gpurt.torch.rms_norm`` over the channels, which it puts last."""

    def by(function: Any, x: Tensor, weight: Any, bias: Any, scale: Any, shift: Any) -> Tensor:
        modulation = {"scale": scale, "shift": shift}
        return function(x, weight, bias, eps=eps, axis=1, activation=activation, out_dtype=dtype, **modulation)

    ours, theirs = functools.partial(by, by_rms.rms_norm), functools.partial(by, by_rms.in_pytorch)
    operands = orders.channels_last(x), weight, bias, scale, shift
    return layer_tuning.run(ours, theirs, operands, ("rms", activation, dtype), lambda: True)


def _as_images(self: Any, input: Tensor) -> Tensor:
    """PyTorch's batch norm has channels-last kernels only for images."""
    if not is_compiling() and _gains(input):
        # After an ordinary view of the result, an activation in place would have to copy its gradient.
        return INTERNALS.untracked_view(nn.BatchNorm3d.forward(self, input.flatten(2, 3)), input.shape)
    if input.ndim != 5:
        raise ValueError(f"expected 5D input (got {input.ndim}D input)")
    return nn.BatchNorm3d.forward(self, input)


def _gains(x: Tensor) -> bool:
    is_large = type(x) is Tensor and x.is_cuda and x.ndim == 5 and x.numel() >= layer_tuning.FEWEST_ELEMENTS
    return is_large and has_channels_last(x) and not regions.is_recording() and layer_tuning.can_serve([x])
