"""Finds the tiles of packed sequences for the portable kernels; see kernels_src/attention/prepare_packed.cu."""

from collections.abc import Sequence
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.attention.structs import Heads, Lengths
from gpurt.runtime import Queue, View, launch, views

_THREADS = 128  # as in the kernel
_ROWS_FOR_A_BLOCK = 256


class _Results(NamedTuple):
    first: Heads
    second: Heads
    stats: Heads
    first_features: int
    second_features: int


class _Arguments(NamedTuple):
    first_tiles: View
    results: _Results
    totals: Lengths
    heads: Divisor
    sequences: int
    group: int
    tile_rows: int


PREPARE = Variant("attention/prepare_packed.cu", "prepare_packed", _Arguments)


class PackedTiles(NamedTuple):
    """The tiles of one side, queries or keys. Each sequence starts a new one."""

    sequences: int
    positions: int
    group: int  # the rows at each position
    tile_rows: int

    @property
    def most(self) -> int:
        """Only the device knows the true count. Each sequence has at most one tile that is not full."""
        rows = self.positions * self.group
        return symbols.minimum(rows // self.tile_rows + self.sequences, rows)

    def prepare(self, stream: Queue, totals: Lengths, results: Sequence[View], stats: View | None) -> View:
        """Clear the rows of one or two results that are in no sequence, and return each sequence's first tile."""
        first, second = results[0], results[1] if len(results) > 1 else None
        cleared = _Results._make(
            (*map(Heads.of, (first, second, stats)), first.shape[3], second.shape[3] if second else 0)
        )
        first_tiles, heads = views.new(stream, (self.sequences + 1,), dtypes.INT32), first.shape[1]
        sizes = self.sequences, self.group, self.tile_rows
        blocks = symbols.minimum(
            ceil_div(heads * self.positions + 1, _ROWS_FOR_A_BLOCK), first.device.info.multiprocessors
        )
        arguments = _Arguments(first_tiles, cleared, totals, Divisor.of(heads), *sizes)
        launch(stream, PREPARE.also(type=first.dtype), blocks, _THREADS, arguments)
        return first_tiles
