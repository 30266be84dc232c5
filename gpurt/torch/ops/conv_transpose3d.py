"""conv_transpose3d on tensors. It is the gradient of conv3d's input."""

from typing import Any

import torch
from torch import Tensor

from gpurt.torch.ops.conv3d import Triple, backward_data, operands, triple
from gpurt.torch.ops.relayout import has_channels_last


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
    """``torch.nn.functional.conv_transpose3d``. The result has its channels last if either operand has.

    ``input`` is [n, c, d, h, w] or lacks n, and ``weight`` is [c, k / groups, z, y, x]. Bad shapes are a ValueError.
    """
    return convolve_transposed(input, weight, bias, (stride, padding, output_padding, groups, dilation))


def convolve_transposed(input: Tensor, weight: Tensor, bias: Tensor | None, options: Any, last: bool = False) -> Tensor:
    """``options`` are conv_transpose3d's. With ``last`` the result has its channels last."""
    op, (stride, padding, output_padding, groups, dilation) = "conv_transpose3d", options
    x, w = operands(op, input, weight)
    steps, gaps = triple(f"{op}: stride", stride, 1), triple(f"{op}: dilation", dilation, 1)
    pads, extras = triple(f"{op}: padding", padding, 0), triple(f"{op}: output_padding", output_padding, 0)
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
    last = last or has_channels_last(x) or has_channels_last(w)
    if any(unread):
        x = torch.nn.functional.pad(x, (0, unread[2], 0, unread[1], 0, unread[0]))
    shape = [x.shape[0], w.shape[1] * groups, *sizes]
    result = backward_data(x, w, bias, shape, last, steps, pads, pads, gaps, groups, "zeros")
    return result if input.ndim == 5 else result[0]
