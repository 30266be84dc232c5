"""The memory orders that PyTorch gives its results, and gpurt's fast copies between them."""

import functools

import torch
from torch import Tensor

from gpurt.torch import calls
from gpurt.torch.calls import INTERNALS
from gpurt.torch.ops.relayout import relayout

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_WORTH_A_KERNEL = 1 << 18  # elements


def is_last(tensor: Tensor) -> bool:
    """Whether PyTorch takes it for channels-last: its strides grow from the channels through the width to the batch."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) not in _FORMATS or not strides[1]:
        return False
    least = strides[1]
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return bool(strides[0] >= least != strides[1])


def channels_last(x: Tensor) -> Tensor:
    """``x`` itself, if its channels are adjacent already."""
    return x if x.stride(1) == 1 and x.shape[1] > 1 else _copied(x, _FORMATS[x.ndim])


def channels_first(x: Tensor) -> Tensor:
    return _copied(x, torch.contiguous_format)


def _copied(x: Tensor, order: torch.memory_format) -> Tensor:
    is_large = x.is_cuda and x.ndim in _FORMATS and x.numel() >= _WORTH_A_KERNEL
    if not is_large or x.dtype not in calls.FLOATS or x.is_contiguous(memory_format=order):
        return x.contiguous(memory_format=order)
    copy = relayout(x if x.ndim == 5 else x.unsqueeze(2), order is not torch.contiguous_format)
    return copy if x.ndim == 5 else INTERNALS.untracked_view(copy, x.shape)


@functools.cache
def group_norm_keeps_last(device: torch.device) -> bool:
    """That depends on the device, and on the version of PyTorch."""
    return is_last(torch.group_norm(torch.zeros(1, 2, 2, 2, 2, device=device, dtype=torch.float32).movedim(4, 1), 1))
