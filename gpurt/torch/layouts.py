"""Whether a tensor that is indexed NCDHW has its channels first or last in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpurt.ops.repeats import Filling
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import StreamLike
from gpurt.torch import calls
from gpurt.torch.operations import operation


def has_channels_last(tensor: Tensor) -> bool:
    return bool(tensor.stride(1) == 1 and tensor.stride(2) > 1)


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    order = torch.channels_last_3d if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)


@operation("relayout")
def relayout(x: Tensor, channels_last: bool) -> Tensor:
    """A copy in that layout, through a transposing kernel that PyTorch lacks. Its gradient is in the other."""
    return calls.run(_copy, x.device, x, out=[_result(x, channels_last)])[0]


@Filling
def _copy(x: Any, out: tuple[Array], stream: StreamLike) -> None:
    out[0].copy_from(x, stream)


@relayout.fake
def _result(x: Tensor, channels_last: bool) -> Tensor:
    return empty(x, x.shape, channels_last)


def _save(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.channels_last = inputs[1]


def _backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
    return relayout(incoming, not ctx.channels_last), None


relayout.differentiate(_save, _backward)
