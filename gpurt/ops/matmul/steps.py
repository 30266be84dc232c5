"""The steps of a matmul's script. Each takes its arrays, and then the stream."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.libraries.gemm import Arguments
from gpurt.runtime import elementwise, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.streams import Stream

_SCALARS = Variant.of("matmul/scalars.cu", "scalars")
_PAIRS = {"float32": "2f", "float64": "2d", "complex64": "4f", "complex128": "4d"}


class Method(NamedTuple):
    """One way in which an engine computes one Gemm."""

    name: str
    description: str
    run: Callable[[Arguments, list[Buffer], Buffer, Stream], None]  # given what it reads and what it writes
    workspace_bytes: int = 0


@functools.cache
def _finish_variant(sums: DType, out: DType, addend: DType, bias: DType, activation: str | None) -> Variant:
    types = {"sum": sums, "out": out, "addend": addend, "bias": bias}
    names = {name: dtype.in_kernels for name, dtype in types.items()}
    return Variant.of("matmul/finish.cu", "finish", **names, activation=activation or "none")


def default_variants() -> list[Variant]:
    finishing = _finish_variant(dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.BFLOAT16, dtypes.BFLOAT16, None)
    return [_SCALARS, *elementwise.specialisations(finishing, 4)]


def _address(array: Array | None) -> int:
    return 0 if array is None else array._ptr


def multiply(method: Method, alpha: complex, beta: complex, out: Array, *inputs: Array | None, stream: Stream) -> None:
    """The arrays are those of Arguments, in its order."""
    reads = [array._buffer for array in inputs if array is not None]
    method.run(Arguments(alpha, beta, out._ptr, *map(_address, inputs)), reads, out._buffer, stream)


def finish(
    activation: str | None,
    alpha: complex,
    beta: complex,
    out: Array,
    sums: Array,
    a_scale: Array | None,
    b_scale: Array | None,
    c: Array | None,
    bias: Array | None,
    stream: Stream,
) -> None:
    addend_type, bias_type = (out._type if array is None else array._type for array in (c, bias))
    variant = _finish_variant(sums._type, out._type, addend_type, bias_type, activation)
    parts = (alpha.real, alpha.imag, beta.real, beta.imag) if sums._type.kind == "c" else (alpha, beta)
    elementwise.launch(
        variant, [out, sums, a_scale, b_scale, c, bias], stream, struct.pack(_PAIRS[sums._type.name], *parts)
    )


def scalars(
    alpha: complex,
    beta: complex,
    out: Array,
    first: Array | None,
    second: Array | None,
    divisor: Array | None,
    stream: Stream,
) -> None:
    """out[0] = alpha * first * second / divisor, and out[4] = beta."""
    given = (first, second, divisor)
    reads = [array._buffer for array in given if array is not None]
    values = (out._ptr, *map(_address, given), alpha, beta)
    kernels.own(stream.device, _SCALARS)._submit(stream, 1, 1, 0, values, reads, [out._buffer])
