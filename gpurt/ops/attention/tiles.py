"""Tile shapes for the flash kernels; see kernels_src/attention/sweep.cuh."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.layout import round_up
from gpurt.ops import hopper, tiling

FORWARD, QUERIES, KEYS = "forward", "backward_queries", "backward_keys"
FACTS_BYTES = 16  # of each query, in the backward pass

_TEAM_STEPS = (128, 2), (128, 3), (64, 3), (64, 2)  # with their stages
_PANEL_BYTES, _ALIGNMENT_BYTES = 128, 64


class Heads(NamedTuple):
    """What shapes a kernel."""

    kernel: str
    dtype: DType
    head: int  # in whole atoms
    value: int
    is_busy: bool = False  # with a mask or dropout, which take registers

    @classmethod
    def of(cls, target: Target, kernel: str, dtype: DType, head: int, value: int, is_busy: bool = False) -> Heads:
        unit = target.warp_size // 2
        return cls(kernel, dtype, round_up(head or 1, unit), round_up(value or 1, unit), is_busy)

    @property
    def results(self) -> tuple[int, ...]:
        return {FORWARD: (self.value,), QUERIES: (self.head,), KEYS: (self.head, self.value)}[self.kernel]


class Tiles(NamedTuple):
    warps: int
    down: int  # atoms of 16 rows, for each warp
    step: int
    stages: int
    out_features: int
    sliced: bool
    team: int = 1  # the warps that have the same rows

    @property
    def rows(self) -> int:
        return self.warps // self.team * self.down * 16

    def sums(self, target: Target, heads: Heads) -> int:
        """In each lane."""
        totals = sum(min(features, self.out_features) for features in heads.results)
        scores = self.step // self.team * (1 if heads.kernel == FORWARD else 2)
        return 16 * self.down * (totals + scores) // target.warp_size

    def shared_bytes(self, target: Target, heads: Heads) -> int:
        size = heads.dtype.itemsize
        features = (self.out_features, self.out_features) if self.sliced else (heads.head, heads.value)
        first, second = (round_up(each * size, _PANEL_BYTES) for each in features)
        kept = self.rows * (first if heads.kernel == FORWARD else first + second)
        stage = self.step * (first + second) + FACTS_BYTES * (self.step if heads.kernel == KEYS else 1)
        handover = 0 if _keeps_layout(target, heads.dtype) else self.rows * self.step * size
        return kept + self.stages * stage + handover + _ALIGNMENT_BYTES

    def __str__(self) -> str:
        text = f"{self.rows} x {self.step} in {self.warps} warps and {self.stages} stages"
        return f"{text}, sliced" if self.sliced else text


def _keeps_layout(target: Target, dtype: DType) -> bool:
    """Whether scores become an operand in registers."""
    return tiling.uses_matrix_unit(target, dtype, False) and target.warp_size == 32


def _all(target: Target, heads: Heads, few_rows: bool) -> Iterator[Tiles]:
    """The faster first: a head in one piece, results in one piece, loads that run ahead, and then large tiles."""
    shapes = (
        [(1, 1, 32), (1, 1, 64), (1, 1, 16)]
        if few_rows
        else [(4, 2, 64), (4, 2, 32), (4, 1, 64), (4, 1, 32), (4, 1, 16), (2, 1, 32)]
    )
    depths = (2, 1) if target.async_copies else (1,)
    if few_rows and _keeps_layout(target, heads.dtype):
        yield from (Tiles(4, 1, step, stages, 256, False, team=4) for step, stages in _TEAM_STEPS)
    for sliced, out_features in itertools.product((False, True), (256, 128, 64)):
        for stages, shape in itertools.product((1,) if sliced else depths, shapes):
            if shape[2] >= target.warp_size // 2:
                yield Tiles(*shape, stages, out_features, sliced)


@functools.lru_cache(maxsize=1024)
def choices(target: Target, heads: Heads, few_rows: bool) -> list[Tiles]:
    """The best guess, and what else the autotuner may try."""
    has_room = target.arch == hopper.ARCH and not heads.is_busy  # the others would spill
    most_sums = (192 if has_room else 160) if _keeps_layout(target, heads.dtype) else 96
    if not target.matrix_types and not target.async_copies:  # there, loads and plain operands take the registers
        most_sums = 80 if heads.kernel == KEYS else 56
    found = [
        each
        for each in _all(target, heads, few_rows)
        if each.sums(target, heads) <= most_sums and each.shared_bytes(target, heads) <= target.shared_bytes
    ]
    alike = [each for each in found if (each.out_features, each.sliced) == (found[0].out_features, found[0].sliced)]
    return alike[:4]
