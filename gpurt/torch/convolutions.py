"""conv3d and conv_transpose3d, with the arguments of torch.nn.functional's."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gpurt.torch import calls, convolution_ops
from gpurt.torch.layouts import has_channels_last

Triple: TypeAlias = int | Sequence[int]


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Triple = 1,
    padding: Triple | str = 0,
    dilation: Triple = 1,
    groups: int = 1,
) -> Tensor:
    """``torch.nn.functional.conv3d``. The result has its channels last if either operand has."""
    return convolve(input, weight, bias, stride, padding, dilation, groups)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Triple = 1,
    padding: Triple = 0,
    output_padding: Triple = 0,
    groups: int = 1,
    dilation: Triple = 1,
) -> Tensor:
    """``torch.nn.functional.conv_transpose3d``. The result has its channels last if either operand has."""
    return convolve_transposed(input, weight, bias, stride, padding, output_padding, groups, dilation)


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Triple = 1,
    padding: Triple | str = 0,
    dilation: Triple = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    channels_last: bool = False,
) -> Tensor:
    x, w = _operands("conv3d", input, weight)
    steps, gaps = _triple("conv3d: stride", stride, 1), _triple("conv3d: dilation", dilation, 1)
    if not isinstance(padding, str):
        before = after = _triple("conv3d: padding", padding, 0)
    elif padding == "valid" or (padding == "same" and steps == [1, 1, 1]):
        totals = [gap * (taps - 1) * (padding == "same") for gap, taps in zip(gaps, w.shape[2:], strict=True)]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        raise ValueError(f'conv3d: padding is {padding!r}; use integers, "valid", or with a stride of 1 "same"')
    last = channels_last or has_channels_last(x) or has_channels_last(w)
    result = convolution_ops.forward(x, w, bias, last, steps, before, after, gaps, groups, padding_mode)
    return result if input.ndim == 5 else result[0]


def convolve_transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Triple = 1,
    padding: Triple = 0,
    output_padding: Triple = 0,
    groups: int = 1,
    dilation: Triple = 1,
    channels_last: bool = False,
) -> Tensor:
    op = "conv_transpose3d"
    x, w = _operands(op, input, weight)
    steps, gaps = _triple(f"{op}: stride", stride, 1), _triple(f"{op}: dilation", dilation, 1)
    pads, extras = _triple(f"{op}: padding", padding, 0), _triple(f"{op}: output_padding", output_padding, 0)
    if x.shape[1] != w.shape[0]:
        raise ValueError(f"{op}: input has {x.shape[1]} channels, but weight {tuple(w.shape)} takes {w.shape[0]}")
    sizes, unread = [], []
    for size, taps, step, gap, pad, extra in zip(x.shape[2:], w.shape[2:], steps, gaps, pads, extras, strict=True):
        if extra >= max(step, gap):
            raise ValueError(f"{op}: output_padding is {output_padding}, and must be less than the stride or dilation")
        sizes.append((size - 1) * step + gap * (taps - 1) + 1 - 2 * pad + extra)
        unread.append(extra // step)  # outputs that the forward convolution has beyond this input
        if sizes[-1] < 1:
            raise ValueError(f"{op}: padding is {padding}, which leaves nothing of input {tuple(x.shape)}")
    last = channels_last or has_channels_last(x) or has_channels_last(w)
    if any(unread):
        x = torch.nn.functional.pad(x, (0, unread[2], 0, unread[1], 0, unread[0]))
    shape = [x.shape[0], w.shape[1] * groups, *sizes]
    result = convolution_ops.backward_data(x, w, bias, shape, last, steps, pads, pads, gaps, groups, "zeros")
    return result if input.ndim == 5 else result[0]


def _operands(op: str, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    x, w = calls.autocast(input, f"{op}: input"), calls.autocast(weight, f"{op}: weight")
    if x.ndim not in (4, 5) or w.ndim != 5:
        raise ValueError(f"{op}: input has shape {tuple(x.shape)} and weight {tuple(w.shape)}; use 4 or 5 axes, and 5")
    return x if x.ndim == 5 else x[None], w


def _triple(what: str, value: Triple, least: int) -> list[int]:
    values: list[Any] = list(value) if isinstance(value, (list, tuple)) else [value]
    values = [operator.index(each) for each in values]  # The backward pass keeps them, and a tensor could change.
    if len(values) not in (1, 3) or min(values) < least:
        raise ValueError(f"{what} is {value}; use one or three integers of at least {least}")
    return values * (3 // len(values))
