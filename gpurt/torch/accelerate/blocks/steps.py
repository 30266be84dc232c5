"""The steps that several families of blocks share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpurt.torch.accelerate import fused
from gpurt.torch.accelerate.switching import stock_class


def as_stock(module: nn.Module, *args: Any, residual: Tensor | None = None) -> Any:
    """Run the library's own forward, for a configuration that the replacement does not cover."""
    result = stock_class(module).forward(module, *args)
    return result if residual is None else result + residual


def compute_dtype(layer: Any, x: Tensor) -> torch.dtype:
    """The type in which this convolution reads x and writes its result."""
    device, dtype = x.device.type, layer.weight.dtype
    is_cast = (
        dtype is not torch.float64 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    )
    return torch.get_autocast_dtype(device) if is_cast else dtype


def is_unpadded(layer: Any) -> bool:
    """Whether a convolution adds no padding of its own, so that a block's padding can take its place."""
    return layer.padding in ((0, 0, 0), (0, 0), "valid")


def activated(norm: Callable[[Any], Tensor], activation: nn.Module | None) -> Tensor:
    """Run a fused norm with the activation in it, or after it if gpurt does not have that activation."""
    name = None if activation is None else fused.activation_of(activation)
    return norm(name) if name or activation is None else activation(norm(None))


def group_norm(norm: nn.Module, x: Tensor, activation: nn.Module) -> Tensor:
    """``activation(norm(x))`` for a convolution to read. Any other kind of norm is simply called."""
    if not fused.is_plain_norm(norm):
        return activation(norm(x))
    return activated(lambda name: fused.group_norm(norm, x, name, feeds_convolution=True), activation)
