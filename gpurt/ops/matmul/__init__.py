"""The ordinary matrix product, through the vendor's libraries or our own kernel."""

from __future__ import annotations

from typing import Any

from gpurt.dtypes import DTypeLike
from gpurt.ops.dispatch import Op
from gpurt.ops.matmul import libraries, portable, reference
from gpurt.ops.matmul.examples import EXAMPLES
from gpurt.ops.matmul.problem import MatmulOperands, MatmulProblem, describe
from gpurt.ops.operands import Operand
from gpurt.ops.preferences import Preference
from gpurt.ops.scaled import Scaled
from gpurt.runtime.streams import StreamLike

MATMUL: Op[MatmulProblem, MatmulOperands] = Op(
    "matmul",
    "a b bias c out_scale out activation alpha beta out_dtype precision impl",
    describe,
    [reference, libraries.BLASLT, libraries.BLAS, portable.PORTABLE],
    aliases={f"{vendor}{name}": (name,) for name in ("blas", "blaslt") for vendor in ("cu", "hip")},
    examples=EXAMPLES,
)


def matmul(
    a: Operand | Scaled,
    b: Operand | Scaled,
    *,
    bias: Operand | None = None,
    activation: str | None = None,
    c: Operand | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    out_dtype: DTypeLike = None,
    out_scale: Operand | float | None = None,
    precision: str = "highest",
    out: Operand | Scaled | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Any:
    """``activation(alpha * a @ b + beta * c + bias)``, with the shapes of ``np.matmul``.

    ``bias`` and ``c`` broadcast to the result, and ``out`` may be ``c``. ``activation`` is "relu" or "gelu"
    (its tanh form). The result is an Array, or with an fp8 ``out_dtype`` a Scaled, whose one scale is
    ``out_scale`` or else found as ``quantize`` finds it.

    Sums are kept in float32 or better. ``precision="tf32"`` permits TF32 for float32 operands.
    """
    arrays, options = (a, b, bias, c, out_scale, out), (activation, alpha, beta, out_dtype, precision, impl)
    return MATMUL._call(arrays, options, stream)


def preferred_blas_library(name: str | None = None) -> str:
    """Set the implementation that ``matmul`` tries first, for the process. Returns the one now in force.

    ``name`` is "blas" or "blaslt", under either vendor's spelling, or "default".
    """
    if name is not None:
        Preference(
            MATMUL._preferences, None if isinstance(name, str) and name.strip().lower() == "default" else name
        )._state()
    return MATMUL.choices[MATMUL._preferences.current() or libraries.BLASLT.NAME][0]
