"""What group_norm and rms_norm share on tensors."""

import torch
from torch import Tensor

from gpurt.operands import activations
from gpurt.operands.activations import Activation
from gpurt.torch.activations import in_pytorch as activate


def widened(x: Tensor) -> Tensor:
    """The kernels compute in float32, and round once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def affine(y: Tensor, axis: int, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1] + [1] * (y.ndim - 1 - axis % y.ndim)
    y = y if weight is None else y * weight.to(y.dtype).reshape(shape)
    return y if bias is None else y + bias.to(y.dtype).reshape(shape)


def finish(op: str, y: Tensor, scale: Tensor | None, shift: Tensor | None, activation: Activation) -> Tensor:
    y = y if scale is None else y * _enlarged(scale.to(y.dtype), y)
    y = y if shift is None else y + _enlarged(shift.to(y.dtype), y)
    return activate(activations.checked(op, activation), y)


def _enlarged(small: Tensor, like: Tensor) -> Tensor:
    for axis, (have, want) in enumerate(zip(small.shape, like.shape, strict=True)):
        if have not in (1, want):
            small = small.repeat_interleave(want // have, axis)
    return small
