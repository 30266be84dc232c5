"""gpurt's activations in PyTorch's terms."""

from torch import Tensor
from torch.nn import functional

from gpurt.operands.activations import Activation


def in_pytorch(activation: Activation, x: Tensor) -> Tensor:
    """Apply a checked activation with PyTorch's own kernel."""
    if isinstance(activation, tuple):
        return functional.leaky_relu(x, activation[1])
    if activation == "gelu":
        return functional.gelu(x, approximate="tanh")
    return getattr(functional, activation)(x) if activation else x
