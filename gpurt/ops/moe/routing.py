"""Sorts a layer's (token, choice) pairs by expert, on the device; see kernels_src/moe/routing.cuh."""

from typing import NamedTuple, Self

from gpurt import dtypes, symbols
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import staging
from gpurt.runtime import Queue, View, launch, views

BATCH = 256  # the pairs that a block sorts at a time
_MOST_BLOCKS, _MOST_COUNTS = 128, 2**22  # Every block reads every count, so neither may grow with the pairs.


class Choices(NamedTuple):
    data: View
    token_stride: int
    choice_stride: int
    type: int
    per_token: int
    pairs: int
    experts: int

    @classmethod
    def of(cls, ids: View, experts: int, stream: Queue) -> Self:
        ids = staging.kernel_integers(stream, ids)
        kind = staging.INTEGER_TYPES.index(ids.dtype)
        return cls(ids, ids.steps[0], ids.steps[1], kind, ids.shape[1], ids.size, experts)


class _Results(NamedTuple):
    slots: View
    tokens: View
    sizes: View


class _SortArguments(NamedTuple):
    choices: Choices
    routing: _Results


class _CountArguments(NamedTuple):
    choices: Choices
    counts: View


class _PlaceArguments(NamedTuple):
    choices: Choices
    counts: View
    cursors: View
    routing: _Results


VARIANTS = _SORT, _COUNT, _PLACE = [
    Variant(f"moe/{name}.cu", name, arguments).also(batch=BATCH)
    for name, arguments in {"sort": _SortArguments, "count": _CountArguments, "place": _PlaceArguments}.items()
]


class Routing(NamedTuple):
    """A slot is a row of the products' operands. Each expert's slots are adjacent, in the order of the pairs."""

    choices: Choices
    slots: View  # of each pair, or -1 if it is skipped
    tokens: View  # of each slot, or -1 if it is unused
    sizes: View  # of each expert


def sort(ids: View, experts: int, stream: Queue) -> Routing:
    """There must be at least one id, and one expert."""
    choices, pairs = Choices.of(ids, experts, stream), ids.size
    blocks = symbols.minimum(ceil_div(pairs, BATCH), symbols.minimum(_MOST_BLOCKS, _MOST_COUNTS // experts))
    lengths = pairs, pairs, experts, blocks * experts, blocks * experts
    whole = views.new(stream, (sum(lengths),), dtypes.INT32)
    *results, counts, cursors = (whole.strided((each,), (4,), 4 * sum(lengths[:i])) for i, each in enumerate(lengths))
    if pairs <= BATCH:
        launch(stream, _SORT, 1, BATCH, _SortArguments(choices, _Results(*results)))
    else:
        launch(stream, _COUNT, blocks, BATCH, _CountArguments(choices, counts))
        launch(stream, _PLACE, blocks, BATCH, _PlaceArguments(choices, counts, cursors, _Results(*results)))
    return Routing(choices, *results)
