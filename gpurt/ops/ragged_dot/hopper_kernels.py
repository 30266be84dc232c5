"""Which of the kernels on kernels_src/ragged_dot/hopper.cuh serve a problem, and in which tiles."""

from typing import NamedTuple, Self

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.families.hopper import BOX_BYTES, COLUMNS, WIDE_TYPES, Output, Tiling
from gpurt.families.structs import Matrix, Scales
from gpurt.jit.build import Variant
from gpurt.layout import round_up
from gpurt.operands import BLOCK
from gpurt.ops.ragged_dot.problem import RaggedProblem, weight_order
from gpurt.ops.ragged_dot.sizes import GroupSizes
from gpurt.runtime import Tma, View

_NATIVE_FP8 = (dtypes.E4M3FN, dtypes.E5M2)
_MOST_IN_SHORT_TILES = 1024  # rows


class KernelProblem(NamedTuple):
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


class _Arguments(NamedTuple):
    lhs: Tma
    rhs: Tma
    windows: Tma
    problem: KernelProblem


class _Fp8Arguments(NamedTuple):
    lhs: Tma
    rhs: Tma
    windows: Tma
    problem: KernelProblem
    scaling: Scaling


class _WideningArguments(NamedTuple):
    lhs: Tma
    rhs: Tma
    windows: Tma
    problem: KernelProblem
    scales: Scales


class TiledKernel(NamedTuple):
    path: str
    arguments: type
    shape: Tiling

    def changed(self, **tiling: int) -> Self:
        return self._replace(shape=self.shape._replace(**tiling))

    def variant(self, lhs: DType, rhs: DType, out: DType, bias: DType | None, major: str, along_k: bool) -> Variant:
        """``along_k`` says whether any scale varies that way."""
        if lhs in dtypes.FP8:
            more = round_up(4 * (self.shape.rows + 1), 1024)  # a stage's scales
        elif rhs in dtypes.FP8:
            more = self.shape.rows * BOX_BYTES  # a second box of tokens
        else:
            more = 0
        variant = Variant(self.path, "ragged_dot", self.arguments).also(lhs=lhs, rhs=rhs, out=out, bias=bias or out)
        variant = variant.also(has_bias=bool(bias), rhs_major=major, along_k=along_k and lhs in dtypes.FP8)
        return variant.also(**self.shape.defines(out, more))

    def variant_for(self, problem: RaggedProblem) -> Variant:
        lhs, rhs, bias = problem.lhs.data, problem.rhs.data, problem.bias.dtype if problem.bias else None
        return self.variant(lhs.dtype, rhs.dtype, problem.out_type, bias, weight_order(rhs)[0], _along_k(problem))


TALL = TiledKernel("ragged_dot/hopper.cu", _Arguments, Tiling(rows=256, stages=4, cluster=2, load_rows=32, held=128))
SHORT = TALL._replace(shape=Tiling(rows=64, stages=8, cluster=1, load_rows=16))
_TALL_FP8 = TiledKernel("ragged_dot/hopper_fp8.cu", _Fp8Arguments, Tiling(rows=192, stages=4, cluster=2, load_rows=64))
_SHORT_FP8 = _TALL_FP8._replace(shape=SHORT.shape._replace(subtile_bytes=4 << 10))
_BLOCKS = TiledKernel(
    "ragged_dot/hopper_blocks.cu",
    _Fp8Arguments,
    Tiling(rows=256, stages=4, cluster=2, load_rows=64, subtile_bytes=4 << 10, row_unit=128),
)
_TALL_WIDENING = TiledKernel(
    "ragged_dot/hopper_widening.cu", _WideningArguments, Tiling(rows=128, stages=4, cluster=2, load_rows=64)
)
_SHORT_WIDENING = _TALL_WIDENING._replace(
    shape=Tiling(rows=32, stages=8, cluster=1, load_rows=16, subtile_bytes=4 << 10)
)


def default_variants() -> list[Variant]:
    bf16, fp8 = dtypes.BFLOAT16, dtypes.E4M3FN
    wide = [(kernel, dtype, major) for kernel in (TALL, SHORT) for dtype in WIDE_TYPES for major in ("k", "mn")]
    narrow = [(_TALL_FP8, False), (_SHORT_FP8, False), (_BLOCKS, True), (_SHORT_FP8, True)]
    return [
        *(kernel.variant(dtype, dtype, dtype, None, major, False) for kernel, dtype, major in wide),
        *(kernel.variant(fp8, fp8, bf16, None, "k", along_k) for kernel, along_k in narrow),
        *(kernel.variant(bf16, fp8, bf16, None, "k", False) for kernel in (_TALL_WIDENING, _SHORT_WIDENING)),
    ]


def _along_k(problem: RaggedProblem) -> bool:
    return problem.lhs.varies_along(1) or problem.rhs.varies_along(1)


def _differs_by_column(problem: RaggedProblem) -> bool:
    """Whether the weights' scales change within a tile."""
    return problem.rhs.varies_along(2) and problem.rhs.extents[2] % COLUMNS != 0


def refusal(problem: RaggedProblem) -> str | None:
    lhs, rhs = problem.lhs.data.dtype, problem.rhs.data.dtype
    if lhs not in WIDE_TYPES and not (lhs in _NATIVE_FP8 and rhs in _NATIVE_FP8):
        return (
            f"needs lhs in bfloat16 or float16, or both operands in float8_e4m3fn or float8_e5m2, not {lhs} and {rhs}"
        )
    major, chunked = weight_order(problem.rhs.data)
    if not chunked or problem.rhs.data.is_broadcast():
        return "needs rhs contiguous along k or n, with its address and other strides positive multiples of 16 bytes"
    if rhs in dtypes.FP8 and major != "k":
        return "needs an fp8 rhs to be contiguous along k"
    if any(factor.varies_along(1) and factor.extents[1] % BLOCK for factor in (problem.lhs, problem.rhs)):
        return f"needs scales that vary along k to do so in multiples of {BLOCK}"
    if lhs in dtypes.FP8 and problem.rhs.varies_along(1) and _differs_by_column(problem):
        return f"needs scales of rhs that vary along k to cover multiples of {COLUMNS} columns"
    return None


def is_short(problem: RaggedProblem) -> bool:
    """Only the device knows whether all the rows are in one group, so short tiles must cost little even then."""
    return problem.has_few_rows and problem.m <= _MOST_IN_SHORT_TILES


def candidates(problem: RaggedProblem) -> list[TiledKernel]:
    """The best guess first."""
    if problem.rhs.data.dtype in WIDE_TYPES:
        tall, short = [TALL, TALL.changed(held=0), TALL.changed(cluster=1)], SHORT
    elif problem.lhs.data.dtype in WIDE_TYPES:
        tall, short = [_TALL_WIDENING], _SHORT_WIDENING
    elif _along_k(problem) and not _differs_by_column(problem):
        tall, short = [_BLOCKS, _TALL_FP8], _SHORT_FP8
    else:
        tall, short = [_TALL_FP8], _SHORT_FP8
    return [short, *tall] if is_short(problem) else [*tall, short]
