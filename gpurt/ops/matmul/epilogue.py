"""The kernels that do what an engine cannot fuse into its product."""

import struct
from typing import NamedTuple, cast

from gpurt import dtypes, symbols
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.ops.matmul.batches import Result
from gpurt.ops.matmul.problem import MatmulProblem
from gpurt.runtime import Queue, View, elementwise, launch, views
from gpurt.runtime.arrays.elementwise import Shape, Strided


class _EpilogueArguments(NamedTuple):
    shape: Shape
    out: Strided
    acc: Strided
    a_scale: Strided
    b_scale: Strided
    c: Strided
    bias: Strided
    alpha_beta: bytes  # in the accumulator's type


class _ScalarsArguments(NamedTuple):
    out: View
    first: View | None
    second: View | None
    divisor: View | None
    alpha: float
    beta: float


_EPILOGUE = Variant("matmul/epilogue.cu", "epilogue", _EpilogueArguments)
_SCALARS = Variant("matmul/scalars.cu", "scalars", _ScalarsArguments)
_PAIRS = {"float32": "2f", "float64": "2d", "complex64": "4f", "complex128": "4d"}


def default_variants() -> list[Variant]:
    narrow = dtypes.BFLOAT16
    common = _EPILOGUE.also(sum=dtypes.FLOAT32, out=narrow, addend=narrow, bias=narrow, activation="none")
    return [_SCALARS, *elementwise.specialisations(common, 4)]


def apply(
    problem: MatmulProblem, result: Result, acc: View, scales: list[View | None], alpha: complex, stream: Queue
) -> None:
    """out = activation(alpha * a's scale * b's scale * acc + beta * c + bias)."""
    out, c, bias = result
    types = {"sum": acc.dtype, "out": out.dtype, "addend": (c or out).dtype, "bias": (bias or out).dtype}
    variant = _EPILOGUE.also(**types, activation=problem.activation or "none")
    stream.note("a second kernel finishes the result")
    alpha_beta = symbols.apply(_pack, acc.dtype, alpha, problem.beta)
    elementwise.launch(stream, variant, [out, acc, *scales, c, bias], alpha_beta)


def _pack(dtype: DType, alpha: complex, beta: complex) -> bytes:
    parts = (alpha.real, alpha.imag, beta.real, beta.imag) if dtype.kind == "c" else (alpha, beta)
    return struct.pack(_PAIRS[dtype.name], *parts)


def scalars(alpha: complex, beta: complex, a: View | None, b: View | None, divisor: View | None, stream: Queue) -> View:
    """Scratch that holds alpha * a * b / divisor, and 16 bytes later beta. All are real."""
    out = views.new(stream, (8,), dtypes.FLOAT32)
    launch(stream, _SCALARS, 1, 1, _ScalarsArguments(out, a, b, divisor, cast(float, alpha), cast(float, beta)))
    return out
