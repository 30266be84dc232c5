"""Top-k on any device: chooses among the methods, and runs one on batches of rows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Protocol

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.operands import MAX_EXTENT
from gpurt.ops.specs import Spec
from gpurt.ops.top_k import arguments, batches, selection, short_rows, sorting
from gpurt.ops.top_k.arguments import Batch
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "portable"

SCRATCH_BYTES = 256 << 20  # unless one row needs more
_MOST_ROWS = 1 << 21  # AMD counts a grid's threads in 32 bits


class Method(Protocol):
    name: str
    description: str
    row_bytes: int  # of scratch

    def __call__(self, batch: Batch, stream: Stream) -> None: ...


def default_variants(target: Target) -> list[Variant]:
    return [short_rows.variant(4, held=16, k=8), *selection.variants(4), *sorting.variants(4)]


def refusal(problem: TopKProblem) -> str | None:
    if problem.length > MAX_EXTENT:
        return f"takes an axis of up to {MAX_EXTENT:,} elements, and this has {problem.length:,}"
    return None


class _Runner:
    def __init__(self, problem: TopKProblem, method: Method) -> None:
        self._problem, self._method = problem, method
        self._order = arguments.pack_order(problem.x.dtype, problem.largest)
        self._row_bytes = functools.lru_cache(maxsize=16)(self._scratch_per_row)
        row_bytes = self._row_bytes(problem.x, *(part.spec for part in problem.output.parts))
        self.name, self.description = method.name, method.description
        if row_bytes > method.row_bytes:
            self.description += "; strided rows go through scratch"
        self.workspace_bytes = row_bytes * min(problem.rows, _most_rows(row_bytes))

    def _scratch_per_row(self, *specs: Spec) -> int:
        axis = self._problem.axis
        copied = [each for each in specs if not batches.is_matrix(each.shape, each.strides, each.dtype.itemsize, axis)]
        return self._method.row_bytes + sum(each.shape[axis] * each.dtype.itemsize for each in copied)

    def __call__(self, operands: TopKOperands, out: tuple[Array, Array], stream: Stream) -> None:
        problem, whole = self._problem, (operands.x, *out)
        row_bytes = self._row_bytes(*map(Spec.of, whole))
        is_ready = row_bytes == self._method.row_bytes and operands.x.ndim == 2 and problem.axis in (1, -1)
        if is_ready and len(operands.x) <= _most_rows(row_bytes):  # the usual call is spared the host's time
            self._method(Batch(*whole, self._order), stream)
            return
        for part in batches.cut(whole, problem.axis, _most_rows(row_bytes)):
            self._run_part(part, stream)

    def _run_part(self, part: list[Array], stream: Stream) -> None:
        x, values, indices = (batches.usable(array, stream) for array in part)
        if x is not part[0]:
            copies.copy(x, part[0], stream)
        batch = Batch(batches.as_matrix(x), batches.as_matrix(values), batches.as_matrix(indices), self._order)
        self._method(batch, stream)
        for target, written in zip(part[1:], (values, indices), strict=True):
            if written is not target:
                copies.copy(target, written, stream)


def _most_rows(row_bytes: int) -> int:
    return min(max(SCRATCH_BYTES // max(row_bytes, 1), 1), _MOST_ROWS)


def _methods(problem: TopKProblem) -> Iterator[Method]:
    yield from short_rows.methods(problem)
    is_large = not selection.sorts_on_chip(problem)
    sorts_first = is_large and (4 * problem.k > 3 * problem.length or selection.leaves_chip_idle(problem))
    if sorts_first:
        yield sorting.WholeSort(problem)
    yield from selection.methods(problem)
    if is_large and not sorts_first:
        yield sorting.WholeSort(problem)


def runners(problem: TopKProblem) -> Iterator[_Runner]:
    for method in _methods(problem):
        yield _Runner(problem, method)
