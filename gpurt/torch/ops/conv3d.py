"""conv3d on tensors that are indexed NCDHW, and the custom ops of its gradients."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import gpurt
from gpurt.dispatch.scripts import NewTensors
from gpurt.ops.conv3d.bias_gradient import bias_gradient
from gpurt.torch import calls
from gpurt.torch.operations import Operation, is_direct, operation
from gpurt.torch.ops.relayout import empty, has_channels_last

Triple: TypeAlias = int | Sequence[int]

_CHANNELS_LAST = NewTensors((0, 2, 3, 4, 1))
_GEOMETRY = "int[] stride, int[] before, int[] after, int[] dilation, int groups, str padding_mode"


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
    return convolve(input, weight, bias, (stride, padding, dilation, groups))


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, options: Sequence[Any], last: bool = False, mode: str = "zeros"
) -> Tensor:
    """``options`` are conv3d's, and ``mode`` is the padding's. With ``last`` the result has its channels last."""
    stride, padding, dilation, groups = options
    direct = is_direct((input, weight), bias)
    x, w = operands("conv3d", input, weight, casts=not direct)
    steps, gaps = triple("conv3d: stride", stride, 1), triple("conv3d: dilation", dilation, 1)
    if not isinstance(padding, str):
        before = after = triple("conv3d: padding", padding, 0)
    elif padding == "valid" or (padding == "same" and steps == [1, 1, 1]):
        totals = [gap * (taps - 1) * (padding == "same") for gap, taps in zip(gaps, w.shape[2:], strict=True)]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        raise ValueError(f'conv3d: padding is {padding!r}; use integers, "valid", or with a stride of 1 "same"')
    if mode not in ("zeros", "replicate"):  # The kernels have no other.
        x = torch.nn.functional.pad(x, [side[axis] for axis in (2, 1, 0) for side in (before, after)], mode)
        before, after, mode = [0, 0, 0], [0, 0, 0], "zeros"
    last = last or has_channels_last(x) or has_channels_last(w)
    geometry = steps, before, after, gaps, groups, mode
    y = calls.run(_run, gpurt.conv3d, x, w, bias, last, geometry) if direct else _forward(x, w, bias, last, *geometry)
    return y if input.ndim == 5 else y[0]


def operands(op: str, x: Tensor, w: Tensor, casts: bool = True) -> tuple[Tensor, Tensor]:
    if casts:
        x, w = calls.autocast(x, f"{op}: input"), calls.autocast(w, f"{op}: weight")
    if x.ndim not in (4, 5) or w.ndim != 5:
        raise ValueError(f"{op}: input has shape {tuple(x.shape)} and weight {tuple(w.shape)}; use 4 or 5 axes, and 5")
    return x if x.ndim == 5 else x[None], w


def triple(what: str, value: Any, least: int) -> list[int]:
    if type(value) is int and value >= least:
        return [value, value, value]
    # The backward pass keeps them, and a tensor could change.
    values = list(map(operator.index, value if isinstance(value, (list, tuple)) else [value]))
    if len(values) not in (1, 3) or min(values) < least:
        raise ValueError(f"{what} is {value}; use one or three integers of at least {least}")
    return values * (3 // len(values))


def allows_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def _run(op: Callable[..., Any], first: Tensor, second: Tensor, third: Any, last: bool, geometry: Any) -> Tensor:
    stride, before, after, dilation, groups, padding_mode = geometry
    return op(
        first,
        second,
        third,
        stride=_shortest(stride),
        padding=_shortest(before) if before == after else tuple(zip(before, after, strict=True)),
        dilation=_shortest(dilation),
        groups=groups,
        padding_mode=padding_mode,
        layout="NCDHW",
        precision="tf32" if first.dtype is torch.float32 and first.is_cuda and allows_tf32() else "highest",
        out=_CHANNELS_LAST if last else calls.CONTIGUOUS,
    )


def _shortest(values: Sequence[int]) -> Triple:
    """gpurt's ops read one integer faster than three."""
    return values[0] if values[0] == values[1] == values[2] else tuple(values)


def _result(x: Tensor, w: Tensor, last: bool, geometry: Sequence[Any]) -> Tensor:
    (stride, before, after, dilation, _, _), sizes, taps = geometry, x.shape, w.shape
    shape = [sizes[0], taps[0]]
    for axis in (0, 1, 2):
        positions = before[axis] + sizes[2 + axis] + after[axis] - dilation[axis] * (taps[2 + axis] - 1)
        shape.append((positions - 1) // stride[axis] + 1 if positions > 0 else 0)
    return empty(x, shape, last)


@operation("conv3d", f"(Tensor x, Tensor w, Tensor? bias, bool channels_last, {_GEOMETRY}) -> Tensor")
def _forward(x: Tensor, w: Tensor, bias: Tensor | None, last: bool, *geometry: Any) -> Tensor:
    return _run(gpurt.conv3d, x, w, bias, last, geometry)


@operation(
    "conv3d_backward_data",
    f"(Tensor dy, Tensor w, Tensor? bias, SymInt[] x_shape, bool channels_last, {_GEOMETRY}) -> Tensor",
)
def backward_data(dy: Tensor, w: Tensor, bias: Tensor | None, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    op = functools.partial(gpurt.conv3d_backward_data, bias=bias)
    return _run(op, dy, w, tuple(shape), last, geometry)


@operation(
    "conv3d_backward_weight", f"(Tensor x, Tensor dy, SymInt[] w_shape, bool channels_last, {_GEOMETRY}) -> Tensor"
)
def _backward_weight(x: Tensor, dy: Tensor, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    return _run(gpurt.conv3d_backward_weight, x, dy, tuple(shape), last, geometry)


@operation("conv3d_backward_bias", "(Tensor dy, ScalarType dtype) -> Tensor")
def _backward_bias(dy: Tensor, dtype: torch.dtype) -> Tensor:
    bias_gradient(dy, out=[out := dy.new_empty(dy.shape[1], dtype=dtype)])
    return out


_forward.fake(lambda x, w, bias, last, *geometry: _result(x, w, last, geometry))
backward_data.fake(lambda dy, w, bias, shape, last, *geometry: empty(dy, shape, last))
_backward_weight.fake(lambda x, dy, shape, last, *geometry: empty(x, shape, last))
_backward_bias.fake(lambda dy, dtype: dy.new_empty(dy.shape[1], dtype=dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.geometry = inputs[-len(_GEOMETRY.split(",")) :]
    ctx.bias_type = inputs[2].dtype if isinstance(inputs[2], Tensor) else None
    ctx.save_for_backward(*inputs[:2])


def _derivative(by: str, geometry: Sequence[Any], x: Tensor, w: Tensor, dy: Tensor) -> Any:
    """The derivative of sum(conv3d(x, w) * dy) by one operand, of which only the shape and layout are used."""
    if by == "x":
        return backward_data(dy, w, None, x.shape, has_channels_last(x), *geometry)
    if by == "w":
        return _backward_weight(x, dy, w.shape, has_channels_last(w), *geometry)
    return _forward(x, w, None, has_channels_last(dy), *geometry)


def _differentiate(op: Operation, takes: tuple[str, str], gives: str) -> None:
    """Each op is one of those derivatives, so its own are the other two."""

    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        needed, operands = ctx.needs_input_grad, dict(zip(takes, ctx.saved_tensors, strict=True), **{gives: incoming})
        found = [_derivative(by, ctx.geometry, **operands) if needed[i] else None for i, by in enumerate(takes)]
        d_bias = _backward_bias(incoming, ctx.bias_type) if ctx.bias_type and needed[2] else None
        return *found, d_bias, *[None] * (len(needed) - 3)

    op.differentiate(_save, backward)


def _save_for_spreading(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _spread(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
    return incoming[:, None, None, None].expand(ctx.shape), None


_differentiate(_forward, ("x", "w"), "dy")
_differentiate(backward_data, ("dy", "w"), "x")
_differentiate(_backward_weight, ("x", "dy"), "w")
_backward_bias.differentiate(_save_for_spreading, _spread)
