"""One description of a batch of products, for every library and for our own kernel."""

from __future__ import annotations

import struct
from typing import NamedTuple

from gpurt import dtypes
from gpurt.dtypes import DType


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
    def sum_type(self) -> DType:
        return sum_type(self.a.dtype)

    @property
    def compute_type(self) -> str:
        if self.sum_type.name in ("float64", "complex128"):
            return "COMPUTE_64F"
        return "COMPUTE_32F_FAST_TF32" if self.tf32 else "COMPUTE_32F"

    def scalar(self, value: complex) -> bytes:
        """alpha or beta, as the libraries read it. A real type ignores the second number."""
        return struct.pack("2d" if self.compute_type == "COMPUTE_64F" else "2f", value.real, value.imag)


class Arguments(NamedTuple):
    """The addresses and scalars of one call."""

    alpha: complex
    beta: complex
    d: int
    a: int
    b: int
    c: int = 0
    bias: int = 0
    a_scale: int = 0
    b_scale: int = 0
    d_scale: int = 0
    scalars: int = 0  # alpha, and 16 bytes later beta, if they are on the device


def sum_type(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else dtypes.FLOAT32
