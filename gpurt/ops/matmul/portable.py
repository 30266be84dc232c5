"""Matmul on any device, with no library, through kernels_src/matmul/portable.cu."""

from __future__ import annotations

import functools

from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.libraries.gemm import Arguments, Gemm, Layout
from gpurt.ops import matrices, tiling
from gpurt.ops.matmul import steps
from gpurt.ops.matmul.engine import Engine
from gpurt.ops.matmul.problem import MatmulProblem
from gpurt.ops.matmul.steps import Method
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import FLOATS
from gpurt.ops.tiling import Tiling
from gpurt.runtime import elementwise, kernels
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.devices import Device
from gpurt.runtime.streams import Stream

_FEW_ROWS = 64


def _variant(shape: Tiling, dtype: DType, out_type: DType, a_major: str, b_major: str, tf32: bool) -> Variant:
    types = {"in": dtype.in_kernels, "out": out_type.in_kernels, "a_major": a_major, "b_major": b_major}
    sizes = {"tf32": int(tf32), "shared_bytes": shape.shared_bytes(dtype, out_type)}
    return Variant.of("matmul/portable.cu", "matmul", **types, **sizes, tiling=shape.define())


class _Portable(Engine):
    NAME = "portable"

    def limitation(self, problem: MatmulProblem) -> str | None:
        return None if problem.dtype in FLOATS else f"takes real types of up to 32 bits, not {problem.dtype}"

    def methods(self, device: Device, gemm: Gemm, every: bool) -> list[Method]:
        info, dtype = device.info, gemm.a.dtype
        aligned = min(gemm.a.alignment, gemm.b.alignment) == CHUNK_BYTES
        if not (gemm.is_plain and aligned and dtype in FLOATS and gemm.d.dtype in FLOATS):
            return []
        shapes = tiling.candidates(info, dtype, gemm.tf32, gemm.m <= _FEW_ROWS, chunked=True)
        return [
            Method(shape.define(), shape.describe(info, dtype, gemm.tf32), functools.partial(_run, gemm, shape))
            for shape in shapes
        ]

    def default_variants(self, target: Target) -> list[Variant]:
        own = [
            _variant(tiling.choose(target, dtype, False, few_rows, True), dtype, dtype, "k", major, False)
            for dtype in FLOATS
            for major, few_rows in (("k", True), ("k", False), ("mn", False))
        ]
        return [*own, *steps.default_variants()]


def _pack(address: int, layout: Layout, transposed: bool = False) -> bytes:
    strides = (layout.leading, 1) if layout.row_major != transposed else (1, layout.leading)
    return matrices.BATCH.pack(address, *strides, layout.batch_stride)


def _run(gemm: Gemm, shape: Tiling, arguments: Arguments, reads: list[Buffer], out: Buffer, stream: Stream) -> None:
    device, types = stream.device, (gemm.a.dtype, gemm.d.dtype)
    a_major = "k" if gemm.a.row_major else "mn"
    b_major = "mn" if gemm.b.row_major else "k"
    kernel = kernels.own(device, _variant(shape, *types, a_major, b_major, gemm.tf32))
    stacks = _pack(arguments.a, gemm.a), _pack(arguments.b, gemm.b, transposed=True), _pack(arguments.d, gemm.d)
    values = (*stacks, gemm.batch, gemm.m, gemm.n, gemm.k, arguments.alpha)
    blocks = elementwise.grid(device, gemm.batch * ceil_div(gemm.m, shape.rows) * ceil_div(gemm.n, shape.columns))
    kernel._submit(stream, blocks, shape.threads(device.info), shape.shared_bytes(*types), values, reads, [out])


PORTABLE = _Portable()
