"""Short rows and a small k, in one launch of kernels_src/top_k/short_rows.cu."""

from __future__ import annotations

from collections.abc import Iterator

from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.specs import bucket
from gpurt.ops.top_k import arguments
from gpurt.ops.top_k.arguments import Batch
from gpurt.ops.top_k.problem import TopKProblem
from gpurt.runtime import kernels
from gpurt.runtime.streams import Stream

_THREADS = 128  # as in short_rows.cu
_MOST_RANKED = 16  # winners for each lane, which bounds the shared memory


def variant(itemsize: int, held: int, k: int) -> Variant:
    return arguments.variant("short_rows", "short_rows", itemsize, held=held, kept=max(bucket(k), 2))


class ShortRows:
    row_bytes = 0

    def __init__(self, problem: TopKProblem, held: int, team: int) -> None:
        self.name = f"{held} held"
        self.description = f"{team} lanes hold each row in registers"
        itemsize, self._k, self._team = problem.x.dtype.itemsize, problem.k, team
        self._variant = variant(itemsize, held, problem.k)
        self._shared = _THREADS // team * (problem.k | 1) * arguments.entry_bytes(itemsize)

    def __call__(self, batch: Batch, stream: Stream) -> None:
        x, rows = batch.x, len(batch.x)
        values = batch.pack_rows(), batch.order, batch.pack_result(), rows, self._k, self._team.bit_length() - 1
        blocks, writes = ceil_div(rows * self._team, _THREADS), [batch.values._buffer, batch.indices._buffer]
        kernel = kernels.own(x.device, self._variant)
        kernel._submit(stream, blocks, _THREADS, self._shared, values, [x._buffer], writes)


def methods(problem: TopKProblem) -> Iterator[ShortRows]:
    for held in (16, 32, 8):
        team = bucket(max(ceil_div(problem.length, held), ceil_div(problem.k, _MOST_RANKED)))
        if problem.k <= held and team <= problem.device.info.warp_size:
            yield ShortRows(problem, held, team)
