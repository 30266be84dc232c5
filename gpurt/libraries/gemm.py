"""One description of a batch of products, for every library and for our own kernel."""

import struct
from typing import Any, Generic, NamedTuple, TypeVar

from gpurt import dtypes, symbols
from gpurt.dtypes import DType

T = TypeVar("T")

MAX_WORKSPACE_BYTES = 32 << 20


class Layout(NamedTuple):
    """How a batch of matrices lies in memory. Strides are in elements."""

    dtype: DType
    row_major: bool
    leading: int
    batch_stride: int
    alignment: int  # in bytes, up to 16, of the address and of both strides


class Gemm(NamedTuple):
    """d [m, n] = activation(alpha * a [m, k] @ b [k, n] + beta * c + bias [n]). c and d are row-major.

    The libraries are column-major, so they compute the transpose: their first operand is b.
    """

    batch: int
    m: int
    n: int
    k: int
    a: Layout
    b: Layout
    d: Layout
    c: Layout | None = None
    bias: DType | None = None
    activation: str | None = None
    scaling: tuple[str | None, ...] = (None, None)  # of fp8 a and b: "tensor", "row", "1x128" or "128x128"
    scales_result: bool = False  # an fp8 d is multiplied by a number on the device
    scalars_on_device: bool = False
    tf32: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it is only alpha * a @ b."""
        return not (self.c or self.bias or self.activation or any(self.scaling) or self.scalars_on_device)

    @property
    def accumulator_type(self) -> DType:
        return accumulator_type(self.a.dtype)

    @property
    def compute_type(self) -> str:
        if self.accumulator_type.name in ("float64", "complex128"):
            return "COMPUTE_64F"
        return "COMPUTE_32F_FAST_TF32" if self.tf32 else "COMPUTE_32F"

    def scalar(self, value: complex) -> bytes:
        """alpha or beta, as the libraries read it. A real type ignores the second number."""
        return symbols.apply(_pack, "2d" if self.compute_type == "COMPUTE_64F" else "2f", value)


class Arguments(NamedTuple, Generic[T]):
    """What one Gemm is given: numbers and arrays, or for a library, packed numbers and addresses."""

    alpha: Any
    beta: Any
    d: T
    a: T
    b: T
    c: T | None = None
    bias: T | None = None
    a_scale: T | None = None
    b_scale: T | None = None
    d_scale: T | None = None
    scalars: T | None = None  # alpha, and 16 bytes later beta, if they are on the device


def _pack(code: str, value: complex) -> bytes:
    return struct.pack(code, value.real, value.imag)


def accumulator_type(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else dtypes.FLOAT32
