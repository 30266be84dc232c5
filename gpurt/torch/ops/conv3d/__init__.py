"""conv3d and conv_transpose3d on tensors that are indexed NCDHW. The second is the gradient of the first's input."""

from typing import Any

import torch
from torch import Tensor

from gpurt.torch import calls
from gpurt.torch.ops.conv3d import composed, custom_ops
from gpurt.torch.ops.conv3d.composed import in_pytorch
from gpurt.torch.ops.conv3d.custom_ops import allows_tf32
from gpurt.torch.ops.conv3d.options import Convolution, Triple, resolve, triple
from gpurt.torch.ops.relayout import has_channels_last

__all__ = ["Convolution", "allows_tf32", "conv3d", "conv_transpose3d", "convolve", "convolve_transposed", "in_pytorch"]


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Triple = 1,
    padding: Triple | str = 0,
    dilation: Triple = 1,
    groups: int = 1,
) -> Tensor:
    """``torch.nn.functional.conv3d``. The result has its channels last if either operand has.

    ``input`` is [n, c, d, h, w] or lacks n, and ``weight`` is [k, c / groups, z, y, x]. Bad shapes are a ValueError.
    """
    return convolve(
        input, weight, bias, Convolution(stride, padding, dilation, groups), _either_has_channels_last(input, weight)
    )


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    options: Convolution,
    last: bool,
    history: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``conv3d``, with a result that has its channels last in memory if ``last``, and else first."""
    if x.ndim == 4:
        return convolve(x[None], w, bias, options, last, *map(composed.batched, (history, residual, out)))[0]
    x, w = _operands("conv3d", x, w)
    plan, history, residual = (
        resolve(options, w.shape),
        composed.cast(history, "history"),
        composed.cast(residual, "residual"),
    )
    x = composed.padded(composed.assembled(x, history, plan.upsample), plan.padding("circular"), "circular")
    y = composed.finished(custom_ops.forward(x, w, bias, last, *plan.without("circular").geometry), residual, plan)
    return y if out is None else out.copy_(y)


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
    options = stride, padding, output_padding, groups, dilation
    return convolve_transposed(input, weight, bias, options, _either_has_channels_last(input, weight))


def convolve_transposed(input: Tensor, weight: Tensor, bias: Tensor | None, options: Any, last: bool) -> Tensor:
    """``options`` are conv_transpose3d's. The result has its channels last in memory if ``last``, and else first."""
    op, (stride, padding, output_padding, groups, dilation) = "conv_transpose3d", options
    x, w = _operands(op, input, weight)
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
    if any(unread):
        x = torch.nn.functional.pad(x, (0, unread[2], 0, unread[1], 0, unread[0]))
    shape = [x.shape[0], w.shape[1] * groups, *sizes]
    result = custom_ops.backward_data(x, w, bias, shape, last, steps, pads, pads, gaps, groups, "zeros")
    return result if input.ndim == 5 else result[0]


def _operands(op: str, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    x, w = calls.autocast(x, f"{op}: input"), calls.autocast(w, f"{op}: weight")
    if x.ndim not in (4, 5) or w.ndim != 5:
        raise ValueError(f"{op}: input has shape {tuple(x.shape)} and weight {tuple(w.shape)}; use 4 or 5 axes, and 5")
    return x if x.ndim == 5 else x[None], w


def _either_has_channels_last(x: Any, w: Any) -> bool:
    """Bad operands are left for later checks to report."""
    if isinstance(w, Tensor) and w.ndim == 5 and has_channels_last(w):
        return True
    return isinstance(x, Tensor) and x.ndim in (4, 5) and has_channels_last(x if x.ndim == 5 else x[None])
