"""rms_norm on tensors."""

import torch
from torch import Tensor

from gpurt.operands.activations import Activation
from gpurt.torch.ops import norms


def in_pytorch(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    axis: int = -1,
    activation: Activation = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The same function from PyTorch's own ops, for any type and device."""
    wide = norms.widened(x)
    y = norms.affine(wide * torch.rsqrt(wide.square().mean(axis, keepdim=True) + eps), axis, weight, bias)
    return norms.finish("rms_norm", y, scale, shift, activation).to(out_dtype or x.dtype)


rms_norm = in_pytorch
