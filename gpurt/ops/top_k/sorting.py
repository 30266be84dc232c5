"""A merge sort in global memory, for a k too large for one block to sort."""

from __future__ import annotations

import struct

from gpurt import dtypes
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.top_k import arguments
from gpurt.ops.top_k.arguments import Batch
from gpurt.ops.top_k.problem import TopKProblem
from gpurt.runtime import arrays, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_SORT_THREADS, _MERGE_THREADS = 512, 256  # as in sort_runs.cu and merge_runs.cu
_FIRST_RUN = 2048
_RUNS = struct.Struct("QQ4I")


def variants(itemsize: int) -> list[Variant]:
    return [arguments.variant(name, name, itemsize) for name in ("sort_runs", "merge_runs")]


def new_entries(batch: Batch, count: int, stream: Stream) -> Array:
    shape = len(batch.x), count, arguments.entry_bytes(batch.x.itemsize)
    return arrays.new(stream, shape, dtypes.UINT8, purpose="scratch")


def sort(batch: Batch, selected: Array | None, stream: Stream) -> None:
    """Write the result from the ``selected`` entries, which are overwritten, or else from whole rows."""
    x, (rows, k) = batch.x, batch.values.shape
    count = x.shape[1] if selected is None else k
    length = _FIRST_RUN
    first, merge = (kernels.own(x.device, each) for each in variants(x.itemsize))
    here = new_entries(batch, count, stream)
    there = new_entries(batch, count, stream) if selected is None else selected
    source, result = batch.pack_rows(), batch.pack_result()
    reads, writes = [x._buffer], [each._buffer for each in (batch.values, batch.indices, here, there)]

    blocks, shared = ceil_div(count, length), length * arguments.entry_bytes(x.itemsize)
    target = here._ptr if length < count else 0  # the last pass writes the result instead
    runs = _RUNS.pack(0 if selected is None else there._ptr, target, count, k, length, blocks)
    first._submit(stream, rows * blocks, _SORT_THREADS, shared, (source, batch.order, result, runs), reads, writes)
    while length < count:
        blocks = ceil_div(min(ceil_div(count, length) * min(length, k), count), _MERGE_THREADS)
        target = there._ptr if 2 * length < count else 0
        runs = _RUNS.pack(here._ptr, target, count, k, length, blocks)
        merge._submit(stream, rows * blocks, _MERGE_THREADS, 0, (source, result, runs), reads, writes)
        here, there, length = there, here, 2 * length


class WholeSort:
    name, description = "sort", "a merge sort of each row"

    def __init__(self, problem: TopKProblem) -> None:
        self.row_bytes = 2 * problem.length * arguments.entry_bytes(problem.x.dtype.itemsize)

    def __call__(self, batch: Batch, stream: Stream) -> None:
        sort(batch, None, stream)
