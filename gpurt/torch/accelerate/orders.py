"""The order of a tensor's axes in memory, and gpurt's fast copies between orders."""

import functools
from typing import TypeAlias

import torch
from torch import Tensor

from gpurt.layout import TO_CHANNELS_LAST
from gpurt.torch import calls
from gpurt.torch.accelerate import availability
from gpurt.torch.calls import INTERNALS
from gpurt.torch.ops.relayout import relayout

Order: TypeAlias = tuple[int, ...]  # the axes, outermost first

FIRST: Order = ()  # It stands for the usual order, at any rank.
LAST: dict[int, Order] = {4: (0, 2, 3, 1), 5: TO_CHANNELS_LAST}

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_WORTH_A_KERNEL = 1 << 18  # elements


def of(x: Tensor) -> Order:
    """Axes of one element count too, since PyTorch chooses a result's order by their strides."""
    return _sorted_axes(x.shape, x.stride())


@functools.lru_cache(maxsize=4096)
def _sorted_axes(shape: torch.Size, strides: tuple[int, ...]) -> Order:
    axes = list(range(len(shape)))
    order = sorted(axes, key=lambda axis: (-strides[axis], shape[axis] == 1))
    return FIRST if order == axes else tuple(order)


def is_last(x: Tensor) -> bool:
    """Whether PyTorch takes it for channels-last. Unlike ``of``, it can be traced with symbolic sizes."""
    shape, strides = x.shape, x.stride()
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
    if x.stride(1) == 1 and x.shape[1] > 1:
        return x
    return _transposed(x, True) if _is_worth_a_kernel(x, True) else x.contiguous(memory_format=_FORMATS[x.ndim])


def arranged(x: Tensor, order: Order) -> Tensor:
    """``x`` itself if it has that order, and otherwise a copy that has."""
    if of(x) == order or len(order) not in (0, x.ndim):
        return x
    if order in (FIRST, LAST.get(x.ndim)) and _is_worth_a_kernel(x, bool(order)):
        return _transposed(x, bool(order))
    return torch.empty_permuted(x.shape, order or [*range(x.ndim)], dtype=x.dtype, device=x.device).copy_(x)


def _is_worth_a_kernel(x: Tensor, last: bool) -> bool:
    if not (x.is_cuda and x.ndim in _FORMATS and x.numel() >= _WORTH_A_KERNEL and x.dtype in calls.FLOATS):
        return False
    is_ready = x.is_contiguous(memory_format=_FORMATS[x.ndim] if last else torch.contiguous_format)
    return not is_ready and availability.has_kernels(x.device)


def _transposed(x: Tensor, last: bool) -> Tensor:
    if x.ndim == 5:
        return relayout(x, last)
    return INTERNALS.untracked_view(relayout(x.unsqueeze(2), last), x.shape)
