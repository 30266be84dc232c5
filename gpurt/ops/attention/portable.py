"""Flash attention and its backward pass on any device, through kernels_src/attention/."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation
from gpurt.dtypes import DType
from gpurt.families import portable
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import MAX_EXTENT, Spec, specs, staging
from gpurt.ops.attention import cudnn, tiles
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, as_tuple
from gpurt.ops.attention.structs import Heads, Problem
from gpurt.ops.attention.tiles import Kernel, Tiles
from gpurt.runtime import Queue, View, launch, views

SHORTEST_SPLIT = 256  # keys
_FEW_ROWS, _MOST_SPLITS, _MOST_RESIDENT_BLOCKS = 32, 64, 4
_COMBINE_THREADS, _PREPROCESS_THREADS, _PREPROCESS_ROWS = 128, 256, 32  # as in the kernels


class _Operands(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    dout: Heads
    mask: Heads
    head: int
    value: int


class _Scheduler(NamedTuple):
    splits: Divisor
    tiles: Divisor
    work_tiles: int


class _ForwardArguments(NamedTuple):
    out: Heads
    stats: Heads
    features: int
    operands: _Operands
    problem: Problem
    scheduler: _Scheduler


class _QueryArguments(NamedTuple):
    dq: Heads
    features: int
    row_stats: View
    operands: _Operands
    problem: Problem
    scheduler: _Scheduler


class _KeyArguments(NamedTuple):
    dk: Heads
    key_features: int
    dv: Heads
    value_features: int
    row_stats: View
    operands: _Operands
    problem: Problem
    scheduler: _Scheduler


class _CombineArguments(NamedTuple):
    out: Heads
    stats: Heads
    partials: Heads
    partial_stats: Heads
    features: Divisor
    queries: Divisor
    heads: Divisor
    elements: int
    splits: int


class _PreprocessArguments(NamedTuple):
    row_stats: View
    dout: Heads
    out: Heads
    stats: Heads
    features: int
    problem: Problem
    tiles: Divisor


_FLASH = {
    tiles.FORWARD: Variant("attention/forward.cu", "attention", _ForwardArguments),
    tiles.QUERIES: Variant("attention/backward_queries.cu", "query_gradient", _QueryArguments),
    tiles.KEYS: Variant("attention/backward_keys.cu", "key_gradients", _KeyArguments),
}
_COMBINE = Variant("attention/combine.cu", "combine", _CombineArguments)
_PREPROCESS = Variant("attention/backward_preprocess.cu", "backward_preprocess", _PreprocessArguments)


def _variant(target: Target, kernel: Kernel, shape: Tiles, mask: DType | None, drops: bool, splits: bool) -> Variant:
    variant = _FLASH[kernel.name].also(**shape._asdict(), shared_bytes=shape.shared_bytes(target, kernel))
    types = {"in": kernel.dtype, "out": dtypes.FLOAT32 if splits else kernel.dtype, "mask": mask or dtypes.BOOL}
    return variant.also(**types, head=kernel.head, value=kernel.value, has_mask=bool(mask), drops=drops)


def _default_variants(target: Target) -> list[Variant]:
    found = [each.also(type=dtypes.BFLOAT16) for each in (_COMBINE, _PREPROCESS)]
    for name, decodes in [*((each, False) for each in _FLASH), (tiles.FORWARD, True)]:
        kernel = Kernel.of(target, name, dtypes.BFLOAT16, 128, 128)
        found.append(_variant(target, kernel, tiles.choices(target, kernel, decodes)[0], None, False, decodes))
    return found


class _Flash:
    """The launch of one flash kernel, with one tile shape."""

    def __init__(self, problem: AttentionProblem, kernel: Kernel, shape: Tiles) -> None:
        info, (batch, kv_heads, keys, _) = problem.device.info, problem.k.shape
        self.shape, self._threads, self._shared = shape, shape.warps * info.warp_size, shape.shared_bytes(info, kernel)
        row_tiles = ceil_div(keys if kernel.name == tiles.KEYS else problem.group_rows, shape.rows)
        work_tiles = batch * row_tiles * (kv_heads * ceil_div(max(kernel.results), shape.out_features))
        splits = 1
        if kernel.name == tiles.FORWARD and problem.v.shape[3] and work_tiles:
            resident = info.multiprocessors * min(info.shared_bytes // self._shared, _MOST_RESIDENT_BLOCKS)
            splits = symbols.minimum(resident // work_tiles, keys // SHORTEST_SPLIT, _MOST_SPLITS)
        self.splits = splits = splits if splits > 1 else 1
        self._scheduler = _Scheduler(Divisor.of(splits), Divisor.of(row_tiles or 1), work_tiles * splits)
        mask = problem.mask.dtype if problem.mask else None
        self._variant = _variant(info, kernel, shape, mask, bool(problem.settings.dropout), splits > 1)

    def __call__(self, stream: Queue, *arguments: Any) -> None:
        if blocks := self._scheduler.work_tiles:
            given = self._variant.arguments(*arguments, self._scheduler)
            launch(stream, self._variant, blocks, self._threads, given, self._shared)


def _in_chunks(operands: AttentionOperands, stream: Queue) -> list[Any]:
    """q, k, v and dout. Any whose rows are not whole, contiguous chunks is copied, and padded with zeros."""
    inputs = {name: getattr(operands, name) for name in ("q", "k", "v", "dout")}
    shapes = {name: specs.padded_shape(array.shape, array.dtype) for name, array in inputs.items() if array}
    copied = [name for name in shapes if shapes[name] != inputs[name].shape or not Spec.of(inputs[name]).is_chunked(3)]
    for name in copied:
        array, note = inputs[name], f"copied to whole, contiguous chunks: {', '.join(copied)}"
        scratch = staging.padded(stream, shapes[name], array.dtype, zeroed=shapes[name] != array.shape)
        inputs[name] = staging.copied_in(stream, array, scratch, note)
    return list(inputs.values())


class _Runner:
    def __init__(self, problem: AttentionProblem, flashes: Sequence[_Flash]) -> None:
        self._problem, self._flashes = problem, flashes
        self.name = " and ".join(str(each.shape) for each in flashes)

    @property
    def description(self) -> str:
        unit = portable.describe_unit(self._problem.device.info, self._problem.dtype, tf32=False)
        splits = self._flashes[0].splits
        return f"flash attention on {unit}, in tiles of {self.name}" + f"; {splits} splits of the keys" * (splits > 1)

    def __call__(self, operands: AttentionOperands, out: View | tuple[View, ...], stream: Queue) -> None:
        problem = Problem.of(self._problem, operands, stream)
        q, k, v, dout = _in_chunks(operands, stream)
        mask = operands.mask and operands.mask.broadcast(self._problem.scores_shape)
        inputs = _Operands._make((*map(Heads.of, (q, k, v, dout, mask)), q.shape[3], v.shape[3]))
        if self._problem.is_backward:
            self._backward(operands, inputs, problem, as_tuple(out), stream)
        else:
            self._forward(inputs, problem, as_tuple(out), stream)

    def _forward(self, inputs: _Operands, problem: Problem, results: Sequence[View], stream: Queue) -> None:
        (flash,), (out, stats, *_) = self._flashes, map(Heads.of, (*results, None))
        batch, heads, queries, features = self._problem.out_shape
        if flash.splits == 1:
            flash(stream, out, stats, features, inputs, problem)
            return
        shapes = ((batch * flash.splits, heads, queries, width) for width in (features, 2))
        partials, partial_stats = (Heads.of(views.new(stream, shape, dtypes.FLOAT32)) for shape in shapes)
        flash(stream, partials, partial_stats, features, inputs, problem)
        extents, size = map(Divisor.of, (features, queries, heads)), results[0].size
        arguments = _CombineArguments._make((out, stats, partials, partial_stats, *extents, size, flash.splits))
        variant = _COMBINE.also(type=self._problem.dtype)
        launch(stream, variant, ceil_div(size, _COMBINE_THREADS), _COMBINE_THREADS, arguments)

    def _backward(
        self, operands: AttentionOperands, inputs: _Operands, problem: Problem, results: Sequence[View], stream: Queue
    ) -> None:
        (queries, keys), (dq, dk, dv) = self._flashes, results
        row_stats = views.new(stream, (*dq.shape[:3], tiles.ROW_STATS_BYTES), dtypes.UINT8)
        if row_tiles := ceil_div(self._problem.group_rows, _PREPROCESS_ROWS):
            saved = inputs.dout, Heads.of(operands.output), Heads.of(operands.stats)
            arguments = _PreprocessArguments(row_stats, *saved, dv.shape[3], problem, Divisor.of(row_tiles))
            blocks = row_tiles * math.prod(dk.shape[:2])
            launch(stream, _PREPROCESS.also(type=dq.dtype), blocks, _PREPROCESS_THREADS, arguments)
        queries(stream, Heads.of(dq), dq.shape[3], row_stats, inputs, problem)
        keys(stream, Heads.of(dk), dk.shape[3], Heads.of(dv), dv.shape[3], row_stats, inputs, problem)


def _runners(problem: AttentionProblem) -> Iterator[_Runner]:
    info, is_busy = problem.device.info, bool(problem.mask or problem.settings.dropout)
    names = (tiles.QUERIES, tiles.KEYS) if problem.is_backward else (tiles.FORWARD,)
    kernels = [Kernel.of(info, name, problem.dtype, problem.q.shape[3], problem.v.shape[3], is_busy) for name in names]
    few_rows = not problem.is_backward and problem.group_rows <= _FEW_ROWS
    choices = {kernel: tiles.choices(info, kernel, few_rows) for kernel in kernels}
    for rank in range(len(choices[kernels[0]])):
        yield _Runner(problem, [_Flash(problem, kernel, shapes[: rank + 1][-1]) for kernel, shapes in choices.items()])


def _refusal(problem: AttentionProblem) -> str | None:
    parts = ceil_div(max(problem.q.shape[3], problem.v.shape[3], 1), 64)
    if any(math.prod(each.shape[:3]) * parts > MAX_EXTENT for each in (problem.q, problem.k)):
        return f"takes at most {MAX_EXTENT:,} rows of 64 features in an operand"
    return None


def _reservation(problem: AttentionProblem) -> str | None:
    if problem.settings.dropout and not (cudnn.CUDNN.reservation(problem) or cudnn.CUDNN.refusal(problem)):
        return "would drop other weights than cudnn does"
    return None


PORTABLE = Implementation("portable", _runners, _refusal, _default_variants, _reservation)
