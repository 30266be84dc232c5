"""A block for each row, through kernels_src/top_k/select.cu. For long rows, maxima.cu first tells it where to look."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, round_up
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.specs import bucket
from gpurt.ops.top_k import arguments, sorting
from gpurt.ops.top_k.arguments import ROWS, RUN, Batch
from gpurt.ops.top_k.problem import TopKProblem
from gpurt.runtime import arrays, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_MAXIMA_THREADS, _IN_FLIGHT = 256, 4  # as in maxima.cu
_FEWEST_THREADS, _MOST_THREADS, _HISTOGRAM_BYTES = 64, 1024, 16  # the last for each thread
_LIST_BYTES = 32 << 10  # with the histogram and the groups, it fits the smallest shared memory
_RESIDENT_THREADS = 1024  # on one multiprocessor
_WORTH_A_LAUNCH = 8192  # a block searches fewer elements in the time of one


def _maxima_variant(itemsize: int) -> Variant:
    return arguments.variant("maxima", "maxima", itemsize)


def _select_variant(itemsize: int, in_flight: int) -> Variant:
    return arguments.variant("select", "select_first", itemsize, in_flight=in_flight)


def variants(itemsize: int) -> list[Variant]:
    return [_maxima_variant(itemsize), _select_variant(itemsize, 1), _select_variant(itemsize, _IN_FLIGHT)]


def _maxima_run(itemsize: int) -> int:
    return min(max(CHUNK_BYTES // itemsize, RUN), 2 * RUN)


def sorts_on_chip(problem: TopKProblem) -> bool:
    return min(2 * problem.k, problem.length) * arguments.entry_bytes(problem.x.dtype.itemsize) <= _LIST_BYTES


def _searched(problem: TopKProblem, group: int) -> int:
    """The longest list that a block goes through."""
    return max(ceil_div(problem.length, group), problem.k * group) if group else problem.length


class Selection:
    """``group`` is how many adjacent elements share a maximum, or 0 to search whole rows."""

    def __init__(self, problem: TopKProblem, group: int, threads: int) -> None:
        k, itemsize = problem.k, problem.x.dtype.itemsize
        self._k, self._group, self._threads = k, group, threads
        self._spills = not sorts_on_chip(problem)
        self._groups = ceil_div(problem.length, group) if group else 0
        self._group_room = k + k // 8 + 8 if group else 0
        self._room = k if self._spills else min(max(2 * k, 256), problem.length)

        entries, groups = self._room * arguments.entry_bytes(itemsize), 4 * self._group_room
        self._shared = threads * _HISTOGRAM_BYTES + (0 if self._spills else entries + groups)
        self._maxima_bytes = round_up(self._groups, RUN) * arguments.key_bytes(itemsize)
        self.row_bytes = self._maxima_bytes + (2 * entries + groups if self._spills else 0)
        # Unrolled loads are only more code to fetch where a thread has a run or two.
        self._variant = _select_variant(itemsize, _IN_FLIGHT if _searched(problem, group) > 2 * RUN * threads else 1)

        self.name = f"groups of {group}, {threads} threads" if group else f"whole rows, {threads} threads"
        steps = [f"the maxima of groups of {group}"] if group else []
        steps.append(f"a radix select by {threads} threads for each row")
        if self._spills:
            steps.append("a merge sort")
        self.description = ", then ".join(steps)

    def __call__(self, batch: Batch, stream: Stream) -> None:
        x, rows = batch.x, len(batch.x)
        reads, writes = [x._buffer], [batch.values._buffer, batch.indices._buffer]
        maxima, lists, selected = bytes(ROWS.size), (0, 0), None
        if self._group:
            found = self._find_maxima(batch, stream)
            maxima = ROWS.pack(found._ptr, round_up(self._groups, RUN), self._groups, True)
            reads.append(found._buffer)
        if self._spills:
            selected = sorting.new_entries(batch, self._k, stream)
            groups = arrays.new(stream, (rows, max(self._group_room, 1)), dtypes.INT32, purpose="scratch")
            lists, writes = (selected._ptr, groups._ptr), [selected._buffer, groups._buffer]
        sizes = self._k, self._room, self._group_room, max(self._group.bit_length() - 1, 0)
        values = batch.pack_rows(), batch.order, batch.pack_result(), maxima, *lists, *sizes
        kernels.own(x.device, self._variant)._submit(stream, rows, self._threads, self._shared, values, reads, writes)
        if self._spills:
            sorting.sort(batch, selected, stream)

    def _find_maxima(self, batch: Batch, stream: Stream) -> Array:
        x, rows, run = batch.x, len(batch.x), _maxima_run(batch.x.itemsize)
        found = arrays.new(stream, (rows, self._maxima_bytes), dtypes.UINT8, purpose="scratch")
        team = self._group // (run * _IN_FLIGHT)
        sizes = round_up(self._groups, RUN), rows, self._groups, team.bit_length() - 1
        values = batch.pack_rows(run), batch.order, found._ptr, *sizes
        blocks = ceil_div(rows * self._groups * team, _MAXIMA_THREADS)
        kernel = kernels.own(x.device, _maxima_variant(x.itemsize))
        kernel._submit(stream, blocks, _MAXIMA_THREADS, 0, values, [x._buffer], [found._buffer])
        return found


def _group_sizes(problem: TopKProblem) -> list[int]:
    """The best guess first. A block reads the maxima three times and k groups once, and those should balance."""
    length, k, info = problem.length, max(problem.k, 1), problem.device.info
    least = _maxima_run(problem.x.dtype.itemsize) * _IN_FLIGHT
    most = least * info.warp_size
    best = min(max(bucket(math.isqrt(length // k)), least), most)
    sizes = [size for size in (best, 2 * best, best // 2) if least <= size <= most and 2 * k * size <= length]
    if length > 16 * _WORTH_A_LAUNCH and sizes:
        return sizes
    is_long = length > _WORTH_A_LAUNCH // (4 if problem.rows > 8 * info.multiprocessors else 1)
    return [*sizes, 0] if is_long else [0, *sizes[:1]]


def methods(problem: TopKProblem) -> Iterator[Selection]:
    # Few rows take large blocks, for their latency. Many take small ones, which lose less at barriers.
    share = _RESIDENT_THREADS * problem.device.info.multiprocessors // max(problem.rows, 1)
    for group in _group_sizes(problem):
        searched = _searched(problem, group)
        best = bucket(max(min(searched // RUN, share), searched // 64, problem.k // 4))
        best = min(max(best, _FEWEST_THREADS), _MOST_THREADS)
        for threads in (best, best // 2, 2 * best, best // 4):
            if _FEWEST_THREADS <= threads <= _MOST_THREADS:
                yield Selection(problem, group, threads)


def leaves_chip_idle(problem: TopKProblem) -> bool:
    """Whether a few blocks would each go through most of a long row, which the whole chip sorts sooner."""
    searched = _searched(problem, _group_sizes(problem)[0])
    fair_share = problem.rows * problem.length / problem.device.info.multiprocessors
    return searched > 16 * max(_WORTH_A_LAUNCH, fair_share)
