"""Root-mean-square normalisation, fused with what follows it."""

import functools

from gpurt.dispatch import Op
from gpurt.dtypes import DTypeLike
from gpurt.families.norms.problem import describe_backward
from gpurt.families.norms.reference import NUMPY
from gpurt.layout import as_int
from gpurt.operands import Operand
from gpurt.operands.activations import Activation
from gpurt.ops.rms_norm.examples import EXAMPLES
from gpurt.ops.rms_norm.portable import PORTABLE, PORTABLE_BACKWARD
from gpurt.ops.rms_norm.problem import describe
from gpurt.runtime import Array, StreamLike

RMS_NORM = Op(
    "rms_norm",
    describe,
    [NUMPY, PORTABLE],
    EXAMPLES,
    varying="x weight bias scale shift out",
    fixed="axis eps activation out_dtype keeps_statistics impl",
)
BACKWARD = Op(  # Only gpurt.torch calls it.
    "rms_norm_backward",
    functools.partial(describe_backward, describe),
    [NUMPY, PORTABLE_BACKWARD],
    EXAMPLES,
    varying="dy statistics x weight bias out",
    fixed="axis eps activation impl",
    leader=RMS_NORM,
)


def rms_norm(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-6,
    axis: int = -1,
    activation: Activation = None,
    scale: Operand | None = None,
    shift: Operand | None = None,
    out_dtype: DTypeLike = None,
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """Compute ``activation((x / sqrt(mean(x², axis) + eps) * weight + bias) * scale + shift)``.

    Each operand is bfloat16, float16 or float32. The arithmetic is in float32, and is rounded once.

    - ``weight`` and ``bias`` are [C], where C is the extent of ``x`` along ``axis``.
    - ``scale`` and ``shift`` have ``x``'s axes, with C along ``axis``. Each of their other extents divides ``x``'s, and
      is enlarged by nearest neighbour.
    - ``activation`` is "relu", "gelu" (its tanh form), "silu", "leaky_relu" or ("leaky_relu", slope).

    The result has ``x``'s shape and memory order, and its type unless ``out_dtype`` is given. ``out`` may be ``x``. It
    raises TypeError or ValueError for bad arguments, and UnsupportedError if ``impl`` cannot serve them.
    """
    options = as_int(axis, "rms_norm: axis"), eps, activation, out_dtype, False, impl
    result: Array = RMS_NORM.call((x, weight, bias, scale, shift, out), options, stream)
    return result
