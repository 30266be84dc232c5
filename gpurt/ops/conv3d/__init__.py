"""Convolution in three dimensions, and the gradients of its input and its weights."""

from collections.abc import Sequence

from gpurt.dispatch import Op
from gpurt.dtypes import DTypeLike
from gpurt.operands import Operand
from gpurt.operands.activations import Activation
from gpurt.ops.conv3d import cudnn, examples, gradient_problem, naive, portable, portable_weight, problem, upsampling
from gpurt.ops.conv3d.backward_data import by_forward
from gpurt.ops.conv3d.geometry import Padding, PaddingMode
from gpurt.ops.conv3d.hopper import forward, gradient
from gpurt.ops.conv3d.reference import NUMPY
from gpurt.runtime import Array, StreamLike

_OPTIONS = "stride padding dilation groups padding_mode layout precision"

CONV3D = Op(
    "conv3d",
    problem.describe,
    [NUMPY, *map(upsampling.added_to, (forward.HOPPER, cudnn.FORWARD, portable.PORTABLE)), naive.FORWARD],
    examples.EXAMPLES,
    varying="x residual history out",
    fixed=f"w bias {_OPTIONS} activation upsample impl",
)
CONV3D_BACKWARD_DATA = Op(
    gradient_problem.DATA,
    gradient_problem.describe_data,
    [NUMPY, by_forward.HOPPER, cudnn.DATA, by_forward.PORTABLE, naive.DATA],
    examples.of_gradient(of_weights=False),
    varying="dy x_shape out",
    fixed=f"w bias {_OPTIONS} impl",
)
CONV3D_BACKWARD_WEIGHT = Op(
    gradient_problem.WEIGHT,
    gradient_problem.describe_weight,
    [NUMPY, gradient.HOPPER, cudnn.WEIGHT, portable_weight.PORTABLE, naive.WEIGHT],
    examples.of_gradient(of_weights=True),
    varying="x dy out",
    fixed=f"w_shape {_OPTIONS} out_dtype impl",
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
    padding_mode: PaddingMode = "zeros",
    layout: str = "NDHWC",
    activation: Activation = None,
    residual: Operand | None = None,
    history: Operand | None = None,
    upsample: int | Sequence[int] = 1,
    precision: str = "highest",
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """Compute ``activation(convolution + bias + residual)`` in 3-D. As in PyTorch, the filter is not flipped.

    ``layout`` names the axes. With "NDHWC", ``x`` is [N, D, H, W, C] and ``w`` is [K, Z, Y, X, C / groups]. With
    "NCDHW", ``x`` is [N, C, D, H, W] and ``w`` is [K, C / groups, Z, Y, X]. ``bias`` is [K], and ``residual`` has the
    result's shape. The arrays are bfloat16, float16 or float32, and all but ``bias`` share one type.

    - ``stride``, ``dilation`` and ``upsample`` are one integer or three.
    - ``padding`` is an integer, three integers or (before, after) pairs, "same" or "valid".
    - ``padding_mode`` is "zeros", "replicate" or "reflect", or one of them for each axis.
    - ``activation`` is "relu", "gelu" (its tanh form), "silu", "leaky_relu" or ("leaky_relu", slope).
    - ``upsample`` first enlarges ``x`` by nearest neighbour.
    - ``history`` holds frames, at that enlarged size, that come before ``x`` in depth. The padding surrounds both.
    - ``precision="tf32"`` permits TF32 for float32 operands.

    The result has K channels, and ``x``'s type and memory order. ``out`` may be ``residual``. It raises TypeError or
    ValueError for bad arguments, and UnsupportedError if ``impl`` cannot serve them.
    """
    fixed = w, bias, stride, padding, dilation, groups, padding_mode, layout, precision, activation, upsample, impl
    result: Array = CONV3D.call((x, residual, history, out), fixed, stream)
    return result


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
    padding_mode: PaddingMode = "zeros",
    layout: str = "NDHWC",
    precision: str = "highest",
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """Return the gradient of ``x``, given ``dy``, the gradient of ``conv3d(x, w)`` with the same options.

    ``dy`` has the shape of that call's result, and ``w``'s type. This is also the transposed convolution of ``dy``, so
    it can add a ``bias`` [C]. The result has the shape ``x_shape``, and ``dy``'s type and memory order. It raises what
    ``conv3d`` does.
    """
    fixed = w, bias, stride, padding, dilation, groups, padding_mode, layout, precision, impl
    result: Array = CONV3D_BACKWARD_DATA.call((dy, x_shape, out), fixed, stream)
    return result


def conv3d_backward_weight(
    x: Operand,
    dy: Operand,
    w_shape: Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str = "NDHWC",
    precision: str = "highest",
    out_dtype: DTypeLike = None,
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """Return the gradient of ``w``, given ``dy``, the gradient of ``conv3d(x, w)`` with the same options.

    ``dy`` has the shape of that call's result, and ``x``'s type. Sums are kept in float32 and in a fixed order, so the
    same plan gives the same bits every time. The result has the shape ``w_shape``, ``x``'s memory order, and ``x``'s
    type unless ``out_dtype`` is given. It raises what ``conv3d`` does.
    """
    fixed = w_shape, stride, padding, dilation, groups, padding_mode, layout, precision, out_dtype, impl
    result: Array = CONV3D_BACKWARD_WEIGHT.call((x, dy, out), fixed, stream)
    return result
