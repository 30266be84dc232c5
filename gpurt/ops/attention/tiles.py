"""Tile shapes for the flash kernels; see kernels_src/attention/main_loop.cuh."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.families import hopper, portable
from gpurt.layout import round_up

FORWARD, QUERIES, KEYS = "forward", "backward_queries", "backward_keys"
ROW_STATS_BYTES = 16  # of each query, in the backward pass

_SHORT_SHAPES = (1, 1, 32), (1, 1, 64), (1, 1, 16)  # warps, atoms_m and step
_TALL_SHAPES = (4, 2, 64), (4, 2, 32), (4, 1, 64), (4, 1, 32), (4, 1, 16), (2, 1, 32)
_SPLIT_WARP_STEPS = (128, 2), (128, 3), (64, 3), (64, 2)  # with their stages
_PANEL_BYTES, _ALIGNMENT_BYTES = 128, 64


class Kernel(NamedTuple):
    """A flash kernel, and the facts about its operands that choose its tiles."""

    name: str
    dtype: DType
    head: int  # in whole atoms
    value: int
    is_busy: bool = False  # with a mask, pages, dropout or a softcap, which take registers
    is_paged: bool = False

    @classmethod
    def of(
        cls,
        target: Target,
        name: str,
        dtype: DType,
        head: int,
        value: int,
        is_busy: bool = False,
        is_paged: bool = False,
    ) -> Self:
        unit = target.warp_size // 2
        return cls(name, dtype, round_up(head or 1, unit), round_up(value or 1, unit), is_busy, is_paged)

    @property
    def results(self) -> tuple[int, ...]:
        return {FORWARD: (self.value,), QUERIES: (self.head,), KEYS: (self.head, self.value)}[self.name]


class Tiles(NamedTuple):
    warps: int
    atoms_m: int  # atoms of 16 rows, for each warp
    step: int
    stages: int
    out_features: int
    sliced: bool
    split_warps: int = 1  # the warps that have the same rows

    @property
    def rows(self) -> int:
        return self.warps // self.split_warps * self.atoms_m * 16

    def accumulators(self, target: Target, kernel: Kernel) -> int:
        """How many float32 accumulators each lane holds."""
        results = sum(min(features, self.out_features) for features in kernel.results)
        scores = self.step // self.split_warps * (1 if kernel.name == FORWARD else 2)
        return 16 * self.atoms_m * (results + scores) // target.warp_size

    def shared_bytes(self, target: Target, kernel: Kernel) -> int:
        size = kernel.dtype.itemsize
        features = (self.out_features, self.out_features) if self.sliced else (kernel.head, kernel.value)
        first, second = (round_up(each * size, _PANEL_BYTES) for each in features)
        resident = self.rows * (first if kernel.name == FORWARD else first + second)
        stage = self.step * (first + second) + ROW_STATS_BYTES * (self.step if kernel.name == KEYS else 1)
        stage += self.step if kernel.is_paged else 0  # Each key has a flag that says whether its page exists.
        score_staging = 0 if _keeps_layout(target, kernel.dtype) else self.rows * self.step * size
        loop = resident + self.stages * stage + score_staging + _ALIGNMENT_BYTES
        if self.split_warps == 1:
            return loop
        # The warps then merge their accumulators through the same memory, with a maximum and a sum for up to two rows.
        return max(loop, 4 * self.warps * (16 * min(kernel.value, self.out_features) + 4 * target.warp_size))

    def __str__(self) -> str:
        text = f"{self.rows} x {self.step} in {self.warps} warps and {self.stages} stages"
        return f"{text}, sliced" if self.sliced else text


def _keeps_layout(target: Target, dtype: DType) -> bool:
    """Whether scores can become an operand in registers. They can with mma.sync and WMMA, and not with MFMA."""
    return portable.uses_matrix_unit(target, dtype, False) and target.warp_size == 32


def _all(target: Target, kernel: Kernel, few_rows: bool) -> Iterator[Tiles]:
    """Faster tiles come first: a head in one piece, results in one piece, loads that run ahead, then large tiles."""
    shapes, depths = _SHORT_SHAPES if few_rows else _TALL_SHAPES, (2, 1) if target.async_copies else (1,)
    if few_rows and _keeps_layout(target, kernel.dtype):
        # Without asynchronous copies, only other blocks hide a load's latency, so a block leaves them shared memory.
        steps = _SPLIT_WARP_STEPS if target.async_copies else ((64, 1),)
        yield from (Tiles(4, 1, step, stages, 256, False, split_warps=4) for step, stages in steps)
    for sliced, out_features in itertools.product((False, True), (256, 128, 64)):
        for stages, shape in itertools.product((1,) if sliced else depths, shapes):
            if shape[2] >= target.warp_size // 2:
                yield Tiles(*shape, stages, out_features, sliced)


def _most_accumulators(target: Target, kernel: Kernel) -> int:
    """How many a lane can hold without spilling."""
    keeps_layout = _keeps_layout(target, kernel.dtype)
    if target.async_copies:
        has_room = target.arch == hopper.ARCH and not kernel.is_busy
        return (192 if has_room else 160) if keeps_layout else 96
    if keeps_layout or (target.matrix_types and target.warp_size > 32):  # The chips with MFMA have twice the registers.
        return 96
    return 80 if kernel.name == KEYS else 56  # Loads and plain operands take the rest.


def choices(target: Target, kernel: Kernel, few_rows: bool) -> list[Tiles]:
    """The best guess, and what else the autotuner may try."""
    most = _most_accumulators(target, kernel)
    found = [
        each
        for each in _all(target, kernel, few_rows)
        if each.accumulators(target, kernel) <= most and each.shared_bytes(target, kernel) <= target.shared_bytes
    ]
    alike = [each for each in found if (each.out_features, each.sliced) == (found[0].out_features, found[0].sliced)]
    return alike[:4]
