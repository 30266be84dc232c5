"""Top-k on any device, through kernels_src/top_k/. There are three methods.

Short rows are sorted in registers. Otherwise a block selects from each row, and for long rows a pass that finds the
maxima of groups first tells it where to look. A k too large for one block to sort takes a merge sort in global memory.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation, Runner
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, next_power_of_two, round_up
from gpurt.operands import CHUNK_BYTES, MAX_EXTENT
from gpurt.ops.top_k.batches import RUN, Batch, Method, Order, Result, Rows
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem
from gpurt.runtime import Queue, View, launch
from gpurt.symbols import apply, maximum, minimum

_SHORT_THREADS, _SORT_THREADS, _MERGE_THREADS = 128, 512, 256  # as in short_rows.cu, sort_runs.cu and merge_runs.cu
_MOST_RANKED = 16  # winners for each lane of a short row, which bounds the shared memory
_FIRST_RUN = 2048
_MAXIMA_THREADS, _IN_FLIGHT = 256, 4  # as in maxima.cu
_FEWEST_THREADS, _MOST_THREADS, _HISTOGRAM_BYTES = 64, 1024, 16  # the last for each thread
_LIST_BYTES = 32 << 10  # With the histogram and the groups, it fits the smallest shared memory.
_RESIDENT_THREADS = 1024  # on one multiprocessor
_WORTH_A_LAUNCH = 8192  # A block searches fewer elements than this in the time that a launch takes.


def _variant(file: str, kernel: str, arguments: type, itemsize: int) -> Variant:
    return Variant(f"top_k/{file}.cu", kernel, arguments).also(bits=f"u{8 * itemsize}")


def _key_bytes(itemsize: int) -> int:
    return max(itemsize, 4)


def _entry_bytes(itemsize: int) -> int:
    return 2 * _key_bytes(itemsize)


class _ShortArguments(NamedTuple):
    x: Rows
    order: Order
    result: Result
    rows: int
    k: int
    log2_lanes: int


def _short_variant(itemsize: int, held: int, k: int) -> Variant:
    kept = maximum(next_power_of_two(k), 2)
    return _variant("short_rows", "short_rows", _ShortArguments, itemsize).also(held=held, kept=kept)


class _ShortRows(Method):
    def __init__(self, problem: TopKProblem, held: int) -> None:
        super().__init__(problem)
        self._held, self.name = held, f"{held} held"
        self._lanes = next_power_of_two(maximum(ceil_div(problem.length, held), ceil_div(problem.k, _MOST_RANKED)))

    @property
    def description(self) -> str:
        return f"{self._lanes} lanes hold each row in registers"

    def run(self, batch: Batch, stream: Queue) -> None:
        x, rows, k, lanes = batch.x, batch.x.shape[0], self.problem.k, self._lanes
        given = _ShortArguments(Rows.of(x), batch.order, batch.result, rows, k, lanes.bit_length() - 1)
        shared = _SHORT_THREADS // lanes * (k | 1) * _entry_bytes(x.itemsize)
        blocks = ceil_div(rows * lanes, _SHORT_THREADS)
        launch(stream, _short_variant(x.itemsize, self._held, k), blocks, _SHORT_THREADS, given, shared)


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


def _sort_variants(itemsize: int) -> list[Variant]:
    kernels = {"sort_runs": _SortArguments, "merge_runs": _MergeArguments}
    return [_variant(name, name, each, itemsize) for name, each in kernels.items()]


def _sort_scratch(count: int, itemsize: int) -> dict[str, int]:
    """The two lists between which a sort of ``count`` entries goes back and forth."""
    return dict.fromkeys(("entries", "spare"), count * _entry_bytes(itemsize))


def _sort(batch: Batch, stream: Queue, is_selected: bool) -> None:
    """Write the result from the k selected entries in the scratch, or else from whole rows."""
    x, (rows, k), length = Rows.of(batch.x), batch.result.values.shape, _FIRST_RUN
    count, here, there = k if is_selected else x.length, batch.scratch["spare"], batch.scratch["entries"]
    first, merge = _sort_variants(batch.x.itemsize)
    blocks, shared = ceil_div(count, length), length * _entry_bytes(batch.x.itemsize)
    runs = _Runs(there if is_selected else None, here if length < count else None, count, k, length, blocks)
    launch(stream, first, rows * blocks, _SORT_THREADS, _SortArguments(x, batch.order, batch.result, runs), shared)
    while length < count:
        blocks = ceil_div(minimum(ceil_div(count, length) * minimum(length, k), count), _MERGE_THREADS)
        runs = _Runs(here, there if 2 * length < count else None, count, k, length, blocks)
        launch(stream, merge, rows * blocks, _MERGE_THREADS, _MergeArguments(x, batch.result, runs))
        here, there, length = there, here, 2 * length


class _WholeSort(Method):
    name, description = "sort", "a merge sort of each row"

    def __init__(self, problem: TopKProblem) -> None:
        super().__init__(problem, **_sort_scratch(problem.length, problem.x.dtype.itemsize))

    def run(self, batch: Batch, stream: Queue) -> None:
        _sort(batch, stream, is_selected=False)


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


def _select_variants(itemsize: int) -> tuple[Variant, Variant, Variant]:
    """The kernel for the maxima, and the selection without and with unrolled loads."""
    select = _variant("select", "select_first", _SelectArguments, itemsize)
    maxima = _variant("maxima", "maxima", _MaximaArguments, itemsize)
    return maxima, select.also(in_flight=1), select.also(in_flight=_IN_FLIGHT)


def _maxima_run(itemsize: int) -> int:
    return min(max(CHUNK_BYTES // itemsize, RUN), 2 * RUN)


def _sorts_on_chip(problem: TopKProblem) -> bool:
    return minimum(2 * problem.k, problem.length) * _entry_bytes(problem.x.dtype.itemsize) <= _LIST_BYTES


def _searched(problem: TopKProblem, group: int) -> int:
    """The longest list that a block goes through."""
    return maximum(ceil_div(problem.length, group), problem.k * group) if group else problem.length


class _Selection(Method):
    """``group`` is how many adjacent elements share a maximum, or 0 to search whole rows."""

    def __init__(self, problem: TopKProblem, group: int, threads: int) -> None:
        k, itemsize = problem.k, problem.x.dtype.itemsize
        self._group, self._threads, self._spills = group, threads, not _sorts_on_chip(problem)
        self._groups, self._group_capacity = (ceil_div(problem.length, group), k + k // 8 + 8) if group else (0, 0)
        scratch = {"maxima": round_up(self._groups, RUN) * _key_bytes(itemsize)} if group else {}
        if self._spills:
            scratch |= {"groups": 4 * self._group_capacity, **_sort_scratch(k, itemsize)}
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
        find_maxima, plain, unrolled = _select_variants(x.itemsize)
        maxima = Rows(None, 0, 0, False)
        if found := batch.scratch.get("maxima"):
            maxima, run = Rows(found, round_up(self._groups, RUN), self._groups, True), _maxima_run(x.itemsize)
            lanes = group // (run * _IN_FLIGHT)
            sizes = maxima.stride, rows, maxima.length, lanes.bit_length() - 1
            first = _MaximaArguments(Rows.of(x, run), batch.order, found, *sizes)
            launch(stream, find_maxima, ceil_div(rows * maxima.length * lanes, _MAXIMA_THREADS), _MAXIMA_THREADS, first)

        capacity = k if self._spills else minimum(maximum(2 * k, 256), x.shape[1])
        on_chip = 0 if self._spills else capacity * _entry_bytes(x.itemsize) + 4 * self._group_capacity
        spilled = batch.scratch.get("entries"), batch.scratch.get("groups")
        sizes = k, capacity, self._group_capacity, (group or 1).bit_length() - 1
        given = _SelectArguments(Rows.of(x), batch.order, batch.result, maxima, *spilled, *sizes)
        # Unrolled loads are only more code to fetch where a thread has a run or two.
        select = unrolled if _searched(self.problem, group) > 2 * RUN * threads else plain
        launch(stream, select, rows, threads, given, threads * _HISTOGRAM_BYTES + on_chip)
        if self._spills:
            _sort(batch, stream, is_selected=True)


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


def _selections(problem: TopKProblem) -> Iterator[_Selection]:
    # Few rows take large blocks, for their latency. Many take small ones, which lose less at barriers.
    share = _RESIDENT_THREADS * problem.device.info.multiprocessors // (problem.rows or 1)
    for group in _group_sizes(problem):
        searched = _searched(problem, group)
        wanted = maximum(minimum(searched // RUN, share), searched // 64, problem.k // 4, _FEWEST_THREADS)
        best = minimum(next_power_of_two(wanted), _MOST_THREADS)
        for threads in (best, best // 2, 2 * best, best // 4):
            if _FEWEST_THREADS <= threads <= _MOST_THREADS:
                yield _Selection(problem, group, threads)


def _leaves_chip_idle(problem: TopKProblem) -> bool:
    """Whether a few blocks would each go through most of a long row, which the whole chip sorts sooner."""
    searched = _searched(problem, next(_group_sizes(problem)))
    fair_share = problem.rows * problem.length / problem.device.info.multiprocessors
    return searched > 16 * _WORTH_A_LAUNCH and searched > 16 * fair_share


def _default_variants(target: Target) -> list[Variant]:
    return [_short_variant(4, held=16, k=8), *_select_variants(4), *_sort_variants(4)]


def _refusal(problem: TopKProblem) -> str | None:
    if problem.length > MAX_EXTENT:
        return f"takes an axis of up to {MAX_EXTENT:,} elements, and this has {problem.length:,}"
    return None


def _methods(problem: TopKProblem) -> Iterator[Runner[TopKOperands]]:
    for held in (16, 32, 8):
        if problem.k <= held and problem.length <= held * problem.device.info.warp_size:
            yield _ShortRows(problem, held)
    is_large = not _sorts_on_chip(problem)
    sorts_first = is_large and (4 * problem.k > 3 * problem.length or _leaves_chip_idle(problem))
    if sorts_first:
        yield _WholeSort(problem)
    yield from _selections(problem)
    if is_large and not sorts_first:
        yield _WholeSort(problem)


PORTABLE = Implementation("portable", _methods, _refusal, _default_variants)
