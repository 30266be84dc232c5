"""Ragged dot on Hopper's wgmma and TMA, through kernels_src/ragged_dot/hopper*.cu."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.ops import hopper, matrices
from gpurt.ops.factors import BLOCK
from gpurt.ops.hopper import BOX_BYTES, COLUMNS, WIDE_TYPES, Tiling, checked_stride
from gpurt.ops.ragged_dot import hopper_gradient
from gpurt.ops.ragged_dot.intake import Intake, row_scales_bytes, with_row_scales
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, weight_order
from gpurt.ops.specs import Spec
from gpurt.runtime import kernels, scratch
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "hopper"

TALL = Tiling(rows=256, stages=4, cluster=2, load_rows=32, held=128)
SHORT = Tiling(rows=64, stages=8, cluster=1, load_rows=16)
_TALL_FP8 = Tiling(rows=192, stages=4, cluster=2, load_rows=64)
_SHORT_FP8 = SHORT._replace(slab_bytes=4 << 10)
_BLOCKS = Tiling(rows=256, stages=4, cluster=2, load_rows=128, slab_bytes=4 << 10, row_unit=128)
_MOST_IN_SHORT_TILES = 1024  # rows

_FP8_TYPES = (dtypes.E4M3FN, dtypes.E5M2)
_PROBLEM_TAIL = struct.Struct("Qiiii")


def refusal(problem: RaggedProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    if not problem.k or not problem.groups:
        return "needs k and the number of groups to be at least 1"
    lhs, rhs = problem.lhs, problem.rhs
    types = lhs.data.dtype, rhs.data.dtype
    if not (types[0] is types[1] in WIDE_TYPES or (set(types) <= set(_FP8_TYPES) and not problem.splits_k)):
        fp8 = "" if problem.splits_k else ", or both float8_e4m3fn or float8_e5m2"
        return f"needs operands that are both bfloat16 or float16{fp8}, not {types[0]} and {types[1]}"
    if problem.splits_k:
        return None
    major, chunked = weight_order(rhs.data)
    if not chunked or matrices.repeats(rhs.data):
        return "needs rhs contiguous along k or n, with its address and other strides positive multiples of 16 bytes"
    if types[1] in _FP8_TYPES and major != "k":
        return "needs an fp8 rhs to be contiguous along k"
    blocks = [(lhs, 1)] + [(rhs, 1), (rhs, 2)] * rhs.varies_along(1)
    if any(factor.varies_along(axis) and factor.extents[axis] % BLOCK for factor, axis in blocks):
        return f"needs scales that vary along k to do so in multiples of {BLOCK}, and then rhs's along n as well"
    return None


def _variant(
    shape: Tiling, lhs: DType, rhs: DType, out_type: DType, major: str, along_k: bool, /, **types: str | int
) -> Variant:
    operands = {"lhs": lhs.in_kernels, "rhs": rhs.in_kernels, "rhs_major": major}
    if lhs in WIDE_TYPES:
        return Variant.of("ragged_dot/hopper.cu", "ragged_dot", **operands, **types, **shape.defines(out_type))
    path = "ragged_dot/hopper_blocks.cu" if shape.rows == _BLOCKS.rows else "ragged_dot/hopper_fp8.cu"
    return Variant.of(path, "ragged_dot", **operands, **types, **shape.defines(out_type, True), along_k=int(along_k))


def _scales_vary_along_k(problem: RaggedProblem) -> bool:
    return problem.lhs.varies_along(1) or problem.rhs.varies_along(1)


def variant_of(problem: RaggedProblem, shape: Tiling) -> Variant:
    types, major = (problem.lhs.data.dtype, problem.rhs.data.dtype, problem.out_type), weight_order(problem.rhs.data)[0]
    return _variant(shape, *types, major, _scales_vary_along_k(problem), **problem.type_defines())


def plain_variant(shape: Tiling, dtype: DType, major: str, along_k: bool = False) -> Variant:
    out = dtype if dtype in WIDE_TYPES else dtypes.BFLOAT16
    return _variant(shape, dtype, dtype, out, major, along_k, out=out.in_kernels, bias=out.in_kernels, has_bias=0)


def default_variants(target: Target) -> list[Variant]:
    if hopper.refusal(target):
        return []
    wide = itertools.product((TALL, SHORT), WIDE_TYPES, ("k", "mn"))
    fp8 = (_BLOCKS, True), *itertools.product((_TALL_FP8, _SHORT_FP8), (False, True))
    return [
        *itertools.starmap(plain_variant, wide),
        *(plain_variant(shape, dtypes.E4M3FN, "k", along_k) for shape, along_k in fp8),
        *hopper_gradient.default_variants(),
    ]


def _weights_map(rhs: Spec) -> TensorMap:
    groups, k, n = zip(rhs.shape, rhs.strides, strict=True)
    inner, outer = (k, n) if weight_order(rhs)[0] == "k" else (n, k)
    size, strides = rhs.dtype.itemsize, (checked_stride(*outer), checked_stride(*groups))
    return TensorMap(size, (inner[0], outer[0], groups[0]), strides, (BOX_BYTES // size, COLUMNS // 2))


class Launcher:
    """Launches any kernel that is built on hopper.cuh. They differ in how they get their tokens."""

    def __init__(self, problem: RaggedProblem, shape: Tiling, variant: Variant) -> None:
        self._shape, self._variant, self._weights = shape, variant, _weights_map(problem.rhs.data)
        self._shared = int(dict(variant.defines)["GPURT_SHARED_BYTES"])
        self._sizes = problem.m, problem.n, problem.k, problem.clears
        self._blocks = shape.blocks(problem.device, problem.most_row_tiles(shape.rows), problem.n)
        self.description = shape.describe(self._blocks)

    def __call__(
        self, tokens: bytes, operands: RaggedOperands, sizes: bytes, out: Array, stream: Stream, *extras: bytes
    ) -> None:
        kernel = kernels.own(stream.device, self._variant)
        tickets, counters = scratch.zeroed_counters(stream)
        windows, output = hopper.output(out, self._shape)
        problem = sizes + matrices.pack(operands.bias) + output + _PROBLEM_TAIL.pack(tickets, *self._sizes)
        values = tokens, hopper.encode(self._weights, operands.rhs.data), windows, problem, *extras
        reads, writes = operands.buffers(), [out._buffer, *counters]
        kernel._submit(stream, self._blocks, hopper.THREADS, self._shared, values, reads, writes)


class _Runner:
    def __init__(self, problem: RaggedProblem, shape: Tiling) -> None:
        self._intake, self._launch = Intake(problem), Launcher(problem, shape, variant_of(problem, shape))
        lhs = self._intake.lhs.data
        size, strides = lhs.dtype.itemsize, (checked_stride(problem.m, lhs.strides[0]), checked_stride(1, 0))
        self._tokens = TensorMap(size, (problem.k, problem.m, 1), strides, (BOX_BYTES // size, shape.load_rows))
        self._scaled = lhs.dtype in _FP8_TYPES
        self.name, self.description = str(shape), "; ".join([self._launch.description, *self._intake.notes])
        self.workspace_bytes = self._intake.nbytes + row_scales_bytes(problem.lhs)

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        operands, sizes = self._intake(operands, stream)
        if self._scaled:
            operands = operands._replace(lhs=with_row_scales(operands.lhs, stream))
        scaling = [matrices.pack_scales(operands.lhs) + matrices.pack_scales(operands.rhs.mT)] if self._scaled else []
        self._launch(hopper.encode(self._tokens, operands.lhs.data), operands, sizes, out, stream, *scaling)


def is_short(problem: RaggedProblem) -> bool:
    """Only the device knows whether all the rows are in one group, so short tiles must cost little even then."""
    return problem.has_few_rows and problem.m <= _MOST_IN_SHORT_TILES


def _tilings(problem: RaggedProblem) -> list[Tiling]:
    if problem.lhs.data.dtype in WIDE_TYPES:
        tall, short = [TALL, TALL._replace(held=0), TALL._replace(cluster=1)], SHORT
    else:
        tall, short = [_TALL_FP8], _SHORT_FP8
        if _scales_vary_along_k(problem) and not (problem.rhs.varies_along(2) and problem.rhs.extents[2] % COLUMNS):
            tall.insert(0, _BLOCKS)
    return [short, *tall] if is_short(problem) else [*tall, short]


def runners(problem: RaggedProblem) -> Iterator[_Runner | hopper_gradient.Runner]:
    if problem.splits_k:
        return hopper_gradient.runners(problem)
    return (_Runner(problem, shape) for shape in _tilings(problem))
