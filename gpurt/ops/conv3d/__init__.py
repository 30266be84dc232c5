"""Convolution in three dimensions."""

from collections.abc import Sequence

from gpurt.dispatch import Op
from gpurt.operands import Operand
from gpurt.ops.conv3d.examples import EXAMPLES
from gpurt.ops.conv3d.geometry import Padding
from gpurt.ops.conv3d.hopper.forward import HOPPER
from gpurt.ops.conv3d.naive import NAIVE
from gpurt.ops.conv3d.portable import PORTABLE
from gpurt.ops.conv3d.problem import describe
from gpurt.ops.conv3d.reference import NUMPY
from gpurt.runtime import Array, StreamLike

CONV3D = Op(
    "conv3d",
    describe,
    [NUMPY, HOPPER, PORTABLE, NAIVE],
    EXAMPLES,
    varying="x residual out",
    fixed="w bias stride padding dilation groups padding_mode layout precision activation impl",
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
    [K, C / groups, Z, Y, X]. ``bias`` is [K], and ``residual`` has the result's shape. ``padding`` is an integer, three
    integers or (before, after) pairs, "same" or "valid", and ``padding_mode`` is "zeros" or "replicate".

    ``x``, ``w`` and ``residual`` are all bfloat16, float16 or float32. The result has K channels, and ``x``'s type and
    memory order. It raises TypeError or ValueError for bad operands, and UnsupportedError if ``impl`` cannot serve.
    """
    fixed = w, bias, stride, padding, dilation, groups, padding_mode, layout, precision, activation, impl
    result: Array = CONV3D.call((x, residual, out), fixed, stream)
    return result
