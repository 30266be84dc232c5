"""Runs a model's norms, with the activations after them, on gpurt's kernels or PyTorch's."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpurt.operands.activations import Activation
from gpurt.torch import activations, calls
from gpurt.torch.accelerate import entering, layer_tuning, orders, regions, switching
from gpurt.torch.accelerate.overriding import override
from gpurt.torch.accelerate.regions import Forward
from gpurt.torch.calls import INTERNALS
from gpurt.torch.ops import group_norm as by_groups, rms_norm as by_rms

_INSTANCE_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
CLASSES = (nn.GroupNorm, nn.BatchNorm3d, *_INSTANCE_RANKS)
_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def is_plain_norm(module: nn.Module) -> bool:
    """Whether it is a group norm, or an instance norm that keeps no running statistics."""
    stock = switching.stock_class(module)
    return stock is nn.GroupNorm or (stock in _INSTANCE_RANKS and not module.track_running_stats)


def activation_of(module: Any) -> Activation:
    """The activation that the module computes, or None if gpurt cannot fuse it."""
    if type(module) is nn.LeakyReLU:
        return "leaky_relu", float(module.negative_slope)
    if type(module) is nn.GELU and module.approximate == "tanh":
        return "gelu"
    return _ACTIVATIONS.get(type(module))


def fits(layer: Any, x: Any) -> bool:
    """Whether ``x`` is an ordinary batch for a plain norm. PyTorch deals with the rest, or raises its own error."""
    if not isinstance(x, Tensor) or x.ndim < 3:
        return False
    groups = groups_of(layer, x.shape[1], x.ndim)
    return bool(groups and x.numel() > x.shape[0] * groups)


def groups_of(layer: Any, channels: int, rank: int) -> int:
    """A plain norm's number of groups, or 0 if it does not take a batch with so many channels and axes."""
    if isinstance(layer, nn.GroupNorm):
        return layer.num_groups if channels == layer.num_channels else 0
    return channels if channels == layer.num_features and rank == _INSTANCE_RANKS[switching.stock_class(layer)] else 0


def result_type(is_instance: bool, x: Tensor, feeds_convolution: bool) -> torch.dtype:
    """PyTorch's, unless a convolution is next. That would only round the float32 that autocast gives a group norm."""
    if feeds_convolution:
        return calls.autocast_type(x)
    return torch.float32 if x.is_cuda and not is_instance and torch.is_autocast_enabled("cuda") else x.dtype


def in_pytorch(
    is_instance: bool, groups: int, eps: float, activation: Activation, x: Tensor, *affine: Any, is_inner: bool
) -> Tensor:
    """PyTorch's norms put the channels first. If one ``is_inner`` to a region, the layers after it would pay."""
    weight, bias = affine
    if is_instance:
        y = activations.in_pytorch(activation, functional.instance_norm(x, None, None, weight, bias, eps=eps))
    else:
        y = activations.in_pytorch(activation, functional.group_norm(x, groups, weight, bias, eps))
    was_last = x.ndim in orders.LAST and x.stride(1) == 1
    return orders.channels_last(y) if is_inner and was_last and x.numel() >= layer_tuning.FEWEST_ELEMENTS else y


def methods(stock: Any) -> dict[str, Forward]:
    """A compiled norm stays PyTorch's, which ``torch.compile`` fuses by itself."""
    if stock is not nn.BatchNorm3d:
        return override(stock, "forward", _run_plain)
    if not INTERNALS.check_rank:  # Unless its check can be replaced it refuses four axes, and then it runs as it did.
        return {}
    # Its gain is never timed, so it runs even where the layers beside it are left to PyTorch.
    as_images = override(stock, "forward", _as_images, may_idle=False)
    return as_images | override(stock, INTERNALS.check_rank, lambda self, input: None, may_idle=False)


def _run_plain(self: Any, input: Tensor) -> Tensor:
    return entering.run_layer(self, _alone, self.stock_class.forward, input)


def _alone(layer: Any, x: Tensor) -> Tensor:
    return group_norm(layer, x) if is_plain_norm(layer) and fits(layer, x) else layer.stock_class.forward(layer, x)


def group_norm(
    layer: Any,
    x: Tensor,
    activation: Activation = None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    feeds_convolution: bool = False,
) -> Tensor:
    """A plain norm, as ``gpurt.torch.group_norm`` extends it."""
    order, is_instance = regions.current().order, not isinstance(layer, nn.GroupNorm)
    groups, eps = x.shape[1] if is_instance else layer.num_groups, layer.eps
    dtype = result_type(is_instance, x, feeds_convolution)

    def ours(x: Tensor, *operands: Any) -> Tensor:
        y = by_groups.group_norm(x, groups, *operands[:2], **options(*operands[2:]), out_dtype=dtype)
        return y if order is None else orders.arranged(y, order)

    def theirs(x: Tensor, weight: Any, bias: Any, scale: Any, shift: Any) -> Tensor:
        if scale is not None or shift is not None:
            return by_groups.in_pytorch(x, groups, weight, bias, **options(scale, shift))
        return in_pytorch(is_instance, groups, eps, activation, x, weight, bias, is_inner=order is None)

    def options(scale: Any, shift: Any) -> dict[str, Any]:
        return {"eps": eps, "activation": activation, "scale": scale, "shift": shift}

    operands = x, layer.weight, layer.bias, scale, shift
    return layer_tuning.run(ours, theirs, operands, ("group", groups, activation, dtype, order), lambda: True)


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
    if not _gains(input):
        return regions.STOCK.call(nn.BatchNorm3d.forward, (self, input), {})
    # After an ordinary view of the result, an activation in place would have to copy its gradient.
    return INTERNALS.untracked_view(nn.BatchNorm3d.forward(self, input.flatten(2, 3)), input.shape)


def _gains(x: Tensor) -> bool:
    is_large = type(x) is Tensor and x.is_cuda and x.ndim == 5 and x.numel() >= layer_tuning.FEWEST_ELEMENTS
    return is_large and layer_tuning.can_serve([x]) and orders.of(x) == orders.LAST[5] and min(x.shape[1:]) > 1
