"""group_norm on tensors that are indexed [n, c, ...]."""

import torch
from torch import Tensor

from gpurt.operands.activations import Activation
from gpurt.ops.group_norm import BACKWARD, GROUP_NORM
from gpurt.ops.group_norm.problem import ANY_RANK
from gpurt.torch.ops import norms


def group_norm(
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
    """Compute ``activation(torch.nn.functional.group_norm(x, groups, weight, bias, eps) * scale + shift)``.

    ``x`` is [n, c, ...], and the other arguments are those of ``gpurt.group_norm``. Every tensor has a gradient. The
    result has ``x``'s shape and memory order, and its type unless ``out_dtype`` is given, even under autocast. It
    raises TypeError or ValueError for bad arguments.
    """
    return _NORM((x, weight, bias, scale, shift), 1, groups, eps, activation, out_dtype)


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
    # PyTorch's own group_norm would lose the memory order, and its gradient cannot be traced with the channels last.
    wide = norms.widened(x)
    centred = wide - _group_means(wide, groups)
    y = norms.affine(centred * torch.rsqrt(_group_means(centred.square(), groups) + eps), 1, weight, bias)
    return norms.finish("group_norm", y, 1, scale, shift, activation).to(out_dtype or x.dtype)


def _group_means(x: Tensor, groups: int) -> Tensor:
    """Each group's mean, repeated for each of its channels so that it broadcasts to x."""
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    means = grouped.mean(tuple(range(2, grouped.ndim)), keepdim=True)
    return means.expand(*grouped.shape[:3], *means.shape[3:]).flatten(1, 2)


def _fake_statistics(x: Tensor, groups: int) -> Tensor:
    return x.new_empty((*x.shape[:1], max(groups, 0), 2), dtype=torch.float32)


_NORM = norms.Norm(GROUP_NORM, BACKWARD, "groups", {"layout": ANY_RANK, "impl": None}, in_pytorch, _fake_statistics)
step = _NORM.step
