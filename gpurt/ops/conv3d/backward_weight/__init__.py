"""The gradient of a convolution's weights."""

from collections.abc import Sequence

from gpurt.dispatch import Op
from gpurt.dtypes import DTypeLike
from gpurt.operands import Operand
from gpurt.ops.conv3d import examples, gradients
from gpurt.ops.conv3d.backward_weight.hopper import HOPPER
from gpurt.ops.conv3d.backward_weight.naive import NAIVE
from gpurt.ops.conv3d.backward_weight.portable import PORTABLE
from gpurt.ops.conv3d.backward_weight.reference import NUMPY, prepare
from gpurt.ops.conv3d.geometry import Padding
from gpurt.runtime import Array, StreamLike

CONV3D_BACKWARD_WEIGHT = Op(
    gradients.WEIGHT,
    gradients.describe_weight,
    [NUMPY, HOPPER, PORTABLE, NAIVE],
    examples.of_gradient(prepare, of_weights=True),
    varying="x dy out",
    fixed="w_shape stride padding dilation groups padding_mode layout precision out_dtype impl",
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
    """The gradient of ``w``, given ``dy``, the gradient of ``conv3d(x, w)`` with the same options.

    It is summed in float32 and in a fixed order, so the same plan gives the same bits every time. The result has the
    shape ``w_shape``, ``x``'s memory order, and ``x``'s type unless ``out_dtype`` is given. Errors are ``conv3d``'s.
    """
    fixed = w_shape, stride, padding, dilation, groups, padding_mode, layout, precision, out_dtype, impl
    result: Array = CONV3D_BACKWARD_WEIGHT.call((x, dy, out), fixed, stream)
    return result
