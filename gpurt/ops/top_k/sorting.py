"""A merge sort in global memory, for a k too large for one block to sort."""

from typing import NamedTuple

from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.top_k import arguments
from gpurt.ops.top_k.arguments import Batch, Order, Result, Rows
from gpurt.ops.top_k.batches import Method
from gpurt.ops.top_k.problem import TopKProblem
from gpurt.runtime import Queue, View, launch
from gpurt.symbols import minimum

_SORT_THREADS, _MERGE_THREADS = 512, 256  # as in sort_runs.cu and merge_runs.cu
_FIRST_RUN = 2048


class _Runs(NamedTuple):
    from_: View | None
    to: View | None  # None in the last pass, which writes the result instead
    count: int  # type: ignore[assignment]
    k: int
    length: int
    blocks: int


class _SortArguments(NamedTuple):
    x: Rows
    order: Order
    result: Result
    runs: _Runs


class _MergeArguments(NamedTuple):
    x: Rows
    result: Result
    runs: _Runs


def variants(itemsize: int) -> list[Variant]:
    kernels = {"sort_runs": _SortArguments, "merge_runs": _MergeArguments}
    return [arguments.variant(name, name, each, itemsize) for name, each in kernels.items()]


def scratch(count: int, itemsize: int) -> dict[str, int]:
    """The two lists between which a sort of ``count`` entries goes back and forth."""
    return dict.fromkeys(("entries", "spare"), count * arguments.entry_bytes(itemsize))


def sort(batch: Batch, stream: Queue, is_selected: bool) -> None:
    """Write the result from the k selected entries in the scratch, or else from whole rows."""
    x, (rows, k), length = Rows.of(batch.x), batch.result.values.shape, _FIRST_RUN
    count, here, there = k if is_selected else x.length, batch.scratch["spare"], batch.scratch["entries"]
    first, merge = variants(batch.x.itemsize)
    blocks, shared = ceil_div(count, length), length * arguments.entry_bytes(batch.x.itemsize)
    runs = _Runs(there if is_selected else None, here if length < count else None, count, k, length, blocks)
    launch(stream, first, rows * blocks, _SORT_THREADS, _SortArguments(x, batch.order, batch.result, runs), shared)
    while length < count:
        blocks = ceil_div(minimum(ceil_div(count, length) * minimum(length, k), count), _MERGE_THREADS)
        runs = _Runs(here, there if 2 * length < count else None, count, k, length, blocks)
        launch(stream, merge, rows * blocks, _MERGE_THREADS, _MergeArguments(x, batch.result, runs))
        here, there, length = there, here, 2 * length


class WholeSort(Method):
    name, description = "sort", "a merge sort of each row"

    def __init__(self, problem: TopKProblem) -> None:
        super().__init__(problem, **scratch(problem.length, problem.x.dtype.itemsize))

    def run(self, batch: Batch, stream: Queue) -> None:
        sort(batch, stream, is_selected=False)
