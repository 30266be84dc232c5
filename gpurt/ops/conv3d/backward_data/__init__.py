"""The gradient of a convolution's input, which is also transposed convolution."""

from __future__ import annotations

from collections.abc import Sequence

from gpurt.ops.conv3d import gradient_examples, gradients, portable
from gpurt.ops.conv3d.backward_data import naive, reference
from gpurt.ops.conv3d.backward_data.by_forward import ByForward
from gpurt.ops.conv3d.geometry import Padding
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.hopper import forward as hopper
from gpurt.ops.dispatch import Op
from gpurt.ops.operands import Operand
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import StreamLike

BACKWARD_DATA: Op[GradientProblem, GradientOperands] = Op(
    gradients.DATA,
    "dy w bias out x_shape stride padding dilation groups padding_mode layout precision impl",
    gradients.describe_data,
    [reference, ByForward(hopper), ByForward(portable), naive],
    aliases={},
    examples=gradient_examples.of(reference.prepare, of_weights=False),
    only_on_request=("naive",),
)


def conv3d_backward_data(
    dy: Operand,
    w: Operand,
    x_shape: Sequence[int],
    *,
    bias: Operand | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "NDHWC",
    precision: str = "highest",
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """The gradient of ``x``, given that of ``conv3d(x, w)`` with the same options. It follows ``dy``'s memory order.

    This is also the transposed convolution of ``dy``, so it adds a ``bias``, with an entry for each of x's channels.
    """
    arrays, options = (
        (dy, w, bias, out),
        (x_shape, stride, padding, dilation, groups, padding_mode, layout, precision, impl),
    )
    result: Array = BACKWARD_DATA._call(arrays, options, stream)
    return result
