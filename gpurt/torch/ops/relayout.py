"""Moves the channels of a tensor that is indexed NCDHW to be first or last in memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpurt.dispatch.calls import Arguments, CallPath
from gpurt.dispatch.scripts import Call, NewTensors, Work
from gpurt.layout import TO_CHANNELS_LAST
from gpurt.operands import ArrayOutput
from gpurt.runtime import copies, importing
from gpurt.torch import calls
from gpurt.torch.operations import operation

CHANNELS_LAST = NewTensors(TO_CHANNELS_LAST)


def has_channels_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return bool(strides[1] == 1 and strides[2] > 1)


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    order = torch.channels_last_3d if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)


def _prepare_copy(varying: Arguments, fixed: Arguments) -> Call:
    x, out = importing.view(varying[0], "relayout: x"), varying[1]
    work = Work(lambda target, stream: copies.copy(target, x, stream), is_traceable=not x.device.internal.is_host)
    return Call("relayout", x.device, {"x": x}, ArrayOutput(x.shape, x.dtype), out, lambda stream: work)


_COPY = CallPath(_prepare_copy)


@operation("relayout", "(Tensor x, bool channels_last) -> Tensor")
def relayout(x: Tensor, channels_last: bool) -> Tensor:
    """A copy in that layout, through a transposing kernel that PyTorch lacks. Its gradient is in the other."""
    return _COPY.call((x, CHANNELS_LAST if channels_last else calls.CONTIGUOUS), (), None)


def _save(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.channels_last = inputs[1]


def _backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
    return relayout(incoming, not ctx.channels_last), None


relayout.fake(lambda x, channels_last: empty(x, x.shape, channels_last))
relayout.differentiate(_save, _backward)
