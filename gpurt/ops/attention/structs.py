"""The structs in which attention's kernels take their operands; see problem.cuh and sequence.cuh."""

from typing import Annotated, NamedTuple, Self

from gpurt import dtypes, symbols
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.operands import staging
from gpurt.ops.attention import reference
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, Options
from gpurt.runtime import Queue, View, launch, views
from gpurt.runtime.core.queue import NUMBERS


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


class _OrderArguments(NamedTuple):
    out: View
    queries: Lengths
    keys: Lengths
    count_: int


ORDER_TOTALS = Variant("attention/order_totals.cu", "order_totals", _OrderArguments)


def lengths_or_totals(problem: AttentionProblem, operands: AttentionOperands, stream: Queue) -> tuple[Lengths, Lengths]:
    """The queries' and the keys' lengths or totals. It uploads any on the host, and puts unchecked totals in order."""
    sides = (operands.q_totals, operands.kv_totals) if problem.is_packed else (operands.q_lengths, operands.kv_lengths)
    queries, keys = Lengths.of(sides[0], problem.q.shape[2], stream), Lengths.of(sides[1], problem.keys, stream)
    if problem.sequences is None or not any(isinstance(each, View) for each in sides):
        return queries, keys
    ordered = views.new(stream, (2, problem.sequences + 1), dtypes.INT32, purpose=NUMBERS)
    arguments = _OrderArguments(ordered, queries, keys, ordered.shape[1])
    launch(stream, ORDER_TOTALS, 2, stream.device.info.warp_size, arguments)
    return Lengths.of(ordered[0], queries.longest, stream), Lengths.of(ordered[1], keys.longest, stream)


def band(settings: Options) -> tuple[int, int]:
    """The keys that a query sees to each side of the diagonal. No limit is the largest int."""
    left, right = (2**31 - 1 if side is None else side for side in settings.band)
    return left, right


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
        """It uploads a table that is on the host."""
        if not problem.page_table or operands.page_table is None:
            return cls()
        table = staging.kernel_integers(stream, operands.page_table)
        if not isinstance(operands.page_table, View):
            table = table.strided(*problem.page_table[:2])
        pages, _, page_size, _ = problem.k.shape
        return cls(table, table.steps, staging.INTEGER_TYPES.index(table.dtype), pages, Divisor.of(page_size or 1))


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
        seeds = (None, seed) if seed is not None and not isinstance(seed, View) else (seed, 0)
        dropout = Dropout(*seeds, symbols.apply(reference.drop_threshold, rate), 1 / (1 - rate))
        return cls(queries, keys, dropout, *heads, *band(settings), settings.from_end, settings.scale)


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
        unpacked = Lengths.of(None, 0, stream)
        queries, keys = lengths_or_totals(problem, operands, stream) if problem.is_packed else (unpacked, unpacked)
        table = PageTable.of(problem, operands, stream)
        return cls(softcap or 0.0, inverse, sinks, sinks.steps[0] if sinks else 0, queries, keys, table)
