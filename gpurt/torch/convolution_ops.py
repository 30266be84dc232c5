"""The custom ops of conv3d and its gradients, on tensors that are indexed NCDHW."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gpurt
from gpurt.ops.conv3d.bias_gradient import bias_gradient
from gpurt.torch import calls
from gpurt.torch.layouts import empty, has_channels_last
from gpurt.torch.operations import Operation, operation

_GEOMETRY = "int[] stride, int[] before, int[] after, int[] dilation, int groups, str padding_mode"


class Geometry(NamedTuple):
    stride: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    dilation: Sequence[int]
    groups: int
    padding_mode: str = "zeros"

    def options(self, like: Tensor) -> dict[str, Any]:
        tf32 = like.dtype is torch.float32 and like.is_cuda and allows_tf32()
        return {
            "stride": tuple(self.stride),
            "padding": tuple(zip(self.before, self.after, strict=True)),
            "dilation": tuple(self.dilation),
            "groups": self.groups,
            "padding_mode": self.padding_mode,
            "layout": "NCDHW",
            "precision": "tf32" if tf32 else "highest",
        }


def allows_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


@operation("conv3d", f"(Tensor x, Tensor w, Tensor? bias, bool channels_last, {_GEOMETRY}) -> Tensor")
def forward(x: Tensor, w: Tensor, bias: Tensor | None, channels_last: bool, *geometry: Any) -> Tensor:
    out = _forward_result(x, w, bias, channels_last, *geometry)
    return calls.run(gpurt.conv3d, x.device, x, w, bias, out=out, **Geometry(*geometry).options(x))


@forward.fake
def _forward_result(x: Tensor, w: Tensor, bias: Tensor | None, channels_last: bool, *geometry: Any) -> Tensor:
    axes = zip(x.shape[2:], w.shape[2:], *geometry[:4], strict=True)
    sizes = [
        (before + size + after - gap * (taps - 1) - 1) // step + 1 for size, taps, step, before, after, gap in axes
    ]
    return empty(x, [x.shape[0], w.shape[0], *(size if size > 0 else 0 for size in sizes)], channels_last)


@operation(
    "conv3d_backward_data",
    f"(Tensor dy, Tensor w, Tensor? bias, SymInt[] x_shape, bool channels_last, {_GEOMETRY}) -> Tensor",
)
def backward_data(dy: Tensor, w: Tensor, bias: Tensor | None, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    out, options = empty(dy, shape, last), Geometry(*geometry).options(dy)
    return calls.run(gpurt.conv3d_backward_data, dy.device, dy, w, tuple(shape), bias=bias, out=out, **options)


@backward_data.fake
def _data_result(dy: Tensor, w: Tensor, bias: Tensor | None, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    return empty(dy, shape, last)


@operation(
    "conv3d_backward_weight", f"(Tensor x, Tensor dy, SymInt[] w_shape, bool channels_last, {_GEOMETRY}) -> Tensor"
)
def _backward_weight(x: Tensor, dy: Tensor, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    out, options = empty(x, shape, last), Geometry(*geometry).options(x)
    return calls.run(gpurt.conv3d_backward_weight, x.device, x, dy, tuple(shape), out=out, **options)


@_backward_weight.fake
def _weight_result(x: Tensor, dy: Tensor, shape: list[int], last: bool, *geometry: Any) -> Tensor:
    return empty(x, shape, last)


@operation("conv3d_backward_bias")
def _backward_bias(dy: Tensor, dtype: torch.dtype) -> Tensor:
    return calls.run(bias_gradient, dy.device, dy, out=[_bias_result(dy, dtype)])[0]


@_backward_bias.fake
def _bias_result(dy: Tensor, dtype: torch.dtype) -> Tensor:
    return dy.new_empty(dy.shape[1], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.geometry = inputs[-len(Geometry._fields) :]
    ctx.bias_type = inputs[2].dtype if isinstance(inputs[2], Tensor) else None
    ctx.save_for_backward(*inputs[:2])


def _derivative(by: str, geometry: Sequence[Any], x: Tensor, w: Tensor, dy: Tensor) -> Any:
    """Of sum(conv3d(x, w) * dy). The operand that it is taken by gives only its shape and layout."""
    if by == "x":
        return backward_data(dy, w, None, x.shape, has_channels_last(x), *geometry)
    if by == "w":
        return _backward_weight(x, dy, w.shape, has_channels_last(w), *geometry)
    return forward(x, w, None, has_channels_last(dy), *geometry)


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


_differentiate(forward, ("x", "w"), "dy")
_differentiate(backward_data, ("dy", "w"), "x")
_differentiate(_backward_weight, ("x", "dy"), "w")
_backward_bias.differentiate(_save_for_spreading, _spread)
