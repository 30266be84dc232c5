"""conv3d and conv_transpose3d on tensors that are indexed NCDHW. The second is the gradient of the first's input."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpurt.layout import as_int
from gpurt.operands import activations
from gpurt.operands.activations import Activation
from gpurt.ops.conv3d.geometry import Padding, PaddingMode
from gpurt.torch import calls
from gpurt.torch.activations import split
from gpurt.torch.operations import is_direct, needs_only_autograd
from gpurt.torch.ops.conv3d import composed, custom_ops, direct, eager_training
from gpurt.torch.ops.conv3d.composed import batched, in_pytorch
from gpurt.torch.ops.conv3d.custom_ops import precision
from gpurt.torch.ops.conv3d.options import Convolution, Triple, frozen, resolve, triple
from gpurt.torch.ops.relayout import CHANNELS_LAST, has_channels_last

__all__ = ["Convolution", "conv3d", "conv_transpose3d", "convolve", "convolve_transposed", "in_pytorch"]


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Triple = 1,
    padding: Padding = 0,
    dilation: Triple = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    history: Tensor | None = None,
    upsample: Triple = 1,
    activation: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute ``torch.nn.functional.conv3d`` on gpurt's kernels, with gradients for every tensor.

    ``input`` is [n, c, d, h, w] or [c, d, h, w], ``weight`` is [k, c / groups, z, y, x], and ``bias`` is [k]. They are
    bfloat16, float16 or float32. The keywords, and (before, after) pairs in ``padding``, are as in ``gpurt.conv3d``,
    and ``padding_mode`` may also be "circular", which makes a padded copy.

    Without gradients the keywords are fused into the convolution. With gradients, ``history``, ``upsample`` and
    ``activation`` are PyTorch's own ops, and so is ``residual`` unless the call is eager and has none of those.

    The result has k channels, which are last in memory if those of ``input`` or ``weight`` are. It raises TypeError or
    ValueError for bad arguments.
    """
    if not type(stride) is type(padding) is type(dilation) is type(groups) is type(upsample) is int:
        stride, padding, dilation, groups, upsample = map(frozen, (stride, padding, dilation, groups, upsample))
    if activation is not None and type(activation) is not str:  # As a key, a slope of True would pass for 1.0.
        activation = activations.checked("conv3d", activation)
    options = Convolution(stride, padding, dilation, groups, padding_mode, upsample, activation)
    return convolve(input, weight, bias, options, _either_has_channels_last(input, weight), history, residual)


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
    """``conv3d``, with a result that has its channels last in memory if ``last``, and else first.

    The result is written to ``out`` if it is given, whatever its strides. That is for plain tensors without gradients.
    """
    may_train = torch.is_grad_enabled() and history is None and out is None
    if may_train and needs_only_autograd(x, w, bias, residual) and x.ndim == w.ndim == 5:
        y = eager_training.convolve(x, w, bias, residual, options, last)
        if y is not None:
            return y
    is_ready = is_direct((x, w), bias, history, residual) and x.ndim == w.ndim == 5
    if not (is_ready and (call := direct.bound(options, precision(x)))):
        return _convolve_indirectly(x, w, bias, options, last, history, residual, out)
    target = out if out is not None else CHANNELS_LAST if last else calls.CONTIGUOUS
    y = calls.run(call, (x, residual, history, target), (w, bias), None)
    return y if out is None else out


def _convolve_indirectly(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    options: Convolution,
    last: bool,
    history: Tensor | None,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """The slow path, for calls that need a cast, a batch axis, a gradient or PyTorch's dispatcher."""
    batch, w = _operands("conv3d", x, w)
    history, residual = _companion("history", history, batch), _companion("residual", residual, batch)
    if x.ndim == 4:
        return convolve(batch, w, bias, options, last, batched(history), batched(residual), batched(out))[0]
    x, plan = batch, resolve(options, w.shape)
    needs_gradient = _needs_gradient(x, w, bias, history, residual)
    if out is not None and not needs_gradient and not is_compiling() and (call := direct.bound(options, precision(x))):
        calls.run(call, (x, residual, history, out), (w, bias), None)
        return out

    if needs_gradient or "circular" in plan.modes:
        x = composed.padded(composed.assembled(x, history, plan.upsample), plan.padding("circular"), "circular")
        history, plan = None, plan.without("circular")._replace(upsample=[1, 1, 1])
    is_plain = history is None and residual is None and plan.activation is None and max(plan.upsample) == 1
    if needs_gradient or is_plain:
        y = composed.finished(custom_ops.forward(x, w, bias, last, *plan.geometry()), residual, plan)
    else:
        name, slope = split("conv3d", plan.activation)
        y = custom_ops.fused(x, w, bias, history, residual, plan.upsample, name, slope, last, *plan.geometry())
    return y if out is None else out.copy_(y)


def _companion(name: str, operand: Tensor | None, x: Tensor) -> Tensor | None:
    """Cast it as x was. PyTorch's ops would promote another type, which gpurt's refuse."""
    operand = composed.cast(operand, name)
    if operand is not None and operand.dtype != x.dtype:
        raise TypeError(f"conv3d: input is {x.dtype} but {name} is {operand.dtype}; convert one with to")
    return operand


def _needs_gradient(*operands: Any) -> bool:
    tensors = [each for each in operands if isinstance(each, Tensor)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return True
    return not is_compiling() and calls.is_transformed(*tensors)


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
    """Compute ``torch.nn.functional.conv_transpose3d`` on gpurt's kernels, with gradients for every tensor.

    ``input`` is [n, c, d, h, w] or [c, d, h, w], ``weight`` is [c, k / groups, z, y, x], and ``bias`` is [k]. They are
    bfloat16, float16 or float32. The result has k channels, which are last in memory if those of ``input`` or
    ``weight`` are. It raises TypeError or ValueError for bad arguments.
    """
    options = stride, padding, output_padding, groups, dilation
    return convolve_transposed(input, weight, bias, options, _either_has_channels_last(input, weight))


def convolve_transposed(input: Tensor, weight: Tensor, bias: Tensor | None, options: Any, last: bool) -> Tensor:
    """``options`` are conv_transpose3d's. The result has its channels last in memory if ``last``, and else first."""
    op, (stride, padding, output_padding, groups, dilation) = "conv_transpose3d", options
    groups = groups if type(groups) is int else as_int(groups, f"{op}: groups")
    is_trained = torch.is_grad_enabled() and needs_only_autograd(input, weight, bias) and input.ndim == weight.ndim == 5
    x, w = (input, weight) if is_trained else _operands(op, input, weight)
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
    if is_trained:
        plain = Convolution(tuple(steps), tuple(pads), tuple(gaps), groups)
        if (y := eager_training.convolve(x, w, bias, None, plain, last, tuple(shape))) is not None:
            return y
        x, w = _operands(op, x, w)
    result = custom_ops.backward_data(x, w, bias, shape, last, steps, pads, pads, gaps, groups, "zeros")
    return result if input.ndim == 5 else result[0]


def _operands(op: str, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    x, w = calls.autocast(x, f"{op}: input"), calls.autocast(w, f"{op}: weight")
    if x.ndim not in (4, 5) or w.ndim != 5:
        raise ValueError(f"{op}: input has shape {tuple(x.shape)} and weight {tuple(w.shape)}; use 4 or 5 axes, and 5")
    return x if x.ndim == 5 else x[None], w


def _either_has_channels_last(x: Any, w: Any) -> bool:
    """Bad operands are left for later checks to report."""
    if isinstance(x, Tensor) and (rank := x.ndim) in (4, 5) and has_channels_last(x if rank == 5 else x[None]):
        return True
    return isinstance(w, Tensor) and w.ndim == 5 and has_channels_last(w)
