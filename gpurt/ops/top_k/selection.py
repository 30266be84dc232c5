"""A block for each row, through kernels_src/top_k/select.cu. For long rows, maxima.cu first tells it where to look."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, next_power_of_two, round_up
from gpurt.operands import CHUNK_BYTES
from gpurt.ops.top_k import arguments, sorting
from gpurt.ops.top_k.arguments import RUN, Batch, Order, Result, Rows
from gpurt.ops.top_k.batches import Method
from gpurt.ops.top_k.problem import TopKProblem
from gpurt.runtime import Queue, View, launch
from gpurt.symbols import apply, maximum, minimum

_MAXIMA_THREADS, _IN_FLIGHT = 256, 4  # as in maxima.cu
_FEWEST_THREADS, _MOST_THREADS, _HISTOGRAM_BYTES = 64, 1024, 16  # the last for each thread
_LIST_BYTES = 32 << 10  # With the histogram and the groups, it fits the smallest shared memory.
_RESIDENT_THREADS = 1024  # on one multiprocessor
_WORTH_A_LAUNCH = 8192  # A block searches fewer elements than this in the time that a launch takes.


class _MaximaArguments(NamedTuple):
    x: Rows
    order: Order
    out: View
    out_stride: int
    rows: int
    groups: int
    log2_lanes: int


class _SelectArguments(NamedTuple):
    x: Rows
    order: Order
    result: Result
    maxima: Rows
    spilled: View | None
    spilled_groups: View | None
    k: int
    capacity: int
    group_capacity: int
    group_bits: int


def variants(itemsize: int) -> tuple[Variant, Variant, Variant]:
    """The kernel for the maxima, and the selection without and with unrolled loads."""
    select = arguments.variant("select", "select_first", _SelectArguments, itemsize)
    maxima = arguments.variant("maxima", "maxima", _MaximaArguments, itemsize)
    return maxima, select.also(in_flight=1), select.also(in_flight=_IN_FLIGHT)


def _maxima_run(itemsize: int) -> int:
    return min(max(CHUNK_BYTES // itemsize, RUN), 2 * RUN)


def sorts_on_chip(problem: TopKProblem) -> bool:
    return minimum(2 * problem.k, problem.length) * arguments.entry_bytes(problem.x.dtype.itemsize) <= _LIST_BYTES


def _searched(problem: TopKProblem, group: int) -> int:
    """The longest list that a block goes through."""
    return maximum(ceil_div(problem.length, group), problem.k * group) if group else problem.length


class Selection(Method):
    """``group`` is how many adjacent elements share a maximum, or 0 to search whole rows."""

    def __init__(self, problem: TopKProblem, group: int, threads: int) -> None:
        k, itemsize = problem.k, problem.x.dtype.itemsize
        self._group, self._threads, self._spills = group, threads, not sorts_on_chip(problem)
        self._groups, self._group_capacity = (ceil_div(problem.length, group), k + k // 8 + 8) if group else (0, 0)
        scratch = {"maxima": round_up(self._groups, RUN) * arguments.key_bytes(itemsize)} if group else {}
        if self._spills:
            scratch |= {"groups": 4 * self._group_capacity, **sorting.scratch(k, itemsize)}
        super().__init__(problem, **scratch)

    @property
    def name(self) -> str:
        return f"{f'groups of {self._group}' if self._group else 'whole rows'}, {self._threads} threads"

    @property
    def description(self) -> str:
        before = f"the maxima of groups of {self._group}, then " if self._group else ""
        return f"{before}a radix select by {self._threads} threads for each row{', then a merge sort' * self._spills}"

    def run(self, batch: Batch, stream: Queue) -> None:
        x, rows, k, group, threads = batch.x, batch.x.shape[0], self.problem.k, self._group, self._threads
        find_maxima, plain, unrolled = variants(x.itemsize)
        maxima = Rows(None, 0, 0, False)
        if found := batch.scratch.get("maxima"):
            maxima, run = Rows(found, round_up(self._groups, RUN), self._groups, True), _maxima_run(x.itemsize)
            lanes = group // (run * _IN_FLIGHT)
            sizes = maxima.stride, rows, maxima.length, lanes.bit_length() - 1
            first = _MaximaArguments(Rows.of(x, run), batch.order, found, *sizes)
            launch(stream, find_maxima, ceil_div(rows * maxima.length * lanes, _MAXIMA_THREADS), _MAXIMA_THREADS, first)

        capacity = k if self._spills else minimum(maximum(2 * k, 256), x.shape[1])
        on_chip = 0 if self._spills else capacity * arguments.entry_bytes(x.itemsize) + 4 * self._group_capacity
        spilled = batch.scratch.get("entries"), batch.scratch.get("groups")
        sizes = k, capacity, self._group_capacity, (group or 1).bit_length() - 1
        given = _SelectArguments(Rows.of(x), batch.order, batch.result, maxima, *spilled, *sizes)
        # Unrolled loads are only more code to fetch where a thread has a run or two.
        select = unrolled if _searched(self.problem, group) > 2 * RUN * threads else plain
        launch(stream, select, rows, threads, given, threads * _HISTOGRAM_BYTES + on_chip)
        if self._spills:
            sorting.sort(batch, stream, is_selected=True)


def _group_sizes(problem: TopKProblem) -> Iterator[int]:
    """The best guess first. A block reads the maxima three times and k groups once, and those should balance."""
    length, k, info = problem.length, problem.k or 1, problem.device.info
    is_long = length > _WORTH_A_LAUNCH or (length > _WORTH_A_LAUNCH // 4 and problem.rows > 8 * info.multiprocessors)
    if not is_long:
        yield 0
    least, has_groups = _maxima_run(problem.x.dtype.itemsize) * _IN_FLIGHT, False
    best = minimum(maximum(next_power_of_two(apply(math.isqrt, length // k)), least), most := least * info.warp_size)
    for size in (best, 2 * best, best // 2):
        if least <= size <= most and 2 * k * size <= length and (is_long or not has_groups):
            has_groups = True
            yield size
    if is_long and not (has_groups and length > 16 * _WORTH_A_LAUNCH):
        yield 0


def methods(problem: TopKProblem) -> Iterator[Selection]:
    # Few rows take large blocks, for their latency. Many take small ones, which lose less at barriers.
    share = _RESIDENT_THREADS * problem.device.info.multiprocessors // (problem.rows or 1)
    for group in _group_sizes(problem):
        searched = _searched(problem, group)
        wanted = maximum(minimum(searched // RUN, share), searched // 64, problem.k // 4, _FEWEST_THREADS)
        best = minimum(next_power_of_two(wanted), _MOST_THREADS)
        for threads in (best, best // 2, 2 * best, best // 4):
            if _FEWEST_THREADS <= threads <= _MOST_THREADS:
                yield Selection(problem, group, threads)


def leaves_chip_idle(problem: TopKProblem) -> bool:
    """Whether a few blocks would each go through most of a long row, which the whole chip sorts sooner."""
    searched = _searched(problem, next(_group_sizes(problem)))
    fair_share = problem.rows * problem.length / problem.device.info.multiprocessors
    return searched > 16 * _WORTH_A_LAUNCH and searched > 16 * fair_share
