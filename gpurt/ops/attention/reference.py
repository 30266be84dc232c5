"""Attention in NumPy: the cpu device's implementation, and the op's definition."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpurt.families import host
from gpurt.operands import Values
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, as_tuple
from gpurt.runtime import View, copies, host_view

_SCORES_AT_ONCE = 1 << 22


def drop_threshold(dropout: float) -> int:
    return min(round(dropout * 2**32), 2**32 - 1)


def kept(seed: int, rows: Values, keys: int, dropout: float) -> Values:
    """Which weights dropout keeps, by the hash in sequence.cuh. ``rows`` count through the batch, heads and queries."""
    row_seed = np.full(rows.shape, (seed + 1) * 0x9E3779B97F4A7C15 % 2**64, np.uint64)
    for salt in (np.uint64(0), rows.astype(np.uint64), np.uint64(0)):
        row_seed = (row_seed ^ row_seed >> np.uint64(29) ^ salt) * np.uint64(0xD6E8FEB86659FD93)
    key_salts = np.arange(keys, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = (row_seed >> np.uint64(32)).astype(np.uint32)[:, None] ^ key_salts
    for _ in range(2):
        bits = (bits ^ bits >> np.uint32(16)) * np.uint32(0x45D9F3B)
    return np.asarray(bits ^ bits >> np.uint32(16) >= drop_threshold(dropout))


class _Block(NamedTuple):
    """A few queries of one head and one sequence, and all that sequence's keys."""

    q_at: Any  # These two index the operands.
    k_at: Any
    scores: Values
    sink: Any
    cap_slopes: Values | int  # the derivative of the softcap at each score
    gains: Values | int  # what dropout multiplies each weight by


class _Blocks:
    """The scores, a few queries at a time, so that memory stays linear."""

    def __init__(self, problem: AttentionProblem, views: dict[str, Any], acc: type) -> None:
        self._problem, self._views, self._acc = problem, views, acc

    def __iter__(self) -> Iterator[_Block]:
        problem, (_, heads, longest, _) = self._problem, self._problem.scores_shape
        for (sample, queries, keys), head in itertools.product(self._sequences(), range(heads)):
            k_at, columns = self._keys(sample, head // problem.group, keys)
            sink = self.read("sinks", head) if problem.sinks else -np.inf
            diagonal = len(keys) - len(queries) if problem.settings.from_end else 0
            step = max(_SCORES_AT_ONCE // max(len(keys), 1), 1)
            for first in queries[::step]:
                rows = np.arange(first, min(first + step, queries.stop))
                q_at = np.s_[sample, head, first : rows[-1] + 1]
                scores, cap_slopes = self._capped_scores(q_at, k_at)
                scores = self._masked(scores, q_at, columns - (rows[:, None] - queries.start) - diagonal)
                gains = self._gains((sample * heads + head) * longest + rows, len(keys))
                yield _Block(q_at, k_at, scores, sink, cap_slopes, gains)

    def read(self, name: str, key: Any) -> Values:
        return np.asarray(self._views[name][key], self._acc)

    def _sequences(self) -> Iterator[tuple[int, range, range]]:
        """Yield each sequence's batch element, and the positions of its queries and of its keys."""
        batch, _, queries, keys = self._problem.scores_shape
        if self._problem.sequences is None:
            for sample in range(batch):
                counts = self._clipped("q_lengths", sample, queries), self._clipped("kv_lengths", sample, keys)
                yield sample, range(counts[0]), range(counts[1])
        else:
            yield from zip(itertools.repeat(0), self._packed("q_totals", queries), self._packed("kv_totals", keys))

    def _packed(self, name: str, longest: int) -> Iterator[range]:
        totals = (self._clipped(name, index, longest) for index in range(len(self._views[name])))
        return itertools.starmap(range, itertools.pairwise(itertools.accumulate(totals, max)))

    def _clipped(self, name: str, index: int, longest: int) -> int:
        return longest if self._views[name] is None else min(max(int(self._views[name][index]), 0), longest)

    def _keys(self, sample: int, head: int, keys: range) -> tuple[Any, Values]:
        """Where a sequence's keys lie, and their positions in it. Those on pages that do not exist are left out."""
        columns, table = np.arange(len(keys)), self._problem.page_table
        if not table:
            return np.s_[sample, head, keys.start : keys.stop], columns
        count, _, page_size, _ = self._problem.k.shape
        pages = np.reshape(self._views["page_table"], table.shape)[sample, columns // (page_size or 1)]
        exists = (pages >= 0) & (pages < count)
        return (pages[exists].astype(np.intp), head, columns[exists] % (page_size or 1)), columns[exists]

    def _capped_scores(self, q_at: Any, k_at: Any) -> tuple[Values, Values | int]:
        settings = self._problem.settings
        scores = self.read("q", q_at) @ self.read("k", k_at).T * settings.scale
        if settings.softcap is None:
            return scores, 1
        ratios = np.tanh(scores / settings.softcap)
        return ratios * settings.softcap, 1 - ratios**2

    def _masked(self, scores: Values, q_at: Any, distances: Values) -> Values:
        if (mask := self._views["mask"]) is not None:
            mask = np.broadcast_to(mask, self._problem.scores_shape)[q_at][:, : scores.shape[1]]
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(self._acc)
        left, right = (np.inf if side is None else side for side in self._problem.settings.band)
        return np.where((distances >= -left) & (distances <= right), scores, -np.inf)

    def _gains(self, rows: Values, keys: int) -> Values | int:
        if not (dropout := self._problem.settings.dropout):
            return 1
        seed = int(np.asarray(self._views["seed"]).item()) % 2**64
        return np.asarray(kept(seed, rows, keys, dropout) / (1 - dropout), self._acc)


def _exponentials(scores: Values, sink: Any) -> tuple[Values, Values, Values]:
    """The unnormalised weights, and each row's largest score and sum, both of which count the sink."""
    row_max = np.maximum(scores.max(1, keepdims=True, initial=-np.inf), sink)
    base = np.where(row_max == -np.inf, 0, row_max)
    weights = np.exp(scores - base)
    return weights, row_max, weights.sum(1, keepdims=True) + np.exp(sink - base)


def _forward(problem: AttentionProblem, blocks: _Blocks, acc: type) -> list[Values]:
    out: Values = np.zeros(problem.out_shape, acc)
    stats: Values = np.full(problem.q.shape[:3], -np.inf, acc)
    for q_at, k_at, scores, sink, _, gains in blocks:
        weights, row_max, total = _exponentials(scores, sink)
        out[q_at] = np.where(weights.any(1, keepdims=True), weights * gains @ blocks.read("v", k_at) / total, 0)
        stats[q_at] = (row_max + np.log(total))[:, 0]
    return [out, stats]


def _backward(problem: AttentionProblem, blocks: _Blocks, acc: type) -> list[Values]:
    gradients: list[Values] = [np.zeros(each.shape, acc) for each in (problem.q, problem.k, problem.v)]
    dq, dk, dv = gradients
    for q_at, k_at, scores, sink, cap_slopes, gains in blocks:
        stats, dout = blocks.read("stats", q_at)[:, None], blocks.read("dout", q_at)
        if problem.adds_mask:  # A huge one swallows the logarithm of the sum in a float32 stat.
            weights, _, total = _exponentials(scores, sink)
            weights /= np.where(total == 0, 1, total)
        else:
            weights = np.exp(scores - np.where(stats == -np.inf, np.inf, stats))
        delta = (dout * blocks.read("output", q_at)).sum(1, keepdims=True)
        slopes = weights * (dout @ blocks.read("v", k_at).T * gains - delta) * cap_slopes * problem.settings.scale
        dq[q_at] = slopes @ blocks.read("k", k_at)
        dk[k_at] += slopes.T @ blocks.read("q", q_at)
        dv[k_at] += (weights * gains).T @ dout
    return gradients


def prepare(
    problem: AttentionProblem, operands: AttentionOperands, out: View | tuple[View, ...], acc: type = np.float32
) -> host.Computation:
    """A function that computes ``out`` from the operands' values at the time."""
    views = operands._asdict() | {name: host_view(array) for name, array in operands.arrays().items()}
    targets = list(map(host_view, as_tuple(out)))

    @np.errstate(all="ignore")
    def compute() -> None:
        found = (_backward if problem.is_backward else _forward)(problem, _Blocks(problem, views, acc), acc)
        for target, values in zip(targets, found, strict=False):
            copies.assign(target, values)

    return compute


NUMPY = host.implementation("NumPy products in float32, for each head and block of queries", prepare)
