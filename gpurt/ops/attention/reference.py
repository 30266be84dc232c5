"""Attention in NumPy: the cpu device's implementation, and the op's definition."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpurt.families import host
from gpurt.operands import Values
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, as_tuple
from gpurt.runtime import View, copies, host_view

_SCORES_AT_ONCE = 1 << 22


def drop_threshold(dropout: float) -> int:
    return min(round(dropout * 2**32), 2**32 - 1)


def kept(seed: int, rows: Values, keys: int, dropout: float) -> Values:
    """Which weights dropout keeps, by the hash in problem.cuh. ``rows`` count through the batch, heads and queries."""
    row_seed = np.full(rows.shape, (seed + 1) * 0x9E3779B97F4A7C15 % 2**64, np.uint64)
    for salt in (np.uint64(0), rows.astype(np.uint64), np.uint64(0)):
        row_seed = (row_seed ^ row_seed >> np.uint64(29) ^ salt) * np.uint64(0xD6E8FEB86659FD93)
    key_salts = np.arange(keys, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = (row_seed >> np.uint64(32)).astype(np.uint32)[:, None] ^ key_salts
    for _ in range(2):
        bits = (bits ^ bits >> np.uint32(16)) * np.uint32(0x45D9F3B)
    return np.asarray(bits ^ bits >> np.uint32(16) >= drop_threshold(dropout))


class _Blocks:
    """The scores, a few queries at a time, so that memory stays linear."""

    def __init__(self, problem: AttentionProblem, views: dict[str, Any], acc: type) -> None:
        self._problem, self._views, self._acc = problem, views, acc

    def __iter__(self) -> Iterator[tuple[Any, Any, Values, Values | int]]:
        """Where its queries lie, where its keys do, the scores, and what dropout multiplies their weights by."""
        problem, (batch, heads, longest, most_keys) = self._problem, self._problem.scores_shape
        for sample, head in itertools.product(range(batch), range(heads)):
            queries, keys = self._length("q_lengths", sample, longest), self._length("kv_lengths", sample, most_keys)
            diagonal = keys - queries if problem.settings.from_end else 0
            step = max(_SCORES_AT_ONCE // max(keys, 1), 1)
            for first in range(0, queries if keys else 0, step):
                rows = np.arange(first, min(first + step, queries))
                q_at, k_at = np.s_[sample, head, first : rows[-1] + 1], np.s_[sample, head // problem.group, :keys]
                distances = np.arange(keys) - rows[:, None] - diagonal
                gains = self._gains((sample * heads + head) * longest + rows, keys)
                yield q_at, k_at, self._scores(q_at, k_at, distances), gains

    def read(self, name: str, key: Any) -> Values:
        return np.asarray(self._views[name][key], self._acc)

    def _length(self, name: str, sample: int, longest: int) -> int:
        return longest if self._views[name] is None else min(max(int(self._views[name][sample]), 0), longest)

    def _scores(self, q_at: Any, k_at: Any, distances: Values) -> Values:
        settings, mask = self._problem.settings, self._views["mask"]
        scores = self.read("q", q_at) @ self.read("k", k_at).T * settings.scale
        if mask is not None:
            mask = np.broadcast_to(mask, self._problem.scores_shape)[q_at][:, : scores.shape[1]]
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(self._acc)
        left, right = (np.inf if side is None else side for side in settings.band)
        return np.where((distances >= -left) & (distances <= right), scores, -np.inf)

    def _gains(self, rows: Values, keys: int) -> Values | int:
        if not (dropout := self._problem.settings.dropout):
            return 1
        seed = int(np.asarray(self._views["seed"]).item()) % 2**64
        return np.asarray(kept(seed, rows, keys, dropout) / (1 - dropout), self._acc)


def _exponentials(scores: Values) -> tuple[Values, Values, Values]:
    """The unnormalised weights, and each row's largest score and sum."""
    row_max = scores.max(1, keepdims=True)
    weights = np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
    return weights, row_max, weights.sum(1, keepdims=True)


def _forward(problem: AttentionProblem, blocks: _Blocks, acc: type) -> list[Values]:
    out: Values = np.zeros(problem.out_shape, acc)
    stats: Values = np.full(problem.q.shape[:3], -np.inf, acc)
    for q_at, k_at, scores, gains in blocks:
        weights, row_max, total = _exponentials(scores)
        out[q_at] = np.where(total == 0, 0, weights * gains @ blocks.read("v", k_at) / total)
        stats[q_at] = (row_max + np.log(total))[:, 0]
    return [out, stats]


def _backward(problem: AttentionProblem, blocks: _Blocks, acc: type) -> list[Values]:
    gradients: list[Values] = [np.zeros(each.shape, acc) for each in (problem.q, problem.k, problem.v)]
    dq, dk, dv = gradients
    for q_at, k_at, scores, gains in blocks:
        stats, dout = blocks.read("stats", q_at)[:, None], blocks.read("dout", q_at)
        if problem.adds_mask:  # A huge one swallows the logarithm of the sum in a float32 stat.
            weights, _, total = _exponentials(scores)
            weights /= np.where(total == 0, 1, total)
        else:
            weights = np.exp(scores - np.where(stats == -np.inf, np.inf, stats))
        delta = (dout * blocks.read("output", q_at)).sum(1, keepdims=True)
        slopes = weights * (dout @ blocks.read("v", k_at).T * gains - delta) * problem.settings.scale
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
