"""The passes over a layer's rows, before, between and after its products; see kernels_src/moe/rows.cuh."""

from typing import Any, NamedTuple

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.families.structs import Matrix
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import CHUNK_BYTES, Factor, staging
from gpurt.ops.moe import activations
from gpurt.ops.moe.activations import Activation
from gpurt.ops.moe.routing import Routing
from gpurt.runtime import Queue, View, elementwise, launch, views

_THREADS = 256


class _GatherArguments(NamedTuple):
    out: Matrix
    x: Matrix
    tokens: View
    slots: int
    columns: int
    tokens_per_row: int


class _ActivateArguments(NamedTuple):
    hidden: Matrix
    inputs: Matrix
    tokens: View
    slots: int
    width: int


class _CombineArguments(NamedTuple):
    out: Matrix
    results: Matrix
    weights: Matrix
    slots: View
    tokens: int
    choices: int
    columns: int


class _SortWeightsArguments(NamedTuple):
    out: Matrix
    weights: Matrix
    slots: View
    pairs: int
    choices: int


_GATHER = Variant("moe/gather.cu", "gather", _GatherArguments)
_ACTIVATE = Variant("moe/activate.cu", "activate", _ActivateArguments)
_COMBINE = Variant("moe/combine.cu", "combine", _CombineArguments)
_SORT_WEIGHTS = Variant("moe/sort_weights.cu", "sort_weights", _SortWeightsArguments)


def default_variants() -> list[Variant]:
    bf16 = dtypes.BFLOAT16
    combines = [_COMBINE.also(type=bf16, weight=weight, result=bf16) for weight in (bf16, dtypes.FLOAT32)]
    sorts = [_SORT_WEIGHTS.also(type=dtypes.FLOAT32, weight=weight) for weight in (bf16, dtypes.FLOAT32)]
    return [_GATHER.also(type=bf16), _ACTIVATE.also(type=bf16, activation="swiglu"), *combines, *sorts]


def launch_threads(stream: Queue, variant: Variant, threads: int, arguments: Any) -> None:
    """Launch a row kernel that has work for this many threads, which may be none."""
    if threads:
        launch(stream, variant, elementwise.grid(stream.device, ceil_div(threads, _THREADS)), _THREADS, arguments)


def _chunks(matrix: View) -> int:
    return matrix.shape[0] * ceil_div(matrix.shape[1] * matrix.itemsize, CHUNK_BYTES)


def gather(x: Factor, route: Routing, stream: Queue) -> Factor:
    """A padded row for each slot, and a row of scales for each if x has any."""
    data = staging.padded(stream, (route.choices.pairs, x.shape[1]), x.data.dtype)
    _gather(data, x.data, 1, route, stream)
    if not x.scales:
        return Factor(data)
    # They are in column order, as the products read them.
    scales = views.new(stream, (route.choices.pairs, x.scales.shape[1]), x.scales.dtype, (1, 0))
    _gather(scales, x.scales, x.extents[0], route, stream)
    return Factor(data, scales, (1, x.extents[1]))


def _gather(out: View, source: View, tokens_per_row: int, route: Routing, stream: Queue) -> None:
    shape = out.shape[0], out.shape[1]
    arguments = _GatherArguments(Matrix.of(out), Matrix.of(source), route.tokens, *shape, tokens_per_row)
    launch_threads(stream, _GATHER.also(type=source.dtype), _chunks(out), arguments)


def activate(hidden: View, inputs: View, activation: Activation, route: Routing, stream: Queue) -> None:
    arguments = _ActivateArguments(Matrix.of(hidden), Matrix.of(inputs), route.tokens, *hidden.shape)
    variant = _ACTIVATE.also(type=inputs.dtype, **activations.defines(activation))
    launch_threads(stream, variant, _chunks(hidden), arguments)


def combine(out: View, results: View, weights: View | None, route: Routing, stream: Queue) -> None:
    """Sum each token's rows of ``results``, times their weights if there are any."""
    variant = _COMBINE.also(type=out.dtype, weight=(weights or out).dtype, result=results.dtype)
    matrices, (tokens, columns) = (Matrix.of(out), Matrix.of(results), Matrix.of(weights)), out.shape
    arguments = _CombineArguments(*matrices, route.slots, tokens, route.choices.per_token, columns)
    launch_threads(stream, variant, _chunks(out), arguments)


def sort_weights(weights: View, dtype: DType, route: Routing, stream: Queue) -> View:
    """A padded row for each slot, which holds its routing weight."""
    out = staging.padded(stream, (weights.size, 1), dtype)
    arguments = _SortWeightsArguments(Matrix.of(out), Matrix.of(weights), route.slots, weights.size, weights.shape[1])
    launch_threads(stream, _SORT_WEIGHTS.also(type=dtype, weight=weights.dtype), weights.size, arguments)
    return out
