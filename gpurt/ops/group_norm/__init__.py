"""Group normalisation, fused with what follows it."""

import functools

from gpurt.dispatch import Op
from gpurt.dtypes import DTypeLike
from gpurt.families.norms.problem import describe_backward
from gpurt.families.norms.reference import NUMPY
from gpurt.layout import as_int
from gpurt.operands import Operand
from gpurt.operands.activations import Activation
from gpurt.ops.group_norm.examples import EXAMPLES
from gpurt.ops.group_norm.portable import PORTABLE, PORTABLE_BACKWARD
from gpurt.ops.group_norm.problem import describe
from gpurt.runtime import Array, StreamLike

GROUP_NORM = Op(
    "group_norm",
    describe,
    [NUMPY, PORTABLE],
    EXAMPLES,
    varying="x weight bias scale shift out",
    fixed="groups eps activation out_dtype keeps_statistics layout impl",
)
BACKWARD = Op(  # Only gpurt.torch calls it.
    "group_norm_backward",
    functools.partial(describe_backward, describe),
    [NUMPY, PORTABLE_BACKWARD],
    EXAMPLES,
    varying="dy statistics x weight bias out",
    fixed="groups eps activation layout impl",
    leader=GROUP_NORM,
)


def group_norm(
    x: Operand,
    groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
    activation: Activation = None,
    layout: str = "NDHWC",
    scale: Operand | None = None,
    shift: Operand | None = None,
    out_dtype: DTypeLike = None,
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """Compute ``activation((normalised * weight + bias) * scale + shift)`` in float32, and round it once.

    Each sample's channels are split into ``groups`` adjacent sets, and each set is normalised to a mean of 0 and a
    variance of 1. With a group for each channel it is instance norm. Each operand is bfloat16, float16 or float32.

    - ``layout`` names the axes of ``x``: "NDHWC", "NCDHW", "NHWC", "NCHW", "NWC", "NCW" or "NC".
    - ``weight`` and ``bias`` are [C].
    - ``scale`` and ``shift`` have ``x``'s axes and channels. Each of their other extents divides ``x``'s, and is
      enlarged by nearest neighbour.
    - ``activation`` is "relu", "gelu" (its tanh form), "silu", "leaky_relu" or ("leaky_relu", slope).

    The result has ``x``'s shape and memory order, and its type unless ``out_dtype`` is given. ``out`` may be ``x``. It
    raises TypeError or ValueError for bad arguments, and UnsupportedError if ``impl`` cannot serve them.
    """
    options = as_int(groups, "group_norm: groups"), eps, activation, out_dtype, False, layout, impl
    result: Array = GROUP_NORM.call((x, weight, bias, scale, shift, out), options, stream)
    return result
