"""Stages attention for a ragged cuDNN graph, whose one plan serves every length up to a power of four.

Such a graph reads each sequence's length and offset from the device, and touches no row outside them. So it also takes
``lengths`` and packed sequences where they lie.

The plan fixes the stride between heads. That suits operands that keep a token's heads together. In any other layout
that stride changes with the length, so the heads are folded into the batch: each becomes a sequence with one head.
The backward pass spends about half a microsecond on each sequence, so it transposes many short ones instead.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from gpurt import dtypes, layout, symbols
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div, next_power_of_two
from gpurt.libraries.cudnn_graph import Form
from gpurt.operands import Spec, staging
from gpurt.ops.attention.cudnn_graphs import OFFSETS, Layouts
from gpurt.ops.attention.cudnn_shapes import SHORTEST_PLAN, planned_length
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, as_tuple
from gpurt.ops.attention.structs import Heads, Lengths, lengths_or_totals
from gpurt.runtime import Queue, View, launch, views

_HEADS_TOGETHER = 0, 2, 1, 3
_MANY_FOLDED = 128  # With fewer sequences times heads, folding costs less than launching the copies.
_THREADS, _FINISH_ROWS = 256, 32  # as in the kernels
_OF_KEYS = "k", "v", "dk", "dv", "dk_heads", "dv_heads"


class _Sequences(NamedTuple):
    own: Lengths
    other: Lengths
    count_: int
    is_packed: bool


class _Offsets(NamedTuple):
    data: View | None
    strides: Annotated[Ints, 3]


class _Tables(NamedTuple):
    q_lengths: View
    kv_lengths: View
    q: _Offsets
    k: _Offsets
    v: _Offsets
    output: _Offsets
    stats: _Offsets
    dout: _Offsets
    dk: _Offsets
    dv: _Offsets
    entries: int
    folded_heads: Divisor
    group: Divisor


class _StatsCopy(NamedTuple):
    to: Heads
    delta: Heads
    source: Heads
    heads: Divisor
    tiles: Divisor
    blocks: int


class _PrepareArguments(NamedTuple):
    tables: _Tables
    sequences: _Sequences
    copy: _StatsCopy


class _FinishArguments(NamedTuple):
    to: Heads
    source: Heads
    stats: Heads
    sequences: _Sequences
    filler: float
    features: int
    group: int
    block_heads: int
    tiles: Divisor
    head_blocks: Divisor


_PREPARE = Variant("attention/ragged_prepare.cu", "ragged_prepare", _PrepareArguments)
_FINISH = Variant("attention/ragged_finish.cu", "ragged_finish", _FinishArguments)
VARIANTS = [_PREPARE, _FINISH.also(type=dtypes.BFLOAT16)]


def planned_sequences(problem: AttentionProblem) -> int:
    return symbols.decide(next_power_of_two, problem.sequence_count)


def order_like(operand: Spec) -> Ints | None:
    """The order of the axes for a dense array that keeps a token's heads together if ``operand`` does."""
    return _HEADS_TOGETHER if operand.strides[1] < operand.strides[2] else None


@contextlib.contextmanager
def staged(
    problem: AttentionProblem, operands: AttentionOperands, out: View | tuple[View, ...], stream: Queue
) -> Iterator[tuple[Layouts, dict[str, View]]]:
    """Yield what shapes the graph, and every array that it names. Afterwards, complete the results in ``out``."""
    names = ("dq", "dk", "dv") if problem.is_backward else ("output", "stats")
    results = dict(zip(names, as_tuple(out), strict=False))
    call = _Call(problem, operands, results, stream)
    call.prepare(operands.stats)
    yield call.layouts(), call.arrays
    for name, result in results.items():
        call.finish(name, result)


def _keeps_heads_together(array: View) -> bool:
    return array.shape[1] == 1 or array.steps[1] == array.shape[3]


def _is_worth_transposing(problem: AttentionProblem) -> bool:
    """Whether copies that keep a token's heads together cost less than folding the heads into the batch."""
    if not problem.is_backward or planned_sequences(problem) * problem.q.shape[1] < _MANY_FOLDED:
        return False
    return symbols.maximum(*problem.scores_shape[2:]) <= SHORTEST_PLAN * (problem.sequences or 1)


def _suitable_arrays(
    problem: AttentionProblem, operands: AttentionOperands, results: dict[str, View], stream: Queue
) -> dict[str, View]:
    """The operands and the results but for the stats, with scratch in place of those that cuDNN cannot take."""
    inputs = {name: array for name in ("q", "k", "v", "dout", "output") if (array := getattr(operands, name))}
    given = {name: array for name, array in (inputs | results).items() if name != "stats"}
    transposes = not all(map(_keeps_heads_together, given.values())) and _is_worth_transposing(problem)
    order = _HEADS_TOGETHER if transposes else order_like(problem.q)

    def suits(name: str, array: View) -> bool:
        """A gradient must be dense, since scratch of its size takes its strides."""
        spec, is_gradient = Spec.of(array), problem.is_backward and name in results
        fills = layout.is_dense(*spec[:2], spec.dtype.itemsize) if is_gradient else not spec.is_broadcast()
        return spec.is_chunked(3) and fills and (not transposes or _keeps_heads_together(array))

    arrays = {
        name: array if suits(name, array) else views.new(stream, array.shape, array.dtype, order)
        for name, array in given.items()
    }
    # cuDNN 9.19 finds dq's sums at q's offsets, whatever offsets they are given.
    if (dq := arrays.get("dq")) and not layout.same_layout(dq.shape, dq.strides, arrays["q"].strides):
        arrays["q"] = _scratch_like(dq, dq.dtype, stream)

    if copied := sorted(name for name in given if arrays[name] is not given[name]):
        stream.note(note := f"copied to suit it: {', '.join(copied)}")
        for name in filter(inputs.__contains__, copied):
            staging.copied_in(stream, inputs[name], arrays[name], note)
    return arrays


def _scratch_like(dense: View, dtype: dtypes.DType, stream: Queue) -> View:
    strides = tuple([step * dtype.itemsize for step in dense.steps])
    return views.new(stream, dense.shape, dtype).strided(dense.shape, strides)


class _Call:
    """The arrays of one call, by their names in the graph, and the launches before and after cuDNN's."""

    def __init__(
        self, problem: AttentionProblem, operands: AttentionOperands, results: dict[str, View], stream: Queue
    ) -> None:
        self._problem, self._stream = problem, stream
        batch, heads, queries, keys = problem.scores_shape
        self._queries, self._keys = (symbols.decide(planned_length, each) for each in (queries, keys))
        self.arrays = arrays = _suitable_arrays(problem, operands, results, stream)
        self._folded_heads = 1 if all(map(_keeps_heads_together, arrays.values())) else heads
        self._entries = planned_sequences(problem) * self._folded_heads

        sides = lengths_or_totals(problem, operands, stream)
        self._sequences = _Sequences(*sides, problem.sequences or batch, problem.is_packed)

        # A head's stats are as long as the plan's, so that their stride does not change with the length either. Unless
        # they are packed they then need no offsets, without which cuDNN's backward pass finds delta twice as fast.
        self._has_dense_stats = problem.is_backward and not problem.is_packed
        rows = planned_sequences(problem) if self._has_dense_stats else batch, heads, self._queries, 1
        for name in ("stats", "delta") if problem.is_backward else ("stats",):
            arrays[name] = views.new(stream, rows, dtypes.FLOAT32)
        if problem.is_backward:
            arrays["dq_sums"] = _scratch_like(arrays["dq"], dtypes.FLOAT32, stream)
        # With grouped heads, cuDNN makes dk and dv for each head of queries. It cannot add them up across its batch.
        for name in ("dk", "dv") if problem.is_backward and problem.group > 1 else ():
            shape = batch, heads, keys, arrays[name].shape[3]
            arrays[name if self._folded_heads > 1 else f"{name}_heads"] = views.new(stream, shape, problem.dtype)

    def prepare(self, stats: View | None) -> None:
        """Write the lengths and the offsets, and copy in the stats of a backward pass."""
        arrays, stream, (batch, heads, queries, _) = self.arrays, self._stream, self._problem.scores_shape

        def table(name: str, size: int, dtype: dtypes.DType) -> View:
            arrays[name] = views.new(stream, (size,), dtype)
            return arrays[name]

        def offsets(name: str) -> _Offsets:
            if name not in arrays or (name == "stats" and self._has_dense_stats):
                return _Offsets(None, (0, 0, 0))
            return _Offsets(table(OFFSETS[name], self._entries + 1, dtypes.INT64), arrays[name].steps[:3])

        lengths = [table(name, self._entries, dtypes.INT32) for name in ("q_lengths", "kv_lengths")]
        divisors = Divisor.of(self._folded_heads), Divisor.of(self._problem.group)
        tables = _Tables._make((*lengths, *map(offsets, _Tables._fields[2:10]), self._entries, *divisors))
        tiles = ceil_div(queries, _THREADS)
        copying = batch * heads * tiles if stats else 0
        rows = map(Heads.of, (arrays["stats"], arrays.get("delta"), stats))
        copy = _StatsCopy._make((*rows, Divisor.of(heads), Divisor.of(tiles), copying))
        blocks = symbols.maximum(copying, ceil_div(self._entries + 1, _THREADS))
        launch(stream, _PREPARE, blocks, _THREADS, _PrepareArguments(tables, self._sequences, copy))

    def layouts(self) -> Layouts:
        forms = tuple([(name, self._form(name, array)) for name, array in self.arrays.items()])
        return Layouts.of(forms, self._problem.settings, self._queries + self._keys)

    def finish(self, name: str, result: View) -> None:
        """Copy a result out of scratch if it is there, and fill the rows that cuDNN has left alone."""
        source, sequences = self.arrays[name], self._sequences
        if source is result and not (self._problem.has_lengths or self._problem.is_packed):
            return
        if name in _OF_KEYS:
            sequences = sequences._replace(own=sequences.other, other=sequences.own)
        batch, heads, rows = result.shape[:3]
        block_heads, tiles = heads if source is result else 1, ceil_div(rows, _FINISH_ROWS)  # Most rows need no work.
        given = _FinishArguments(
            Heads.of(result),
            Heads.of(source),
            Heads.of(self.arrays["stats"] if name == "output" else None),
            sequences,
            filler=-math.inf if name == "stats" else 0.0,
            features=source.shape[3],
            group=source.shape[1] // heads,
            block_heads=block_heads,
            tiles=Divisor.of(tiles),
            head_blocks=Divisor.of(heads // block_heads),
        )
        launch(self._stream, _FINISH.also(type=result.dtype), batch * (heads // block_heads) * tiles, _THREADS, given)

    def _form(self, name: str, array: View) -> Form:
        """How the graph sees an array. The offsets stand in for its batch stride."""
        if array.ndim == 1:
            return Form.dense((array.shape[0], 1, 1, 1), array.dtype)
        heads, features = 1 if self._folded_heads > 1 else array.shape[1], array.shape[3]
        rows = self._keys if name in _OF_KEYS else self._queries
        shape = self._entries, heads, rows, features
        if name in ("stats", "delta"):
            return Form.dense(shape, array.dtype)
        if name.endswith("_heads"):  # cuDNN multiplies the gradient's offsets by the group, so its rows' stride is too.
            row = self.arrays[name.removesuffix("_heads")].steps[2] * self._problem.group
        else:
            row = array.steps[2] if array.shape[2] > 1 else heads * features
        return Form(shape, (rows * row, features, row, 1), array.dtype)
