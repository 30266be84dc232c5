"""Matmul on any device, with no library, through kernels_src/matmul/portable.cu."""

from typing import NamedTuple

from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.families import portable
from gpurt.families.portable import Tiling
from gpurt.families.structs import Batch, Matrix
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.libraries.gemm import Arguments, Gemm, Layout
from gpurt.operands import CHUNK_BYTES, FLOATS
from gpurt.ops.matmul import epilogue
from gpurt.ops.matmul.engine import Engine
from gpurt.ops.matmul.problem import MatmulProblem
from gpurt.runtime import Device, Queue, View, elementwise, launch

_FEW_ROWS = 64


class _Arguments(NamedTuple):
    a: Batch
    b: Batch
    out: Batch
    batch: int
    m: int
    n: int
    k: int
    alpha: float


def _variant(shape: Tiling, dtype: DType, out_type: DType, a_major: str, b_major: str, tf32: bool) -> Variant:
    variant = Variant("matmul/portable.cu", "matmul", _Arguments).also(in_=dtype, out=out_type)
    shared = shape.shared_bytes(dtype, out_type)
    return variant.also(a_major=a_major, b_major=b_major, tf32=tf32, shared_bytes=shared, tiling=shape.define())


def _tilings(device: Device, gemm: Gemm) -> list[Tiling]:
    wide = portable.fills_wide_tiles(device.info, gemm.batch * gemm.m, gemm.n)
    return portable.candidates(device.info, gemm.a.dtype, gemm.tf32, gemm.m <= _FEW_ROWS, chunked=True, wide=wide)


def _batch(array: View, layout: Layout, transposed: bool = False) -> Batch:
    strides = (layout.leading, 1) if layout.row_major != transposed else (1, layout.leading)
    return Batch(Matrix(array, *strides), layout.batch_stride)


class _Portable(Engine):
    NAME = "portable"

    def limitation(self, problem: MatmulProblem) -> str | None:
        return None if problem.dtype in FLOATS else f"takes real types of up to 32 bits, not {problem.dtype}"

    def methods(self, device: Device, gemm: Gemm, every: bool) -> dict[str, str]:
        return {each.define(): each.describe(device.info, gemm.a.dtype, gemm.tf32) for each in _tilings(device, gemm)}

    def multiply(self, method: str | None, gemm: Gemm, given: Arguments[View], stream: Queue) -> bool:
        device, a, b, types = stream.device, gemm.a, gemm.b, (gemm.a.dtype, gemm.d.dtype)
        if not (gemm.is_plain and set(types) <= set(FLOATS) and a.alignment == b.alignment == CHUNK_BYTES):
            return False
        shapes = _tilings(device, gemm)
        shape = next((each for each in shapes if each.define() == method), shapes[0])
        variant = _variant(shape, *types, "k" if a.row_major else "mn", "mn" if b.row_major else "k", gemm.tf32)
        batches = _batch(given.a, a), _batch(given.b, b, transposed=True), _batch(given.d, gemm.d)
        arguments = _Arguments(*batches, gemm.batch, gemm.m, gemm.n, gemm.k, given.alpha)
        blocks = elementwise.grid(device, gemm.batch * ceil_div(gemm.m, shape.rows) * ceil_div(gemm.n, shape.columns))
        launch(stream, variant, blocks, shape.threads(device.info), arguments, shape.shared_bytes(*types))
        return True

    def default_variants(self, target: Target) -> list[Variant]:
        def variant(dtype: DType, b_major: str, few_rows: bool = False, wide: bool = False) -> Variant:
            shape = portable.candidates(target, dtype, False, few_rows, chunked=True, wide=wide)[0]
            return _variant(shape, dtype, dtype, "k", b_major, False)

        tall = (variant(dtype, major, wide=wide) for dtype in FLOATS for major in ("k", "mn") for wide in (False, True))
        short = (variant(dtype, "k", few_rows=True) for dtype in FLOATS)
        return [*tall, *short, *epilogue.default_variants()]


PORTABLE = _Portable().implementation()
