"""The forms that kernels_src/conv3d/hopper/gradient.cu can take, and a model of their cost that ranks them.

As in forward_designs.py, NumPy evaluates every design together. Here the size is one number: the M tiles of dy.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpurt.layout import Ints, ceil_div, round_up
from gpurt.operands import CHUNK_BYTES
from gpurt.ops.conv3d.hopper import costs, tiles
from gpurt.ops.conv3d.hopper.costs import MOST_ACCS, MOST_TILES, SHARED_BYTES, Floats
from gpurt.ops.conv3d.hopper.layers import Layer
from gpurt.ops.conv3d.hopper.tiles import M_TILE, HaloTiles

ITEMSIZE = 2  # wgmma transposes only 16-bit operands.

_PROMOTION_INTERVAL = 1024  # M tiles between promotions of the accumulator, which loses about 1e-4 of its value

_MOST_TAP_GROUPS, _MOST_HALOS, _MOST_STAGES = 12, 9, 8
_MOST_PARTIAL_BYTES = 256 << 20
_PARTIAL_BYTES_PER_CYCLE = 1200  # for the whole chip


class Design(NamedTuple):
    kind: HaloTiles  # which reaches either a plane of the filter or one row
    filters: int  # of a tile
    halos: int  # of a tile
    row_bytes: int  # of a pixel's channels, in a halo

    @property
    def tap_groups(self) -> int:
        """How many each warpgroup multiplies."""
        per_group = 128 // self.row_bytes
        if per_group <= 2:
            return ceil_div(self.halos * self.kind.taps, 2 * per_group)
        return ceil_div(self.halos * self.kind.x.taps * ceil_div(self.kind.y.taps, per_group), 2)

    @property
    def dy_row_bytes(self) -> int:
        return next((size for size in (32, 64) if self.filters * ITEMSIZE <= size), 128)

    @property
    def dy_boxes(self) -> int:
        return ceil_div(self.filters * ITEMSIZE, self.dy_row_bytes)

    @property
    def stages(self) -> int:
        x = round_up(self.halos * self.kind.stored_pixels * self.row_bytes, 1024)
        overrun = (self.row_bytes < 64) * 128 * self.kind.y.dilation * self.kind.halo[2]
        return min((SHARED_BYTES - 1024 - overrun) // (x + self.dy_boxes * M_TILE * self.dy_row_bytes), _MOST_STAGES)

    @property
    def tile_bytes(self) -> int:
        return 2 * self.tap_groups * M_TILE * self.filters * 4

    def passes(self, layer: Layer) -> int:
        return layer.axes[0].taps * layer.axes[1].taps // self.kind.y.taps

    def grid(self, layer: Layer) -> tuple[int, int]:
        """A group's blocks of filters, and its sets of halos."""
        halos = self.passes(layer) * ceil_div(layer.channels * ITEMSIZE, self.row_bytes)
        return ceil_div(layer.filters, self.filters), ceil_div(halos, self.halos)

    def tiles(self, layer: Layer) -> int:
        across, down = self.grid(layer)
        return layer.groups * across * down

    def defines(self) -> dict[str, str | int]:
        names = (*self._fields[1:], "tap_groups", "dy_row_bytes", "stages")
        sizes = {name: getattr(self, name) for name in names}
        return {**sizes, **self.kind.defines(), "shared_bytes": SHARED_BYTES, "promotion_interval": _PROMOTION_INTERVAL}

    def ways(self, layer: Layer, multiprocessors: int, is_short: bool) -> list[tuple[float, ...]]:
        """A row of the table for each way to split its tiles among blocks.

        The first way uses one block for each tile. The others fill from one to six waves, by splitting the tiles of
        the last, partial wave. Unless the sum ``is_short``, every tile counts as split, so that it can be promoted.
        """
        nbytes = self.halos * self.kind.pixels * self.row_bytes + self.dy_boxes * M_TILE * self.dy_row_bytes
        rows = self.halos * self.kind.rows_of_boxes(self.row_bytes) + self.dy_boxes * M_TILE
        step = costs.step(8 * self.tap_groups, self.filters, nbytes, rows, 1)
        store = 30 * self.tap_groups * self.filters
        count = self.tiles(layer)
        split = count % multiprocessors if is_short else count
        ways = [(0 if is_short else count, 1, 1, 1)]  # the tiles to split, and the wanted, least and most splits
        for waves in range(1, 7):
            wanted, most = (each // split if split else 0 for each in (waves * multiprocessors, _MOST_PARTIAL_BYTES))
            ways.append((split, max(wanted, 1), 2, most // self.tile_bytes))
        return [(ceil_div(count - way[0], multiprocessors), *way, step, store, self.tile_bytes) for way in ways]

    def splitting(self, layer: Layer, m_tiles: int, multiprocessors: int) -> tuple[int, int, int]:
        """The cheapest way: how many tiles are whole, how many are split, and into how many partials each."""
        columns = _table(layer, multiprocessors, m_tiles <= _PROMOTION_INTERVAL, self)[1]
        best = _cycles(columns, m_tiles, multiprocessors).argmin()
        split, splits = int(columns[1][0, best]), min(int(columns[2][0, best]), m_tiles)
        return self.tiles(layer) - split, split, splits if split else 0

    def describe(self) -> str:
        rows = 2 * self.tap_groups * M_TILE
        return f"wgmma on {self.kind}, in tiles of {rows} taps and channels x {self.filters} filters"

    def __str__(self) -> str:
        return ",".join(map(str, (self.kind.name, self.kind.y.taps, *self[1:])))


def _all(layer: Layer) -> Iterator[Design]:
    planes = tiles.halo_tiles(layer)
    sizes = [size for size in (128, 64, 32, CHUNK_BYTES) if size < 2 * layer.channels * ITEMSIZE][:3]
    kinds = dict.fromkeys((planes, planes._replace(y=planes.y._replace(taps=1, dilation=1))))
    for kind, filters, row_bytes in itertools.product(kinds, costs.widths(layer.filters), sizes):
        counts: dict[int, int] = {}  # the fewest halos for each number of tiles
        for halos in range(1, _MOST_HALOS + 1):
            design = Design(kind, filters, halos, row_bytes)
            if design.tap_groups > _MOST_TAP_GROUPS or design.tap_groups * filters > 2 * MOST_ACCS or design.stages < 2:
                break
            if counts.setdefault(design.tiles(layer), halos) == halos and design.tiles(layer) <= MOST_TILES:
                yield design


@functools.lru_cache(maxsize=1024)
def _table(
    layer: Layer, multiprocessors: int, is_short: bool, only: Design | None = None
) -> tuple[list[Design], tuple[Floats, ...]]:
    """The designs, and the columns of ``Design.ways``, each indexed [design, way]."""
    designs = [only] if only else list(_all(layer))
    rows = np.array([each.ways(layer, multiprocessors, is_short) for each in designs], float)
    return designs, tuple(np.moveaxis(rows, -1, 0).copy())


def _cycles(columns: tuple[Floats, ...], m_tiles: int, multiprocessors: int) -> Floats:
    whole_waves, split_tiles, wanted_splits, least_splits, most_splits, step, store, tile_bytes = columns
    splits = np.minimum(wanted_splits, m_tiles)
    partials = split_tiles * splits
    total: Floats = whole_waves * (m_tiles * step + store)
    total += np.ceil(partials / multiprocessors) * (np.ceil(m_tiles / splits) * step + store / 4)
    total += partials * tile_bytes / _PARTIAL_BYTES_PER_CYCLE
    total[partials > 0] += costs.LAUNCH_CYCLES
    total[(splits < least_splits) | (splits > most_splits)] = np.inf
    return total


def ranked(layer: Layer, pixels: Ints, multiprocessors: int, most: int | None = None) -> list[Design]:
    """The cheapest first."""
    m_tiles = HaloTiles.m_tiles(pixels, pixels[1])
    designs, columns = _table(layer, multiprocessors, m_tiles <= _PROMOTION_INTERVAL)
    return [designs[index] for index in costs.cheapest(_cycles(columns, m_tiles, multiprocessors).min(1), most)]


def can_serve(layer: Layer) -> bool:
    return any(_all(layer))
