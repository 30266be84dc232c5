"""A convolution's steps as PyTorch's own differentiable ops. Each keeps the channels last in memory if they are."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gpurt.layout import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from gpurt.torch import activations, calls
from gpurt.torch.ops.conv3d.options import Convolution, Resolved, resolve
from gpurt.torch.ops.relayout import has_channels_last


def in_pytorch(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    options: Convolution,
    history: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """What ``convolve`` computes, without gpurt, and so for any type and device."""
    if x.ndim == 4:
        return in_pytorch(x[None], w, bias, options, batched(history), batched(residual))[0]
    plan = resolve(options, w.shape)
    x, history, residual = calls.autocast(x, "conv3d: input"), cast(history, "history"), cast(residual, "residual")
    x = assembled(x, history, plan.upsample)
    for mode in ("replicate", "reflect", "circular"):
        x = padded(x, plan.padding(mode), mode)
    zeros = plan.padding("zeros")
    x = padded(x, [(before - min(before, after), after - min(before, after)) for before, after in zeros], "constant")
    y = functional.conv3d(x, w, bias, plan.stride, [min(pair) for pair in zeros], plan.dilation, plan.groups)
    return finished(y, residual, plan)


def batched(operand: Tensor | None) -> Tensor | None:
    return None if operand is None else operand[None]


def cast(operand: Tensor | None, name: str) -> Tensor | None:
    return None if operand is None else calls.autocast(operand, f"conv3d: {name}")


def assembled(x: Tensor, history: Tensor | None, factors: Sequence[int]) -> Tensor:
    """The history, and then x enlarged."""
    if max(factors) > 1:
        x = _enlarged(x, factors)
    if history is None:
        return x
    if history.ndim != 5 or history.shape[:2] != x.shape[:2] or history.shape[3:] != x.shape[3:]:
        wanted = f"({x.shape[0]}, {x.shape[1]}, frames, {x.shape[3]}, {x.shape[4]})"
        raise ValueError(f"conv3d: history has shape {tuple(history.shape)}, and must be {wanted}")
    if not history.shape[2]:
        return x
    if has_channels_last(x):  # cat keeps that order only if all its operands have it.
        return torch.cat([history.permute(TO_CHANNELS_LAST), x.permute(TO_CHANNELS_LAST)], 1).permute(TO_CHANNELS_FIRST)
    return torch.cat([history, x], 2)


def _enlarged(x: Tensor, factors: Sequence[int]) -> Tensor:
    """Unlike interpolate, a broadcast takes every type, and autocast leaves it alone."""
    (samples, channels), sizes = x.shape[:2], [x.shape[2 + axis] * factors[axis] for axis in range(3)]
    repeats = -1, factors[0], -1, factors[1], -1, factors[2]
    if has_channels_last(x):
        spread = x.permute(TO_CHANNELS_LAST)[:, :, None, :, None, :, None].expand(-1, *repeats, -1)
        return spread.reshape(samples, *sizes, channels).permute(TO_CHANNELS_FIRST)
    return x[:, :, :, None, :, None, :, None].expand(-1, -1, *repeats).reshape(samples, channels, *sizes)


def padded(x: Tensor, pairs: Sequence[tuple[int, int]], mode: str) -> Tensor:
    """``pairs`` are for the depth, height and width, and ``mode`` is one of PyTorch's."""
    depth, height, width = pairs
    if not max(*depth, *height, *width):
        return x
    if mode == "constant" or not has_channels_last(x):
        return functional.pad(x, (*width, *height, *depth), mode)
    # PyTorch pads the last three axes into a contiguous result, so it is shown them in their order in memory.
    x = x.permute(TO_CHANNELS_LAST)
    if max(*height, *width):
        x = functional.pad(x, (0, 0, *width, *height), mode)
    if max(depth):
        x = functional.pad(x.flatten(3)[:, None], (0, 0, 0, 0, *depth), mode)[:, 0].unflatten(3, x.shape[3:])
    return x.permute(TO_CHANNELS_FIRST)


def finished(y: Tensor, residual: Tensor | None, plan: Resolved) -> Tensor:
    if residual is not None and residual.shape != y.shape:
        raise ValueError(f"conv3d: residual has shape {tuple(residual.shape)}, and must be {tuple(y.shape)}")
    return activations.in_pytorch(plan.activation, y if residual is None else y + residual)
