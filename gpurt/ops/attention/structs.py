"""The structs in which attention's kernels take their operands; see problem.cuh and sequence.cuh."""

from typing import Annotated, NamedTuple, Self

from gpurt import symbols
from gpurt.families.structs import Divisor
from gpurt.layout import Ints
from gpurt.operands import staging
from gpurt.ops.attention import reference
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem
from gpurt.runtime import Queue, View


class Heads(NamedTuple):
    data: View | None
    strides: Annotated[Ints, 4]

    @classmethod
    def of(cls, array: View | None) -> Self:
        """Stats lack the last axis."""
        return cls(array, (*array.steps, 0)[:4] if array else (0, 0, 0, 0))


class Lengths(NamedTuple):
    data: View | None
    stride: int
    type: int
    longest: int

    @classmethod
    def of(cls, given: View | Ints | None, longest: int, stream: Queue) -> Self:
        if given is None:
            return cls(None, 0, 0, longest)
        array = staging.kernel_integers(stream, given)
        return cls(array, array.steps[0], staging.INTEGER_TYPES.index(array.dtype), longest)


class Dropout(NamedTuple):
    seed_on_device: View | None
    seed: int
    threshold: int
    gain: float


class PageTable(NamedTuple):
    data: View | None = None
    strides: Annotated[Ints, 2] = (0, 0)
    type: int = 0
    pages: int = 0
    page_size: Divisor = Divisor.of(1)

    @classmethod
    def of(cls, problem: AttentionProblem, operands: AttentionOperands, stream: Queue) -> Self:
        if not (table := page_table_on_device(problem, operands, stream)):
            return cls()
        pages, _, page_size, _ = problem.k.shape
        return cls(table, table.steps, staging.INTEGER_TYPES.index(table.dtype), pages, Divisor.of(page_size or 1))


def page_table_on_device(problem: AttentionProblem, operands: AttentionOperands, stream: Queue) -> View | None:
    """The table as a matrix of a type that kernels read. One on the host is uploaded."""
    if not problem.page_table or operands.page_table is None:
        return None
    table = staging.kernel_integers(stream, operands.page_table)
    return table if isinstance(operands.page_table, View) else table.strided(*problem.page_table[:2])


class Problem(NamedTuple):
    queries: Lengths
    keys: Lengths
    dropout: Dropout
    group: Divisor
    kv_heads: Divisor
    left: int
    right: int
    from_end: bool
    scale: float

    @classmethod
    def of(cls, problem: AttentionProblem, operands: AttentionOperands, stream: Queue) -> Self:
        """It uploads lengths that are on the host."""
        settings, rate, seed = problem.settings, problem.settings.dropout, operands.seed
        queries = Lengths.of(operands.q_lengths, problem.q.shape[2], stream)
        keys = Lengths.of(operands.kv_lengths, problem.keys, stream)
        heads = Divisor.of(problem.group), Divisor.of(problem.k.shape[1])
        left, right = (2**31 - 1 if side is None else side for side in settings.band)
        seeds = (None, seed) if seed is not None and not isinstance(seed, View) else (seed, 0)
        dropout = Dropout(*seeds, symbols.apply(reference.drop_threshold, rate), 1 / (1 - rate))
        return cls(queries, keys, dropout, *heads, left, right, settings.from_end, settings.scale)


class Extras(NamedTuple):
    softcap: float
    inverse_softcap: float
    sinks: View | None
    sink_stride: int
    query_totals: Lengths
    key_totals: Lengths
    page_table: PageTable

    @classmethod
    def of(cls, problem: AttentionProblem, operands: AttentionOperands, stream: Queue) -> Self:
        """It uploads totals and pages that are on the host."""
        sinks, softcap = operands.sinks, problem.settings.softcap
        inverse = 0.0 if softcap is None else 1 / softcap
        queries = Lengths.of(operands.q_totals, problem.q.shape[2], stream)
        keys = Lengths.of(operands.kv_totals, problem.keys, stream)
        table = PageTable.of(problem, operands, stream)
        return cls(softcap or 0.0, inverse, sinks, sinks.steps[0] if sinks else 0, queries, keys, table)
