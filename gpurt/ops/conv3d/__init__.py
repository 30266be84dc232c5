"""Convolution in three dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from gpurt.ops.conv3d import naive, portable, reference
from gpurt.ops.conv3d.examples import EXAMPLES
from gpurt.ops.conv3d.geometry import Padding
from gpurt.ops.conv3d.hopper import forward as hopper
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem, describe
from gpurt.ops.dispatch import Op
from gpurt.ops.operands import Operand
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import StreamLike

CONV3D: Op[ConvProblem, ConvOperands] = Op(
    "conv3d",
    "x w bias residual out stride padding dilation groups padding_mode layout precision activation impl",
    describe,
    [reference, hopper, portable, naive],
    aliases={},
    examples=EXAMPLES,
    only_on_request=("naive",),
)


def conv3d(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "NDHWC",
    activation: str | None = None,
    residual: Operand | None = None,
    precision: str = "highest",
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """``activation(convolution + bias + residual)``, where the filter is not flipped.

    ``layout`` names the axes: "NDHWC" with ``w`` [K, Z, Y, X, C / groups], or "NCDHW" with ``w``
    [K, C / groups, Z, Y, X]. The result follows ``x``'s memory order. ``padding`` is an integer, three integers
    or (before, after) pairs, "same" or "valid", and ``padding_mode`` is "zeros" or "replicate".
    """
    arrays, options = (
        (x, w, bias, residual, out),
        (stride, padding, dilation, groups, padding_mode, layout, precision, activation, impl),
    )
    result: Array = CONV3D._call(arrays, options, stream)
    return result
