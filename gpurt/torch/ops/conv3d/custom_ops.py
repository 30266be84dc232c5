"""The custom ops of a convolution and its gradients. ``Resolved.geometry`` gives their last arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import gpurt
from gpurt.ops.conv3d.bias_gradient import bias_gradient
from gpurt.torch import calls
from gpurt.torch.activations import joined
from gpurt.torch.operations import Operation, operation
from gpurt.torch.ops.conv3d.options import keywords, shortest
from gpurt.torch.ops.relayout import CHANNELS_LAST, empty, has_channels_last

_GEOMETRY = "int[] stride, int[] before, int[] after, int[] dilation, int groups, str padding_mode"


def _allows_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def precision(x: Tensor) -> str:
    return "tf32" if x.dtype is torch.float32 and x.is_cuda and _allows_tf32() else "highest"


def _run(op: Callable[..., Any], first: Tensor, second: Tensor, third: Any, last: bool, geometry: Any) -> Tensor:
    out = CHANNELS_LAST if last else calls.CONTIGUOUS
    return op(first, second, third, **keywords(*geometry), precision=precision(first), out=out)


@operation("conv3d", f"(Tensor x, Tensor w, Tensor? bias, bool channels_last, {_GEOMETRY}) -> Tensor")
def forward(x: Tensor, w: Tensor, bias: Tensor | None, last: bool, *geometry: Any) -> Tensor:
    return _run(gpurt.conv3d, x, w, bias, last, geometry)


@operation(
    "conv3d_fused",
    "(Tensor x, Tensor w, Tensor? bias, Tensor? history, Tensor? residual, int[] upsample, str? activation, "
    f"float? slope, bool channels_last, {_GEOMETRY}) -> Tensor",
)
def fused(
    x: Tensor, w: Tensor, bias: Tensor | None, history: Tensor | None, residual: Tensor | None, *options: Any
) -> Tensor:
    """A convolution with its history, upsampling, residual and activation. It has no derivative."""
    upsample, name, slope, last, *geometry = options
    extras: dict[str, Any] = {"upsample": shortest(upsample), "activation": joined(name, slope)}
    return _run(
        functools.partial(gpurt.conv3d, history=history, residual=residual, **extras), x, w, bias, last, geometry
    )


@fused.fake
def _fused_result(
    x: Tensor, w: Tensor, bias: Tensor | None, history: Tensor | None, residual: Tensor | None, *options: Any
) -> Tensor:
    upsample, _, _, last, *geometry = options
    depth, height, width = (x.shape[2 + axis] * upsample[axis] for axis in range(3))
    frames = history.shape[2] if history is not None and history.ndim == 5 else 0
    return _result(x, w, (frames + depth, height, width), last, geometry)


def _result(x: Tensor, w: Tensor, sizes: Sequence[int], last: bool, geometry: Sequence[Any]) -> Tensor:
    """``sizes`` are the depth, height and width of what is padded."""
    (stride, before, after, dilation, _, _), taps = geometry, w.shape
    shape = [x.shape[0], taps[0]]
    for axis in (0, 1, 2):
        positions = before[axis] + sizes[axis] + after[axis] - dilation[axis] * (taps[2 + axis] - 1)
        shape.append((positions - 1) // stride[axis] + 1 if positions > 0 else 0)
    return empty(x, shape, last)


@operation(
    "conv3d_backward_data",
    f"(Tensor dy, Tensor w, Tensor? bias, SymInt[] x_shape, bool channels_last, {_GEOMETRY}) -> Tensor",
)
def backward_data(dy: Tensor, w: Tensor, bias: Tensor | None, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    return _run(functools.partial(gpurt.conv3d_backward_data, bias=bias), dy, w, tuple(shape), last, geometry)


@operation(
    "conv3d_backward_weight", f"(Tensor x, Tensor dy, SymInt[] w_shape, bool channels_last, {_GEOMETRY}) -> Tensor"
)
def _backward_weight(x: Tensor, dy: Tensor, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    return _run(gpurt.conv3d_backward_weight, x, dy, tuple(shape), last, geometry)


@operation("conv3d_backward_bias", "(Tensor dy, ScalarType dtype) -> Tensor")
def backward_bias(dy: Tensor, dtype: torch.dtype) -> Tensor:
    bias_gradient(dy, out=[out := dy.new_empty(dy.shape[1], dtype=dtype)])
    return out


forward.fake(lambda x, w, bias, last, *geometry: _result(x, w, x.shape[2:], last, geometry))
backward_data.fake(lambda dy, w, bias, shape, last, *geometry: empty(dy, shape, last))
_backward_weight.fake(lambda x, dy, shape, last, *geometry: empty(x, shape, last))
backward_bias.fake(lambda dy, dtype: dy.new_empty(dy.shape[1], dtype=dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.geometry = inputs[-len(_GEOMETRY.split(",")) :]
    ctx.bias_type = inputs[2].dtype if isinstance(inputs[2], Tensor) else None
    ctx.save_for_backward(*inputs[:2])


def derivative(by: str, geometry: Sequence[Any], x: Tensor, w: Tensor, dy: Tensor) -> Any:
    """The derivative of sum(conv3d(x, w) * dy) by one operand, of which only the shape and layout are used."""
    if by == "x":
        return backward_data(dy, w, None, x.shape, has_channels_last(x), *geometry)
    if by == "w":
        return _backward_weight(x, dy, w.shape, has_channels_last(w), *geometry)
    return forward(x, w, None, has_channels_last(dy), *geometry)


def _differentiate(op: Operation, takes: tuple[str, str], gives: str) -> None:
    """Each op is one of those derivatives, so its own are the other two."""

    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        needed, operands = ctx.needs_input_grad, dict(zip(takes, ctx.saved_tensors, strict=True), **{gives: incoming})
        found = [derivative(by, ctx.geometry, **operands) if needed[i] else None for i, by in enumerate(takes)]
        d_bias = backward_bias(incoming, ctx.bias_type) if ctx.bias_type and needed[2] else None
        return *found, d_bias, *[None] * (len(needed) - 3)

    op.differentiate(_save, backward)


def _save_for_spreading(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _spread(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
    return incoming[:, None, None, None].expand(ctx.shape), None


_differentiate(forward, ("x", "w"), "dy")
_differentiate(backward_data, ("dy", "w"), "x")
_differentiate(_backward_weight, ("x", "dy"), "w")
backward_bias.differentiate(_save_for_spreading, _spread)
