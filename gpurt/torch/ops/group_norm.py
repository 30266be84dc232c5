"""group_norm on tensors that are indexed [n, c, ...]."""

import torch
from torch import Tensor

from gpurt.operands.activations import Activation
from gpurt.torch.ops import norms


def in_pytorch(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: Activation = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The same function from PyTorch's own ops, for any type and device."""
    y = norms.affine(torch.group_norm(norms.widened(x), groups, None, None, eps), 1, weight, bias)
    return norms.finish("group_norm", y, scale, shift, activation).to(out_dtype or x.dtype)


group_norm = in_pytorch
