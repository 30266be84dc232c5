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
    """``activation(alpha * a @ b + beta * c + bias)``, with the shapes of ``np.matmul``.

    ``bias`` and ``c`` broadcast to the result, and ``out`` may be ``c``. ``activation`` is "relu" or "gelu"
    (its tanh form). The result is an Array, or with an fp8 ``out_dtype`` a Scaled, whose one scale is
    ``out_scale`` or else found as ``quantize`` finds it.

    ``a`` [..., m, k] and ``b`` [..., k, n] have one floating or complex type, or either is fp8 or MXFP4. The result
    [..., m, n] has that type by default, or bfloat16 if both are quantized. Sums are kept in float32 or better, and
    ``precision="tf32"`` permits TF32 for float32. It raises TypeError or ValueError for bad operands, and
    UnsupportedError if ``impl`` cannot serve them.
    """
    return MATMUL.call((a, b, bias, c, out_scale, out, alpha, beta), (activation, out_dtype, precision, impl), stream)


def preferred_blas_library(name: str | None = None) -> str:
    """Set the implementation that ``matmul`` tries first, for the process. Returns the one now in force.

    ``name`` is "blas" or "blaslt", under either vendor's spelling, or "default". Any other raises ValueError.
    """
    if name is not None:
        MATMUL.preferences.state(None if isinstance(name, str) and name.strip().lower() == "default" else name)
    return MATMUL.choices[MATMUL.preferences.current() or BLASLT.name][0]
