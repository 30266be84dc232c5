"""How Hopper's attention kernel divides a problem; see kernels_src/attention/hopper/schedule.cuh."""

import math
from typing import NamedTuple, Self

from gpurt import symbols
from gpurt.layout import ceil_div, round_up
from gpurt.ops.attention.problem import AttentionProblem

ROWS, PANEL = 128, 64  # of a tile, and the features in a box

_PANEL_BYTES, _SHARED_BYTES = 2 * PANEL, 227 << 10
_OTHER_BYTES = (16 + 3) << 10  # the epilogue's, and the barriers with their padding
_MOST_STAGES = 8
_WIDE_STEP, _LONG_SEQUENCE = 176, 2048  # keys
_L2_BYTES = 24 << 20  # what keys and values may take of it


class Tiling(NamedTuple):
    head: int  # in whole slices of 16 features
    value: int
    keys: int  # in a step

    @classmethod
    def of(cls, head: int, value: int) -> Self:
        """The widest step that leaves room for four stages."""
        widest = max(head, value)
        return cls(round_up(head, 16), round_up(value, 16), 128 if widest <= 128 else 96 if widest <= 192 else 64)

    def widened(self) -> Self:
        return self._replace(keys=_WIDE_STEP)

    def defines(self) -> dict[str, int]:
        query_stages = 2 if self.head <= PANEL else 1
        others = query_stages * ROWS * ceil_div(self.head, PANEL) * _PANEL_BYTES + _OTHER_BYTES
        stage = self.keys * ceil_div(max(self.head, self.value), PANEL) * _PANEL_BYTES
        stages = min((_SHARED_BYTES - others) // stage, _MOST_STAGES)
        sizes = {"query_stages": query_stages, "stages": stages, "shared_bytes": others + stages * stage}
        return self._asdict() | sizes


def tilings(problem: AttentionProblem) -> list[Tiling]:
    """The best guess first. A wide step does less work for each key, but wastes more at a sequence's end."""
    usual = Tiling.of(problem.q.shape[3], problem.v.shape[3])
    is_plain = not (problem.mask or problem.page_table) and problem.settings.softcap is None
    if not is_plain or not PANEL < max(usual.head, usual.value) <= 2 * PANEL or problem.group_rows <= ROWS:
        return [usual]
    most = _most_seen(problem, ROWS) // (problem.sequences or 1)
    return [usual.widened(), usual] if most >= _LONG_SEQUENCE else [usual, usual.widened()]


class Division(NamedTuple):
    """A problem's tiles, and the blocks that share them."""

    pack: int  # heads in a tile
    positions: int
    band: int
    blocks: int
    splits: bool
    decodes: bool  # whether the blocks take equal runs of steps, and not one tile after another

    @classmethod
    def of(cls, problem: AttentionProblem, tiling: Tiling) -> Self:
        (batch, heads, queries, _), group = problem.q.shape, problem.group
        pack = group if problem.group_rows <= ROWS else math.gcd(group, ROWS)
        row_tiles = ceil_div(queries, ROWS // pack) + (problem.sequences or 0)
        tiles, most = batch * (heads // pack) * row_tiles, problem.device.info.multiprocessors
        key_bytes = 2 * (tiling.head + tiling.value) * ceil_div(problem.keys, problem.sequences or 1)
        band = symbols.minimum(symbols.maximum(_L2_BYTES // key_bytes, 1) * (group // pack), tiles)
        steps = ceil_div(_most_seen(problem, queries), tiling.keys)
        # Each tile of a split sequence takes the keys of all its queries, so they must be few beside those keys.
        is_long = not problem.is_packed and _most_seen(problem, 1) >= 4 * queries
        splits = is_long and symbols.decide(_should_split, tiles, steps, most, problem.has_lengths and row_tiles == 1)
        blocks = symbols.minimum(tiles * steps // 2 if splits else tiles, most)
        decodes = splits or (not problem.is_packed and problem.group_rows <= ROWS // 2)
        return cls(pack, ROWS // pack, band, blocks, splits, decodes)


def _most_seen(problem: AttentionProblem, queries: int) -> int:
    """The keys that so many adjacent queries can see between them."""
    left, right = problem.settings.band
    return problem.keys if left is None or right is None else symbols.minimum(problem.keys, left + right + queries)


def _should_split(tiles: int, steps: int, multiprocessors: int, may_be_uneven: bool) -> bool:
    """Splitting costs a launch, and pays if whole tiles would leave multiprocessors idle."""
    is_balanced = tiles >= 0.9 * round_up(tiles, multiprocessors) and not may_be_uneven
    return steps > 4 and tiles * steps < 2**30 and not is_balanced
