"""rms_norm on tensors."""

import torch
from torch import Tensor

from gpurt.operands.activations import Activation
from gpurt.ops.rms_norm import BACKWARD, RMS_NORM
from gpurt.torch.ops import norms


def rms_norm(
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
    """Compute ``activation((x / sqrt(mean(x², axis) + eps) * weight + bias) * scale + shift)``.

    The arguments are those of ``gpurt.rms_norm``, and every tensor has a gradient. The result has ``x``'s shape and
    memory order, and its type unless ``out_dtype`` is given, even under autocast. It raises TypeError or ValueError for
    bad arguments.
    """
    return _NORM((x, weight, bias, scale, shift), axis, axis, eps, activation, out_dtype)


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
    return norms.finish("rms_norm", y, axis, scale, shift, activation).to(out_dtype or x.dtype)


def _fake_statistics(x: Tensor, axis: int) -> Tensor:
    shape = [1 if axis in (at, at - x.ndim) else extent for at, extent in enumerate(x.shape)]
    return norms.empty(x, tuple(shape), torch.float32)


_NORM = norms.Norm(RMS_NORM, BACKWARD, "axis", {"impl": None}, in_pytorch, _fake_statistics)
