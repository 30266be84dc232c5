"""Top-k on any device: chooses among the methods, and runs one on batches of rows."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation
from gpurt.jit.build import Variant
from gpurt.operands import MAX_EXTENT
from gpurt.ops.top_k import batches, selection, short_rows, sorting
from gpurt.ops.top_k.arguments import Batch, Order, Result
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem
from gpurt.runtime import Queue, View, copies, views

SCRATCH_BYTES = 256 << 20  # unless one row needs more
_MOST_ROWS = 1 << 21  # AMD counts a grid's threads in 32 bits.


class Method(Protocol):
    scratch: dict[str, int]  # the bytes that a row takes in each piece

    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    def __call__(self, batch: Batch, stream: Queue) -> None: ...


def _default_variants(target: Target) -> list[Variant]:
    return [short_rows.variant(4, held=16, k=8), *selection.variants(4), *sorting.variants(4)]


def _refusal(problem: TopKProblem) -> str | None:
    if problem.length > MAX_EXTENT:
        return f"takes an axis of up to {MAX_EXTENT:,} elements, and this has {problem.length:,}"
    return None


class _Runner:
    def __init__(self, problem: TopKProblem, method: Method) -> None:
        self._problem, self._method = problem, method

    @property
    def name(self) -> str:
        return self._method.name

    @property
    def description(self) -> str:
        return self._method.description

    def __call__(self, operands: TopKOperands, out: tuple[View, View], stream: Queue) -> None:
        problem, axis, whole = self._problem, self._problem.axis, {"x": operands.x, "values": out[0], "indices": out[1]}
        staged = {
            name: each.shape[axis] * each.itemsize for name, each in whole.items() if not batches.is_matrix(each, axis)
        }
        row_bytes = self._method.scratch | staged
        most_rows = symbols.minimum(symbols.maximum(SCRATCH_BYTES // (sum(row_bytes.values()) or 1), 1), _MOST_ROWS)
        rows = symbols.minimum(problem.rows, most_rows)
        scratch = {name: views.new(stream, (rows * each,), dtypes.UINT8) for name, each in row_bytes.items()}
        if staged:
            stream.note("strided rows go through scratch")
        parts: Iterable[list[View]] = [list(whole.values())]
        if staged or operands.x.ndim != 2 or axis not in (1, -1) or problem.rows > most_rows:
            parts = batches.cut(list(whole.values()), axis, most_rows)
        for part in parts:
            usable = [batches.usable(each, scratch.get(name)) for name, each in zip(whole, part, strict=True)]
            if usable[0] is not part[0]:
                copies.copy(usable[0], part[0], stream)
            x, values, indices = map(batches.as_matrix, usable)
            result = Result(values, indices, values.steps[0], indices.steps[0])
            self._method(Batch(x, Order.of(problem.x.dtype, problem.largest), result, scratch), stream)
            for target, written in zip(part[1:], usable[1:], strict=True):
                if written is not target:
                    copies.copy(target, written, stream)


def _methods(problem: TopKProblem) -> Iterator[Method]:
    yield from short_rows.methods(problem)
    is_large = not selection.sorts_on_chip(problem)
    sorts_first = is_large and (4 * problem.k > 3 * problem.length or selection.leaves_chip_idle(problem))
    if sorts_first:
        yield sorting.WholeSort(problem)
    yield from selection.methods(problem)
    if is_large and not sorts_first:
        yield sorting.WholeSort(problem)


def _runners(problem: TopKProblem) -> Iterator[_Runner]:
    return (_Runner(problem, method) for method in _methods(problem))


PORTABLE = Implementation("portable", _runners, _refusal, _default_variants)
