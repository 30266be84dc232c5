"""Ragged dot on Hopper's wgmma and TMA, through kernels_src/ragged_dot/hopper.cu."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.cuda import tensor_map
from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import matrices
from gpurt.ops.ragged_dot.problem import KernelOperands, RaggedOperands, RaggedProblem, type_defines
from gpurt.runtime import kernels, scratch
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "hopper"

_ARCH = "sm_90a"
_TYPES = (dtypes.BFLOAT16, dtypes.FLOAT16)
_THREADS = 384
_COLUMNS = 128  # of a block's tile
_BOX_BYTES, _DEPTH = 128, 64  # the width of every box, and the same in 16-bit elements
_RESULT_BUFFER_BYTES = 8 << 10

_OUTPUT_TAIL, _PROBLEM_TAIL = struct.Struct("ii"), struct.Struct("Qiii4x")


class Tiling(NamedTuple):
    rows: int  # the most in a tile
    stages: int
    cluster: int
    load_rows: int
    band: int = 12

    @property
    def shared_bytes(self) -> int:
        barriers = 1 << 10
        return self.stages * (_COLUMNS + self.rows) * _BOX_BYTES + 4 * _RESULT_BUFFER_BYTES + barriers


_TALL = Tiling(rows=256, stages=4, cluster=2, load_rows=32)
_SHORT = Tiling(rows=64, stages=8, cluster=1, load_rows=16)
_FEW_ROWS = 24  # in the average group


def refusal(problem: RaggedProblem) -> str | None:
    arch = problem.device.info.arch
    if arch != _ARCH:
        return f"needs a Hopper GPU ({_ARCH}), and this is {arch}"
    if problem.dtype not in _TYPES:
        return f"takes bfloat16 and float16, not {problem.dtype}"
    if not problem.k or not problem.groups:
        return "needs k and the number of groups to be at least 1"
    repeats = any(
        extent > 1 and not stride for extent, stride in zip(problem.rhs_shape, problem.rhs_strides, strict=True)
    )
    if not problem.rhs_chunked or repeats:
        return "needs rhs contiguous along k or n, with its address and other strides positive multiples of 16 bytes"
    return None


def _variant(shape: Tiling, dtype: DType, out_type: DType, bias_type: DType | None, major: str) -> Variant:
    types = type_defines(dtype, out_type, bias_type)
    return Variant.of(
        "ragged_dot/hopper.cu",
        "ragged_dot",
        **types,
        rhs_major=major,
        **shape._asdict(),
        shared_bytes=shape.shared_bytes,
    )


def default_variants(target: Target) -> list[Variant]:
    shapes = (_TALL, _SHORT) if target.arch == _ARCH else ()
    return [_variant(shape, dtype, dtype, None, major) for shape in shapes for dtype in _TYPES for major in ("k", "mn")]


def _stride(extent: int, stride: int) -> int:
    """TMA checks even the stride of an axis with one element."""
    return stride if extent > 1 else tensor_map.ALIGNMENT


def _weights_map(problem: RaggedProblem) -> TensorMap:
    groups, k, n = zip(problem.rhs_shape, problem.rhs_strides, strict=True)
    inner, outer = (k, n) if problem.rhs_major == "k" else (n, k)
    return TensorMap(2, (inner[0], outer[0], groups[0]), (_stride(*outer), _stride(*groups)), (_DEPTH, _DEPTH))


def _windows_map(out: Array) -> TensorMap | None:
    """The output as overlapping windows of rows, if TMA can store to it; see hopper/epilogue.cuh."""
    (m, n), stride, size = out.shape, out.strides[0], out.itemsize
    rows = _RESULT_BUFFER_BYTES // (_COLUMNS // 2 * size)
    if m < rows or n * size % tensor_map.ALIGNMENT or not matrices.is_chunked(out, 1):
        return None
    return TensorMap(size, (n, rows, m - rows + 1), (stride, stride), (_BOX_BYTES // size, rows))


class _Runner:
    def __init__(self, problem: RaggedProblem, shape: Tiling) -> None:
        self._problem, self._shape = problem, shape
        self._variant = _variant(shape, problem.dtype, problem.out_type, problem.bias_type, problem.rhs_major)
        self.name = ",".join(map(str, shape))
        self._weights = _weights_map(problem)
        tiles = problem.most_row_tiles(shape.rows) * ceil_div(problem.n, _COLUMNS * shape.cluster)
        self._blocks = shape.cluster * min(problem.device.info.multiprocessors // shape.cluster, tiles)
        self.description = (
            f"wgmma and TMA, tiles of up to {shape.rows} x {_COLUMNS} x {_DEPTH} in {shape.stages} stages, "
            f"{self._blocks} persistent blocks in clusters of {shape.cluster}{problem.lhs_copy_note()}"
        )
        self.workspace_bytes = problem.lhs_copy_bytes()

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        problem, shape, driver = self._problem, self._shape, stream.device._driver
        m, n, k = problem.m, problem.n, problem.k
        kernel = kernels.own(problem.device, self._variant)
        lhs, sizes, reads = KernelOperands.of(problem, operands, stream)
        tickets, counters = scratch.zeroed_counters(stream)

        tokens = TensorMap(2, (k, m, 1), (_stride(m, lhs.strides[0]), _stride(1, 0)), (_DEPTH, shape.load_rows))
        windows = _windows_map(out)
        output = matrices.pack(out) + _OUTPUT_TAIL.pack(n, windows is not None)
        values = (
            tensor_map.encode(driver, tokens, lhs.ptr),
            tensor_map.encode(driver, self._weights, operands.rhs.ptr),
            tensor_map.encode(driver, windows, out.ptr) if windows else bytes(tensor_map.NBYTES),
            sizes + matrices.pack(operands.bias) + output + _PROBLEM_TAIL.pack(tickets, m, n, k),
        )
        kernel._submit(stream, self._blocks, _THREADS, shape.shared_bytes, values, reads, [out._buffer, *counters])


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    shapes = (_SHORT, _TALL) if problem.m <= _FEW_ROWS * problem.groups else (_TALL, _TALL._replace(cluster=1), _SHORT)
    return (_Runner(problem, shape) for shape in shapes)
