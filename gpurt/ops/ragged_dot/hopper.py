"""Ragged dot on Hopper's wgmma and TMA, through kernels_src/ragged_dot/hopper*.cu."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self

from gpurt import dtypes
from gpurt.backends.protocol import Target, TensorMap
from gpurt.dispatch import Implementation, Runner
from gpurt.dtypes import DType
from gpurt.families import hopper
from gpurt.families.hopper import BOX_BYTES, COLUMNS, WIDE_TYPES, Output, Tiling, checked_stride
from gpurt.families.structs import Matrix, Scales
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, round_up
from gpurt.operands import BLOCK, mxfp4
from gpurt.ops.ragged_dot import conversions, hopper_gradient, layouts
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, weight_order
from gpurt.ops.ragged_dot.sizes import GroupSizes
from gpurt.runtime import Queue, Tma, View, launch

_NATIVE_FP8 = (dtypes.E4M3FN, dtypes.E5M2)
_MOST_IN_SHORT_TILES = 1024  # rows
_MEDIUM_GROUP, _MEDIUM_WIDENING_GROUP = 96, 48  # rows, on average


class _KernelProblem(NamedTuple):
    sizes: GroupSizes
    bias: Matrix
    out: Output
    tile_counter: View
    m: int
    n: int
    k: int
    clears: bool


class Scaling(NamedTuple):
    lhs: Scales
    rhs: Scales


def kernel_arguments(lhs: type, **last: type) -> type:
    """The arguments of a kernel on hopper.cuh. They differ in how lhs is given, and in any scales that come last."""
    fields = {"lhs": lhs, "rhs": Tma, "windows": Tma, "problem": _KernelProblem, **last}
    return NamedTuple("_Arguments", fields.items())  # type: ignore[return-value]


class TiledKernel(NamedTuple):
    path: str
    arguments: type
    shape: Tiling

    def changed(self, **tiling: int) -> Self:
        return self._replace(shape=self.shape._replace(**tiling))

    def weight_bytes(self, rhs: DType) -> int:
        """The bytes that one column of the weights takes in a stage."""
        return self.shape.depth // 2 if rhs in dtypes.MXFP4 else self.shape.depth * rhs.itemsize

    def variant(self, lhs: DType, rhs: DType, out: DType, bias: DType | None, major: str, along_k: bool) -> Variant:
        """``along_k`` says whether any scale varies that way."""
        shape, is_packed = self.shape, rhs in dtypes.MXFP4
        words = 1 + ceil_div(shape.depth, 4 * mxfp4.BLOCK) if is_packed else 0  # of scales, for each column of a stage
        scales = shape.rows + 4 if lhs in dtypes.FP8 else words * shape.columns
        stage = shape.rows * shape.depth * lhs.itemsize + shape.columns * self.weight_bytes(rhs)
        variant = Variant(self.path, "ragged_dot", self.arguments).also(lhs=lhs, rhs=rhs, out=out, bias=bias or out)
        variant = variant.also(has_bias=bool(bias), rhs_major=major, along_k=along_k and rhs in dtypes.FP8)
        variant = variant.also(widens=lhs.itemsize > rhs.itemsize, packed=is_packed, scale_words=words)
        variant = variant.also(prepacked=rhs is dtypes.FP4_PREPACKED)
        return variant.also(**shape.defines(out, stage + round_up(4 * scales, 1024)))


_WIDE = partial(TiledKernel, "ragged_dot/hopper.cu", kernel_arguments(Tma))
_FP8 = partial(TiledKernel, "ragged_dot/hopper_fp8.cu", kernel_arguments(Tma, scaling=Scaling))
_FP8_BLOCKS = partial(TiledKernel, "ragged_dot/hopper_blocks.cu", kernel_arguments(Tma, scaling=Scaling))
_WIDENING = partial(TiledKernel, "ragged_dot/hopper_widening.cu", kernel_arguments(Tma, scales=Scales))

_SMALL_SUBTILES = partial(Tiling, subtile_bytes=4 << 10)

# Where reading the weights is the limit, a shorter tile keeps more of them in flight.
WIDE_KERNELS = _TALL, _MEDIUM, _SHORT = (
    _WIDE(Tiling(rows=256, stages=4, cluster=2, load_rows=32, held=128)),
    _WIDE(Tiling(rows=128, stages=6, cluster=1, load_rows=16)),
    _WIDE(Tiling(rows=64, stages=8, cluster=1, load_rows=16)),
)
_TALL_FP8 = _FP8(Tiling(rows=192, stages=4, cluster=2, load_rows=64, depth=128))
_SHORT_FP8 = _FP8(_SMALL_SUBTILES(rows=64, stages=8, cluster=1, load_rows=16, depth=128))

# Each of eight warps stages its own results, a subtile of 16 rows at a time or, if they fit, all at once.
WARP_SUBTILES = partial(Tiling, subtile_bytes=2 << 10, subtiles=8, load_rows=64, row_unit=64, depth=128)
_BLOCKS = _FP8_BLOCKS(WARP_SUBTILES(rows=128, columns=192, stages=4, cluster=1, subtiles=24))
_NARROW_BLOCKS = _FP8_BLOCKS(WARP_SUBTILES(rows=256, columns=128, stages=4, cluster=2, row_unit=128))

_TALL_WIDENING = _WIDENING(_SMALL_SUBTILES(rows=256, stages=5, cluster=2, load_rows=32, row_unit=32))
_TALL_FLOAT16 = _TALL_WIDENING.changed(rows=128, stages=4, cluster=1, depth=128)  # It needs two accumulators.

# In short tiles the widening itself is the limit, and a second block on the multiprocessor hides its latency.
_SHORT_WIDENING = _WIDENING(_SMALL_SUBTILES(rows=32, stages=3, cluster=1, load_rows=16, depth=128, resident=2))
_SHORT_MXFP4 = _SHORT_WIDENING.changed(stages=2, depth=256)
_MEDIUM_WIDENING = _SHORT_WIDENING.changed(rows=64, stages=5, depth=64)
_MEDIUM_MXFP4 = _SHORT_WIDENING.changed(rows=64)


def _default_variants(target: Target) -> list[Variant]:
    if hopper.refusal(target):
        return []
    bf16, fp8 = dtypes.BFLOAT16, dtypes.E4M3FN
    wide = [(kernel, dtype, major) for kernel in WIDE_KERNELS for dtype in WIDE_TYPES for major in ("k", "mn")]
    narrow = [(_TALL_FP8, False), (_SHORT_FP8, False), (_BLOCKS, True), (_SHORT_FP8, True)]
    widening = [(kernel, fp8) for kernel in (_TALL_WIDENING, _SHORT_WIDENING)]
    widening += [(kernel, dtypes.FP4_PREPACKED) for kernel in (_TALL_WIDENING, _SHORT_MXFP4)]
    return [
        *(kernel.variant(dtype, dtype, dtype, None, major, False) for kernel, dtype, major in wide),
        *(kernel.variant(fp8, fp8, bf16, None, "k", along_k) for kernel, along_k in narrow),
        *(kernel.variant(bf16, weights, bf16, None, "k", True) for kernel, weights in widening),
        *hopper_gradient.default_variants(),
    ]


def _along_k(problem: RaggedProblem) -> bool:
    return problem.lhs.varies_along(1) or problem.rhs.varies_along(1)


def differs_by_column(problem: RaggedProblem) -> bool:
    """Whether the weights' scales change within a tile."""
    return problem.rhs.varies_along(2) and problem.rhs.extents[2] % COLUMNS != 0


def _refusal(problem: RaggedProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    if not problem.k or not problem.groups:
        return "needs k and the number of groups to be at least 1"
    if problem.splits_k:
        return hopper_gradient.refusal(problem)
    lhs, rhs = problem.lhs.data.dtype, problem.rhs.data.dtype
    if lhs not in WIDE_TYPES and not (lhs in _NATIVE_FP8 and rhs in _NATIVE_FP8):
        return (
            f"needs lhs in bfloat16 or float16, or both operands in float8_e4m3fn or float8_e5m2, not {lhs} and {rhs}"
        )
    if rhs is dtypes.FLOAT32:
        return "needs rhs in 16 bits or fewer, and MXFP4 beside float16 packed along k"
    major, chunked = weight_order(problem.rhs.data)
    if not chunked or problem.rhs.data.is_broadcast():
        return "needs rhs contiguous along k or n, with its address and other strides positive multiples of 16 bytes"
    if rhs in dtypes.QUANTIZED and major != "k":
        return "needs a quantized rhs to be contiguous along k"
    if rhs in dtypes.MXFP4 and problem.rhs.scales:
        is_contiguous = problem.rhs.scales.strides[1] == 1 or not problem.rhs.varies_along(1)
        return None if is_contiguous else "needs MXFP4's scales to be contiguous along k; see Scaled.prepack"
    if any(factor.varies_along(1) and factor.extents[1] % BLOCK for factor in (problem.lhs, problem.rhs)):
        return f"needs scales that vary along k to do so in multiples of {BLOCK}"
    if lhs in dtypes.FP8 and problem.rhs.varies_along(1) and differs_by_column(problem):
        return f"needs scales of rhs that vary along k to cover multiples of {COLUMNS} columns"
    return None


def _is_short(problem: RaggedProblem) -> bool:
    """Only the device knows whether all the rows are in one group, so short tiles must cost little even then."""
    return problem.has_few_rows and problem.m <= _MOST_IN_SHORT_TILES


def candidates(problem: RaggedProblem) -> list[TiledKernel]:
    """The best guess first."""
    if problem.rhs.data.dtype in WIDE_TYPES:
        tall, short = [_TALL, _TALL.changed(held=0), _TALL.changed(cluster=1)], _SHORT
        tall = [_MEDIUM, *tall] if problem.m <= _MEDIUM_GROUP * problem.groups else [*tall, _MEDIUM]
    elif problem.lhs.data.dtype in WIDE_TYPES:
        is_packed = problem.rhs.data.dtype in dtypes.MXFP4
        tall, short = [_TALL_FLOAT16], _SHORT_MXFP4 if is_packed else _SHORT_WIDENING
        if problem.lhs.data.dtype is dtypes.BFLOAT16:
            medium = _MEDIUM_MXFP4 if is_packed else _MEDIUM_WIDENING
            is_medium = problem.m <= _MEDIUM_WIDENING_GROUP * problem.groups
            tall = [medium, _TALL_WIDENING] if is_medium else [_TALL_WIDENING, medium]
    elif _along_k(problem) and not differs_by_column(problem):
        wastes_little = round_up(problem.n, _BLOCKS.shape.columns) <= problem.n + problem.n // 16
        blocks = [_BLOCKS, _NARROW_BLOCKS] if wastes_little else [_NARROW_BLOCKS, _BLOCKS]
        tall, short = [*blocks, _TALL_FP8], _SHORT_FP8
    else:
        tall, short = [_TALL_FP8], _SHORT_FP8
    return [short, *tall] if _is_short(problem) else [*tall, short]


def _tokens_map(lhs: View, box_rows: int) -> Tma:
    (m, k), size = lhs.shape, lhs.itemsize
    strides = checked_stride(m, lhs.strides[0]), checked_stride(1, 0)
    return Tma(TensorMap(size, (k, m, 1), strides, (BOX_BYTES // size, box_rows)), lhs)


def _weights_map(rhs: View, major: str, box_bytes: int) -> Tma:
    groups, k, n = zip(rhs.shape, rhs.strides, strict=True)
    inner, outer = (k, n) if major == "k" else (n, k)
    extents, strides = (inner[0], outer[0], groups[0]), (checked_stride(*outer), checked_stride(*groups))
    box = box_bytes // rhs.itemsize, COLUMNS // 2
    return Tma(TensorMap(rhs.itemsize, extents, strides, box, promotion=BOX_BYTES), rhs)


class TiledRunner:
    """Runs any kernel that is built on hopper.cuh. One that reads its tokens in its own way uses ``launch`` alone."""

    def __init__(self, problem: RaggedProblem, kernel: TiledKernel, **defines: str) -> None:
        self._problem, self._shape, self.name = problem, kernel.shape, str(kernel.shape)
        lhs, rhs, bias = problem.lhs.data, problem.rhs.data, problem.bias and problem.bias.dtype
        variant = kernel.variant(lhs.dtype, rhs.dtype, problem.out_type, bias, weight_order(rhs)[0], _along_k(problem))
        self._variant, self._weight_bytes = variant.also(**defines), kernel.weight_bytes(rhs.dtype)
        self._blocks = kernel.shape.blocks(problem.device, problem.most_row_tiles(kernel.shape.rows), problem.n)

    @property
    def description(self) -> str:
        return self._shape.describe(self._blocks)

    def __call__(self, operands: RaggedOperands, out: View, stream: Queue) -> None:
        lhs = layouts.routes(self._problem)[0].take(operands.lhs, stream)
        if layouts.needs_row_scales(self._problem):
            lhs = layouts.with_row_scales(lhs, stream)
        scales = [Scales.of(factor) for factor in (lhs, operands.rhs.mT) if factor.data.dtype in dtypes.QUANTIZED]
        scaling = [Scaling(*scales)] if len(scales) == 2 else scales
        self.launch(_tokens_map(lhs.data, self._shape.load_rows), operands, out, stream, *scaling)

    def launch(self, tokens: Any, operands: RaggedOperands, out: View, stream: Queue, *scaling: Any) -> None:
        problem, variant, sizes = self._problem, self._variant, GroupSizes.of(operands.sizes, stream)
        windows, output = hopper.output(out, self._shape)
        extents = problem.m, problem.n, problem.k, problem.clears
        described = _KernelProblem(sizes, Matrix.of(operands.bias), output, hopper.tile_counter(stream), *extents)
        weights = _weights_map(operands.rhs.data, weight_order(problem.rhs.data)[0], self._weight_bytes)
        arguments = variant.arguments(tokens, weights, windows, described, *scaling)
        launch(stream, variant, self._blocks, hopper.THREADS, arguments, hopper.shared_bytes(variant))


def _runners(problem: RaggedProblem) -> Iterator[Runner[RaggedOperands]]:
    if problem.splits_k:
        return hopper_gradient.runners(problem)
    return (TiledRunner(problem, kernel) for kernel in candidates(problem))


HOPPER = conversions.added_to(Implementation("hopper", _runners, _refusal, _default_variants))
