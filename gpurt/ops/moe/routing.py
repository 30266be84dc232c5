"""Sorts a layer's (token, choice) pairs by expert, on the device; see kernels_src/moe/routing.cuh."""

from typing import NamedTuple

from gpurt import dtypes
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import staging
from gpurt.runtime import Queue, View, launch, views

BATCH = 512  # the pairs that one block sorts


class Choices(NamedTuple):
    data: View
    token_stride: int
    choice_stride: int
    type: int
    per_token: int
    pairs: int
    experts: int


class _ExpertCounts(NamedTuple):
    counts: View
    batch_stride: int


class _RankArguments(NamedTuple):
    choices: Choices
    counts: _ExpertCounts
    slots: View


class _PlaceArguments(NamedTuple):
    choices: Choices
    counts: _ExpertCounts
    slots: View
    tokens: View
    sizes: View


RANK = Variant("moe/rank.cu", "rank", _RankArguments).also(batch=BATCH)
PLACE = Variant("moe/place.cu", "place", _PlaceArguments).also(batch=BATCH)


class Routing(NamedTuple):
    """A slot is a row of the products' operands. Each expert's slots are adjacent, in the order of the pairs."""

    choices: Choices
    slots: View  # of each pair, or -1 if it is skipped
    tokens: View  # of each slot, or -1 if it is unused
    sizes: View  # of each expert


def sort(ids: View, experts: int, stream: Queue) -> Routing:
    """There must be at least one id."""
    ids, pairs, blocks = staging.kernel_integers(stream, ids), ids.size, ceil_div(ids.size, BATCH)
    lengths = pairs, pairs, experts, blocks * (experts + 1)
    whole = views.new(stream, (sum(lengths),), dtypes.INT32)
    slots, tokens, sizes, below = (whole.strided((each,), (4,), 4 * sum(lengths[:i])) for i, each in enumerate(lengths))
    kind, counts = staging.INTEGER_TYPES.index(ids.dtype), _ExpertCounts(below, experts + 1)
    choices = Choices(ids, ids.steps[0], ids.steps[1], kind, ids.shape[1], pairs, experts)
    if blocks > 1:
        launch(stream, RANK, blocks, BATCH, _RankArguments(choices, counts, slots))
    launch(stream, PLACE, blocks, BATCH, _PlaceArguments(choices, counts, slots, tokens, sizes))
    return Routing(choices, slots, tokens, sizes)
