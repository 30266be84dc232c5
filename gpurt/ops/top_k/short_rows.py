"""Short rows and a small k, in one launch of kernels_src/top_k/short_rows.cu."""

from collections.abc import Iterator
from typing import NamedTuple

from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, next_power_of_two
from gpurt.ops.top_k import arguments
from gpurt.ops.top_k.arguments import Batch, Order, Result, Rows
from gpurt.ops.top_k.batches import Method
from gpurt.ops.top_k.problem import TopKProblem
from gpurt.runtime import Queue, launch
from gpurt.symbols import maximum

_THREADS = 128  # as in short_rows.cu
_MOST_RANKED = 16  # winners for each lane, which bounds the shared memory


class _Arguments(NamedTuple):
    x: Rows
    order: Order
    result: Result
    rows: int
    k: int
    log2_lanes: int


def variant(itemsize: int, held: int, k: int) -> Variant:
    kept = maximum(next_power_of_two(k), 2)
    return arguments.variant("short_rows", "short_rows", _Arguments, itemsize).also(held=held, kept=kept)


class ShortRows(Method):
    def __init__(self, problem: TopKProblem, held: int) -> None:
        super().__init__(problem)
        self._held, self.name = held, f"{held} held"
        self._lanes = next_power_of_two(maximum(ceil_div(problem.length, held), ceil_div(problem.k, _MOST_RANKED)))

    @property
    def description(self) -> str:
        return f"{self._lanes} lanes hold each row in registers"

    def run(self, batch: Batch, stream: Queue) -> None:
        x, rows, k, lanes = batch.x, batch.x.shape[0], self.problem.k, self._lanes
        given = _Arguments(Rows.of(x), batch.order, batch.result, rows, k, lanes.bit_length() - 1)
        shared = _THREADS // lanes * (k | 1) * arguments.entry_bytes(x.itemsize)
        launch(stream, variant(x.itemsize, self._held, k), ceil_div(rows * lanes, _THREADS), _THREADS, given, shared)


def methods(problem: TopKProblem) -> Iterator[ShortRows]:
    for held in (16, 32, 8):
        if problem.k <= held and problem.length <= held * problem.device.info.warp_size:
            yield ShortRows(problem, held)
