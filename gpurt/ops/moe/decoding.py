"""A layer for a few tokens on Hopper, in two launches; see kernels_src/moe/decoding.cuh."""

from typing import NamedTuple, Self

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.families.hopper import WIDE_TYPES
from gpurt.families.structs import Batch, Matrix, Scales
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import BLOCK, CHUNK_BYTES, Factor, FactorSpec, mxfp4, staging
from gpurt.ops.moe import activations, routing
from gpurt.ops.moe.layer import Layer
from gpurt.ops.moe.problem import MoeOperands, MoeProblem
from gpurt.ops.moe.routing import Choices
from gpurt.runtime import Queue, View, launch

_MOST_TOKENS, _MOST_PAIRS = 8, 64
_TILE_COLUMNS, _WARP_SIZE = 16, 32


class _Weights(NamedTuple):
    codes: Batch
    scales: Scales
    bias: Matrix
    n: int
    k: int

    @classmethod
    def of(cls, weights: Factor, bias: View | None) -> Self:
        by_column = weights.mT
        return cls(Batch.of(by_column.data), Scales.of(by_column), Matrix.of(bias), *by_column.shape[1:])


class _UpArguments(NamedTuple):
    hidden: Matrix
    x: Matrix
    weights: _Weights
    choices: Choices


class _DownArguments(NamedTuple):
    out: Matrix
    hidden: Matrix
    weights: _Weights
    choices: Choices
    routing_weights: Matrix


class _Shape(NamedTuple):
    warps: int
    resident: int  # blocks on a multiprocessor
    chunks: int  # that a lane loads at once from each of its columns


class _Format(NamedTuple):
    """What a kernel is compiled for, of its weights."""

    codes: DType
    bias: DType
    scale: DType = dtypes.FLOAT32
    scale_depth: int = 2**31  # the k that shares a scale

    @classmethod
    def of(cls, weights: Factor, bias: View | None, dtype: DType) -> Self:
        plain = cls(weights.data.dtype, bias.dtype if bias else dtype)
        scaled = plain._replace(scale=weights.scales.dtype) if weights.scales else plain
        return scaled._replace(scale_depth=weights.extents[1]) if weights.varies_along(1) else scaled

    def variant(self, kernel: Variant, shape: _Shape, dtype: DType) -> Variant:
        return kernel.also(
            type=dtype, prepacked=self.codes is dtypes.FP4_PREPACKED, **self._asdict(), **shape._asdict()
        )


_UP = Variant("moe/decoding_up.cu", "decoding_up", _UpArguments)
_DOWN = Variant("moe/decoding_down.cu", "decoding_down", _DownArguments, starts_early=True)
_DOWN_SHAPE = _Shape(warps=16, resident=1, chunks=4)  # It has few blocks, since each takes every expert.


def _up_shape(codes: DType) -> _Shape:
    if codes in dtypes.MXFP4:
        return _Shape(warps=2, resident=12, chunks=4)
    return _Shape(warps=4, resident=8, chunks=2) if codes in dtypes.FP8 else _Shape(warps=4, resident=6, chunks=4)


def default_variants() -> list[Variant]:
    bf16 = dtypes.BFLOAT16
    up, down = (_Format(bf16, bf16).variant(*each, bf16) for each in ((_UP, _up_shape(bf16)), (_DOWN, _DOWN_SHAPE)))
    return [up.also(activation="swiglu"), *(down.also(weight=weight) for weight in (bf16, dtypes.FLOAT32))]


def _can_stream(weights: FactorSpec, dtype: DType) -> bool:
    data = weights.data
    if not data.is_chunked(1) or data.shape[1] * data.dtype.itemsize % CHUNK_BYTES:
        return False
    if data.dtype in dtypes.MXFP4:
        return dtype is dtypes.BFLOAT16 and mxfp4.packed_axis(weights) == 1
    if data.dtype in dtypes.FP8:
        return not weights.varies_along(1) or weights.extents[1] % BLOCK == 0
    return not weights.scales


def serves(problem: MoeProblem) -> bool:
    """Whether it serves a problem that the tiled kernels do."""
    x = problem.x.data
    if x.dtype not in WIDE_TYPES or not all(_can_stream(each, x.dtype) for each in (problem.w_up, problem.w_down)):
        return False
    return x.shape[0] <= _MOST_TOKENS and 0 < problem.pairs <= _MOST_PAIRS and x.is_chunked(1)


def is_faster(problem: MoeProblem) -> bool:
    """Whether there are few enough tokens. With more, the tiled kernels' TMA streams the weights a little faster."""
    return problem.x.shape[0] <= (2 if problem.w_up.data.dtype in dtypes.QUANTIZED else 4)


class DecodingLayer:
    name = "decoding"
    description = "two kernels that stream the chosen experts' weights through mma.sync, and sort nothing"

    def __init__(self, problem: MoeProblem, tiled: Layer) -> None:
        """``tiled`` computes the first product for a caller who keeps it."""
        self._problem, self._tiled = problem, tiled

    def __call__(self, operands: MoeOperands, out: View | tuple[View, View], stream: Queue) -> None:
        problem, (x, w_up, w_down, ids, routing_weights, bias_up, bias_down) = self._problem, operands
        if not isinstance(out, View):
            out, kept = out
            self._tiled.first_half(operands, routing.sort(ids, problem.experts, stream), kept, stream)
        choices = Choices.of(ids, problem.experts, stream)
        hidden = Matrix.of(staging.padded(stream, (problem.pairs, problem.width), problem.dtype))

        shape, dtype = _up_shape(w_up.data.dtype), problem.dtype
        variant = _Format.of(w_up, bias_up, dtype).variant(_UP, shape, dtype)
        up = _UpArguments(hidden, Matrix.of(x.data), _Weights.of(w_up, bias_up), choices)
        blocks = problem.pairs * ceil_div(up.weights.n, _TILE_COLUMNS)
        launch(stream, variant.also(**activations.defines(problem.activation)), blocks, shape.warps * _WARP_SIZE, up)

        variant = (
            _Format.of(w_down, bias_down, dtype).variant(_DOWN, _DOWN_SHAPE, dtype).also(weight=routing_weights.dtype)
        )
        down = _DownArguments(
            Matrix.of(out), hidden, _Weights.of(w_down, bias_down), choices, Matrix.of(routing_weights)
        )
        launch(stream, variant, ceil_div(down.weights.n, _TILE_COLUMNS), _DOWN_SHAPE.warps * _WARP_SIZE, down)
