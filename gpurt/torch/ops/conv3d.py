"""conv3d and conv_transpose3d on tensors that are indexed NCDHW. The second is the gradient of the first's input."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import gpurt
from gpurt.ops.conv3d.bias_gradient import bias_gradient
from gpurt.torch import calls
from gpurt.torch.operations import Operation, is_direct, operation
from gpurt.torch.ops.relayout import CHANNELS_LAST, empty, has_channels_last

Triple: TypeAlias = int | Sequence[int]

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
    x, w = _operands("conv3d", input, weight, casts=not direct)
    steps, gaps = _triple("conv3d: stride", stride, 1), _triple("conv3d: dilation", dilation, 1)
    if not isinstance(padding, str):
        before = after = _triple("conv3d: padding", padding, 0)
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
    last = last or has_channels_last(x) or has_channels_last(w)
    if any(unread):
        x = torch.nn.functional.pad(x, (0, unread[2], 0, unread[1], 0, unread[0]))
    shape = [x.shape[0], w.shape[1] * groups, *sizes]
    result = _backward_data(x, w, bias, shape, last, steps, pads, pads, gaps, groups, "zeros")
    return result if input.ndim == 5 else result[0]


def _operands(op: str, x: Tensor, w: Tensor, casts: bool = True) -> tuple[Tensor, Tensor]:
    if casts:
        x, w = calls.autocast(x, f"{op}: input"), calls.autocast(w, f"{op}: weight")
    if x.ndim not in (4, 5) or w.ndim != 5:
        raise ValueError(f"{op}: input has shape {tuple(x.shape)} and weight {tuple(w.shape)}; use 4 or 5 axes, and 5")
    return x if x.ndim == 5 else x[None], w


def _triple(what: str, value: Any, least: int) -> list[int]:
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
        out=CHANNELS_LAST if last else calls.CONTIGUOUS,
    )


def _shortest(values: Sequence[int]) -> Triple:
    """gpurt's ops read one integer faster than three."""
    return values[0] if values[0] == values[1] == values[2] else tuple(values)


@operation("conv3d", f"(Tensor x, Tensor w, Tensor? bias, bool channels_last, {_GEOMETRY}) -> Tensor")
def _forward(x: Tensor, w: Tensor, bias: Tensor | None, last: bool, *geometry: Any) -> Tensor:
    return _run(gpurt.conv3d, x, w, bias, last, geometry)


@_forward.fake
def _result(x: Tensor, w: Tensor, bias: Tensor | None, last: bool, *geometry: Any) -> Tensor:
    (stride, before, after, dilation, _, _), sizes, taps = geometry, x.shape, w.shape
    shape = [sizes[0], taps[0]]
    for axis in (0, 1, 2):
        positions = before[axis] + sizes[2 + axis] + after[axis] - dilation[axis] * (taps[2 + axis] - 1)
        shape.append((positions - 1) // stride[axis] + 1 if positions > 0 else 0)
    return empty(x, shape, last)


@operation(
    "conv3d_backward_data",
    f"(Tensor dy, Tensor w, Tensor? bias, SymInt[] x_shape, bool channels_last, {_GEOMETRY}) -> Tensor",
)
def _backward_data(dy: Tensor, w: Tensor, bias: Tensor | None, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    return _run(functools.partial(gpurt.conv3d_backward_data, bias=bias), dy, w, tuple(shape), last, geometry)


@operation(
    "conv3d_backward_weight", f"(Tensor x, Tensor dy, SymInt[] w_shape, bool channels_last, {_GEOMETRY}) -> Tensor"
)
def _backward_weight(x: Tensor, dy: Tensor, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    return _run(gpurt.conv3d_backward_weight, x, dy, tuple(shape), last, geometry)


@operation("conv3d_backward_bias", "(Tensor dy, ScalarType dtype) -> Tensor")
def _backward_bias(dy: Tensor, dtype: torch.dtype) -> Tensor:
    bias_gradient(dy, out=[out := dy.new_empty(dy.shape[1], dtype=dtype)])
    return out


_backward_data.fake(lambda dy, w, bias, shape, last, *geometry: empty(dy, shape, last))
_backward_weight.fake(lambda x, dy, shape, last, *geometry: empty(x, shape, last))
_backward_bias.fake(lambda dy, dtype: dy.new_empty(dy.shape[1], dtype=dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.geometry = inputs[-len(_GEOMETRY.split(",")) :]
    ctx.bias_type = inputs[2].dtype if isinstance(inputs[2], Tensor) else None
    ctx.save_for_backward(*inputs[:2])


def _derivative(by: str, geometry: Sequence[Any], x: Tensor, w: Tensor, dy: Tensor) -> Any:
    """The derivative of sum(conv3d(x, w) * dy) by one operand, of which only the shape and layout are used."""
    if by == "x":
        return _backward_data(dy, w, None, x.shape, has_channels_last(x), *geometry)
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
_differentiate(_backward_data, ("dy", "w"), "x")
_differentiate(_backward_weight, ("x", "dy"), "w")
_backward_bias.differentiate(_save_for_spreading, _spread)
