"""The gradient of a convolution's weights."""

from __future__ import annotations

from collections.abc import Sequence

from gpurt.dtypes import DTypeLike
from gpurt.ops.conv3d import gradient_examples, gradients
from gpurt.ops.conv3d.backward_weight import naive, portable, reference
from gpurt.ops.conv3d.geometry import Padding
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.hopper import gradient as hopper
from gpurt.ops.dispatch import Op
from gpurt.ops.operands import Operand
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import StreamLike

BACKWARD_WEIGHT: Op[GradientProblem, GradientOperands] = Op(
    gradients.WEIGHT,
    "x dy out w_shape stride padding dilation groups padding_mode layout precision out_dtype impl",
    gradients.describe_weight,
    [reference, hopper, portable, naive],
    aliases={},
    examples=gradient_examples.of(reference.prepare, of_weights=True),
    only_on_request=("naive",),
)


def conv3d_backward_weight(
    x: Operand,
    dy: Operand,
    w_shape: Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "NDHWC",
    precision: str = "highest",
    out_dtype: DTypeLike = None,
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """The gradient of ``w``, given that of ``conv3d(x, w)`` with the same options. It follows ``x``'s memory order.

    It is summed in float32 and in a fixed order, so the same plan gives the same bits every time.
    """
    arrays, options = (
        (x, dy, out),
        (w_shape, stride, padding, dilation, groups, padding_mode, layout, precision, out_dtype, impl),
    )
    result: Array = BACKWARD_WEIGHT._call(arrays, options, stream)
    return result
