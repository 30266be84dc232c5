"""Top-k on any device: chooses among the methods."""

from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation, Runner
from gpurt.jit.build import Variant
from gpurt.operands import MAX_EXTENT
from gpurt.ops.top_k import selection, short_rows, sorting
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem


def _default_variants(target: Target) -> list[Variant]:
    return [short_rows.variant(4, held=16, k=8), *selection.variants(4), *sorting.variants(4)]


def _refusal(problem: TopKProblem) -> str | None:
    if problem.length > MAX_EXTENT:
        return f"takes an axis of up to {MAX_EXTENT:,} elements, and this has {problem.length:,}"
    return None


def _methods(problem: TopKProblem) -> Iterator[Runner[TopKOperands]]:
    yield from short_rows.methods(problem)
    is_large = not selection.sorts_on_chip(problem)
    sorts_first = is_large and (4 * problem.k > 3 * problem.length or selection.leaves_chip_idle(problem))
    if sorts_first:
        yield sorting.WholeSort(problem)
    yield from selection.methods(problem)
    if is_large and not sorts_first:
        yield sorting.WholeSort(problem)


PORTABLE = Implementation("portable", _methods, _refusal, _default_variants)
