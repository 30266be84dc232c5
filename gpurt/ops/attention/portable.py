"""Flash attention and its backward pass on any device, through kernels_src/attention/."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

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
from gpurt.ops.attention.packing import PREPARE, PackedTiles
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, as_tuple
from gpurt.ops.attention.structs import ORDER_TOTALS, Extras, Heads, Lengths, Problem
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


class _Common(NamedTuple):
    """The arguments that all three flash kernels take."""

    inputs: _Operands
    problem: Problem
    extras: Extras


class _Scheduler(NamedTuple):
    splits: Divisor
    tiles: Divisor
    work_tiles: int
    packed_sequences: int = 0
    first_tiles: View | None = None


class _ForwardArguments(NamedTuple):
    out: Heads
    stats: Heads
    features: int
    operands: _Operands
    problem: Problem
    extras: Extras
    scheduler: _Scheduler


class _QueryArguments(NamedTuple):
    dq: Heads
    features: int
    row_stats: View
    operands: _Operands
    problem: Problem
    extras: Extras
    scheduler: _Scheduler


class _KeyArguments(NamedTuple):
    dk: Heads
    key_features: int
    dv: Heads
    value_features: int
    row_stats: View
    operands: _Operands
    problem: Problem
    extras: Extras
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
_PREPROCESS = _PREPROCESS.also(packed=False, paged=False)


class _Features(NamedTuple):
    """The options that a flash kernel is compiled for."""

    mask: DType | None = None
    sinks: DType | None = None
    drops: bool = False
    caps: bool = False
    packed: bool = False
    splits: bool = False

    @classmethod
    def of(cls, problem: AttentionProblem, name: str, splits: bool) -> Self:
        # The stats already count the sinks, so only a kernel that sums a softmax reads them.
        sums = name == tiles.FORWARD or (name == tiles.QUERIES and problem.adds_mask)
        mask, sinks = (each.dtype if each else None for each in (problem.mask, problem.sinks if sums else None))
        settings = problem.settings
        return cls(mask, sinks, bool(settings.dropout), settings.softcap is not None, problem.is_packed, splits)

    def variant(self, target: Target, kernel: Kernel, shape: Tiles) -> Variant:
        variant = _FLASH[kernel.name].also(**shape._asdict(), shared_bytes=shape.shared_bytes(target, kernel))
        out = dtypes.FLOAT32 if self.splits else kernel.dtype
        variant = variant.also(in_=kernel.dtype, out=out, head=kernel.head, value=kernel.value)
        variant = variant.also(mask=self.mask or dtypes.BOOL, has_mask=bool(self.mask), drops=self.drops)
        variant = variant.also(sink=self.sinks or dtypes.FLOAT32, has_sinks=bool(self.sinks), caps=self.caps)
        return variant.also(packed=self.packed, paged=kernel.is_paged)


def _default_variants(target: Target) -> list[Variant]:
    found = [each.also(type=dtypes.BFLOAT16) for each in (_COMBINE, _PREPROCESS, PREPARE)] + [ORDER_TOTALS]
    for name, decodes in [*((each, False) for each in _FLASH), (tiles.FORWARD, True)]:
        kernel = Kernel.of(target, name, dtypes.BFLOAT16, 128, 128)
        found.append(_Features(splits=decodes).variant(target, kernel, tiles.choices(target, kernel, decodes)[0]))
    return found


class _Flash:
    """The launch of one flash kernel, with one tile shape."""

    def __init__(self, problem: AttentionProblem, kernel: Kernel, shape: Tiles) -> None:
        info, (batch, _, queries, keys) = problem.device.info, problem.scores_shape
        self.shape, self._threads, self._shared = shape, shape.warps * info.warp_size, shape.shared_bytes(info, kernel)
        positions, group = (keys, 1) if kernel.name == tiles.KEYS else (queries, problem.group)
        sequences = problem.sequences
        self._packed = None if sequences is None else PackedTiles(sequences, positions, group, shape.rows)
        row_tiles = self._packed.most if self._packed else ceil_div(positions * group, shape.rows)
        work_tiles = batch * row_tiles * (problem.k.shape[1] * ceil_div(max(kernel.results), shape.out_features))
        splits = 1
        if kernel.name == tiles.FORWARD and not self._packed and problem.v.shape[3] and work_tiles:
            resident = info.multiprocessors * min(info.shared_bytes // self._shared, _MOST_RESIDENT_BLOCKS)
            splits = symbols.minimum(resident // work_tiles, keys // SHORTEST_SPLIT, _MOST_SPLITS)
        self.splits = splits = splits if splits > 1 else 1
        self._scheduler = _Scheduler(Divisor.of(splits), Divisor.of(row_tiles or 1), work_tiles * splits)
        self._variant = _Features.of(problem, kernel.name, splits > 1).variant(info, kernel, shape)

    def schedule(
        self, stream: Queue, totals: Lengths, results: Sequence[View], stats: View | None = None
    ) -> _Scheduler:
        """For packed sequences, it finds their tiles and clears the rows of the results that are in none."""
        if not self._packed:
            return self._scheduler
        first_tiles = self._packed.prepare(stream, totals, results, stats)
        return self._scheduler._replace(packed_sequences=self._packed.sequences, first_tiles=first_tiles)

    def __call__(self, stream: Queue, scheduler: _Scheduler, *arguments: Any) -> None:
        if blocks := scheduler.work_tiles:
            given = self._variant.arguments(*arguments, scheduler)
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
        problem, extras = Problem.of(self._problem, operands, stream), Extras.of(self._problem, operands, stream)
        q, k, v, dout = _in_chunks(operands, stream)
        mask = operands.mask and operands.mask.broadcast(self._problem.scores_shape)
        inputs = _Operands._make((*map(Heads.of, (q, k, v, dout, mask)), q.shape[3], v.shape[3]))
        common = _Common(inputs, problem, extras)
        if self._problem.is_backward:
            self._backward(operands, common, as_tuple(out), stream)
        else:
            self._forward(common, as_tuple(out), stream)

    def _forward(self, common: _Common, results: Sequence[View], stream: Queue) -> None:
        (flash,), (out, stats, *_) = self._flashes, map(Heads.of, (*results, None))
        batch, heads, queries, features = self._problem.out_shape
        scheduler = flash.schedule(stream, common.extras.query_totals, results[:1], stats.data)
        if flash.splits == 1:
            flash(stream, scheduler, out, stats, features, *common)
            return
        shapes = ((batch * flash.splits, heads, queries, width) for width in (features, 2))
        partials, partial_stats = (Heads.of(views.new(stream, shape, dtypes.FLOAT32)) for shape in shapes)
        flash(stream, scheduler, partials, partial_stats, features, *common)
        extents, size = map(Divisor.of, (features, queries, heads)), results[0].size
        arguments = _CombineArguments._make((out, stats, partials, partial_stats, *extents, size, flash.splits))
        variant = _COMBINE.also(type=self._problem.dtype)
        launch(stream, variant, ceil_div(size, _COMBINE_THREADS), _COMBINE_THREADS, arguments)

    def _backward(self, operands: AttentionOperands, common: _Common, results: Sequence[View], stream: Queue) -> None:
        (queries, keys), (dq, dk, dv) = self._flashes, results
        row_stats = views.new(stream, (*dq.shape[:3], tiles.ROW_STATS_BYTES), dtypes.UINT8)
        if row_tiles := ceil_div(self._problem.group_rows, _PREPROCESS_ROWS):
            saved = common.inputs.dout, Heads.of(operands.output), Heads.of(operands.stats)
            arguments = _PreprocessArguments(row_stats, *saved, dv.shape[3], common.problem, Divisor.of(row_tiles))
            blocks = row_tiles * math.prod(dk.shape[:2])
            launch(stream, _PREPROCESS.also(type=dq.dtype), blocks, _PREPROCESS_THREADS, arguments)
        scheduler = queries.schedule(stream, common.extras.query_totals, (dq,))
        queries(stream, scheduler, Heads.of(dq), dq.shape[3], row_stats, *common)
        scheduler = keys.schedule(stream, common.extras.key_totals, (dk, dv))
        keys(stream, scheduler, Heads.of(dk), dk.shape[3], Heads.of(dv), dv.shape[3], row_stats, *common)


def _runners(problem: AttentionProblem) -> Iterator[_Runner]:
    info, settings, sizes = problem.device.info, problem.settings, (problem.q.shape[3], problem.v.shape[3])
    is_busy = bool(problem.mask or problem.page_table or settings.dropout or settings.softcap is not None)
    names = (tiles.QUERIES, tiles.KEYS) if problem.is_backward else (tiles.FORWARD,)
    kernels = [Kernel.of(info, name, problem.dtype, *sizes, is_busy, bool(problem.page_table)) for name in names]
    sequences = 1 if problem.sequences is None else problem.sequences
    few_rows = not problem.is_backward and problem.group_rows <= _FEW_ROWS * sequences
    choices = {kernel: tiles.choices(info, kernel, few_rows) for kernel in kernels}
    for rank in range(len(choices[kernels[0]])):
        yield _Runner(problem, [_Flash(problem, kernel, shapes[: rank + 1][-1]) for kernel, shapes in choices.items()])


def _refusal(problem: AttentionProblem) -> str | None:
    parts = ceil_div(max(problem.q.shape[3], problem.v.shape[3], 1), 64)
    tiled = (problem.q,) if problem.page_table else (problem.q, problem.k)
    if any(math.prod(each.shape[:3]) * parts > MAX_EXTENT for each in tiled):
        return f"takes at most {MAX_EXTENT:,} rows of 64 features in an operand"
    return None


def _reservation(problem: AttentionProblem) -> str | None:
    if problem.settings.dropout and not (cudnn.CUDNN.reservation(problem) or cudnn.CUDNN.refusal(problem)):
        return "would drop other weights than cudnn does"
    return None


PORTABLE = Implementation("portable", _runners, _refusal, _default_variants, _reservation)
