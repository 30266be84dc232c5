"""gpurt's activations in PyTorch's terms."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from gpurt.operands.activations import Activation, checked


def in_pytorch(activation: Activation, x: Tensor) -> Tensor:
    """Apply a checked activation with PyTorch's own kernel."""
    if isinstance(activation, tuple):
        return functional.leaky_relu(x, activation[1])
    if activation == "gelu":
        return functional.gelu(x, approximate="tanh")
    return getattr(functional, activation)(x) if activation else x


def split(op: str, activation: Any) -> Any:
    """The activation's name and slope, as the custom ops take them."""
    return checked(op, activation) if isinstance(activation, tuple | list) else (activation, None)


def joined(name: str | None, slope: float | None) -> Any:
    return name if slope is None else (name, slope)
