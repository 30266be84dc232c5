"""The gradient of a convolution's input, which is also transposed convolution."""

from collections.abc import Sequence

from gpurt.dispatch import Op
from gpurt.operands import Operand
from gpurt.ops.conv3d import examples, gradients
from gpurt.ops.conv3d.backward_data.by_forward import HOPPER, PORTABLE
from gpurt.ops.conv3d.backward_data.naive import NAIVE
from gpurt.ops.conv3d.backward_data.reference import NUMPY, prepare
from gpurt.ops.conv3d.geometry import Padding
from gpurt.runtime import Array, StreamLike

CONV3D_BACKWARD_DATA = Op(
    gradients.DATA,
    gradients.describe_data,
    [NUMPY, HOPPER, PORTABLE, NAIVE],
    examples.of_gradient(prepare, of_weights=False),
    varying="dy x_shape out",
    fixed="w bias stride padding dilation groups padding_mode layout precision impl",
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
    """The gradient of ``x``, given ``dy``, the gradient of ``conv3d(x, w)`` with the same options.

    This is also the transposed convolution of ``dy``, so it adds a ``bias``, with an entry for each of x's channels.
    The result has the shape ``x_shape``, and ``dy``'s type and memory order. Types and errors are as in ``conv3d``.
    """
    fixed = w, bias, stride, padding, dilation, groups, padding_mode, layout, precision, impl
    result: Array = CONV3D_BACKWARD_DATA.call((dy, x_shape, out), fixed, stream)
    return result
