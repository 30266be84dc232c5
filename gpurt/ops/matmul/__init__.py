"""The ordinary matrix product, through the vendor's libraries or our own kernel."""

from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from gpurt.dispatch import Op
from gpurt.dtypes import DTypeLike
from gpurt.operands import Operand, Scaled
from gpurt.ops.matmul import weights
from gpurt.ops.matmul.examples import EXAMPLES
from gpurt.ops.matmul.libraries import BLAS, BLASLT
from gpurt.ops.matmul.portable import PORTABLE
from gpurt.ops.matmul.problem import describe
from gpurt.ops.matmul.reference import NUMPY
from gpurt.runtime import Array, StreamLike

MATMUL = Op(
    "matmul",
    describe,
    [NUMPY, weights.HOPPER, BLASLT, BLAS, weights.added_to(PORTABLE)],
    EXAMPLES,
    varying="a b bias c out_scale out alpha beta",
    fixed="activation out_dtype precision impl",
    aliases={f"{vendor}{name}": (name,) for name in ("blas", "blaslt") for vendor in ("cu", "hip")},
)


_Wide: TypeAlias = Literal["bfloat16", "float16", "float32", "float64", "complex64", "complex128"]


class _Options(TypedDict, total=False):
    bias: Operand | None
    activation: str | None
    c: Operand | None
    alpha: complex
    beta: complex
    out_scale: Operand | float | None
    precision: str
    stream: StreamLike
    impl: str | None


@overload
def matmul(
    a: Operand | Scaled,
    b: Operand | Scaled,
    *,
    out_dtype: _Wide | None = None,
    out: None = None,
    **options: Unpack[_Options],
) -> Array: ...
@overload
def matmul(
    a: Operand | Scaled,
    b: Operand | Scaled,
    *,
    out_dtype: DTypeLike = None,
    out: Operand | Scaled | None = None,
    **options: Unpack[_Options],
) -> Array | Scaled: ...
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
    """Compute ``activation(alpha * a @ b + beta * c + bias)``, with the shapes of ``np.matmul``.

    ``a`` [..., m, k] and ``b`` [..., k, n] share a type: bfloat16, float16, float32, float64, complex64 or complex128.
    Either or both may instead be fp8 or MXFP4, beside one of the first three. Sums are kept in float32 or better.

    - ``bias`` and ``c`` broadcast to the result. ``c`` is read only if ``beta`` is not 0, and ``out`` may be ``c``.
    - ``activation`` is "relu" or "gelu" (its tanh form).
    - ``out_dtype`` defaults to the type of the operand that is not quantized, or to bfloat16 if both are.
    - ``precision="tf32"`` permits TF32 for float32 operands.

    The result is an Array [..., m, n]. With an fp8 ``out_dtype`` it is a Scaled, whose one scale is ``out_scale``, or
    else is found as ``quantize`` finds it. It raises TypeError or ValueError for bad arguments, and UnsupportedError if
    ``impl`` cannot serve them.
    """
    return MATMUL.call((a, b, bias, c, out_scale, out, alpha, beta), (activation, out_dtype, precision, impl), stream)


def preferred_blas_library(name: str | None = None) -> str:
    """Set the implementation that ``matmul`` tries first in this process, and return the preference now in force.

    ``name`` is "blas" or "blaslt", which may be spelt with "cu" or "hip" in front, or another implementation of
    ``matmul``. "default" withdraws the preference, and None changes nothing. With no preference the result is "blaslt".
    It raises ValueError for an unknown name.
    """
    if name is not None:
        MATMUL.preferences.state(None if isinstance(name, str) and name.strip().lower() == "default" else name)
    return MATMUL.choices[MATMUL.preferences.current() or BLASLT.name][0]
