"""The forms that kernels_src/conv3d/hopper/gradient.cu can take, and a model of their cost that ranks them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gpurt.layout import ceil_div, round_up
from gpurt.ops.conv3d.hopper import costs, patches
from gpurt.ops.conv3d.hopper.costs import MOST_SUMS, MOST_TILES, SHARED_BYTES
from gpurt.ops.conv3d.hopper.patches import ITEMSIZE, PATCH, Layer, Squares
from gpurt.ops.matrices import CHUNK_BYTES

LONGEST_CHAIN = 1024  # squares; it costs a sum about 1e-4 of its value

_MOST_UNITS, _MOST_HALOS, _MOST_STAGES = 12, 9, 8
_MOST_SHARE_BYTES = 256 << 20
_SHARE_BYTES_PER_CYCLE = 1200  # for the whole chip


class Sharing(NamedTuple):
    whole_tiles: int
    shared_tiles: int
    splits: int  # of each of those


class Design(NamedTuple):
    kind: Squares  # which reaches either a plane of the filter or one row
    filters: int  # of a tile
    halos: int  # of a tile
    row_bytes: int  # of a pixel's channels, in a halo

    @property
    def units(self) -> int:
        """Of each warpgroup."""
        atoms = 128 // self.row_bytes
        if atoms <= 2:
            return ceil_div(self.halos * self.kind.taps, 2 * atoms)
        return ceil_div(self.halos * self.kind.x.taps * ceil_div(self.kind.y.taps, atoms), 2)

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
        return min((SHARED_BYTES - 1024 - overrun) // (x + self.dy_boxes * PATCH * self.dy_row_bytes), _MOST_STAGES)

    @property
    def tile_bytes(self) -> int:
        return 2 * self.units * PATCH * self.filters * 4

    def squares(self, layer: Layer) -> int:
        return self.kind.patches(layer, layer.geometry[0].outputs)

    def passes(self, layer: Layer) -> int:
        return layer.geometry[0].taps * layer.geometry[1].taps // self.kind.y.taps

    def grid(self, layer: Layer) -> tuple[int, int]:
        """A group's blocks of filters, and its sets of halos."""
        halos = self.passes(layer) * ceil_div(layer.channels * ITEMSIZE, self.row_bytes)
        return ceil_div(layer.filters, self.filters), ceil_div(halos, self.halos)

    def tiles(self, layer: Layer) -> int:
        across, down = self.grid(layer)
        return layer.groups * across * down

    def defines(self) -> dict[str, str | int]:
        names = (*self._fields[1:], "units", "dy_row_bytes", "stages")
        sizes = {name: getattr(self, name) for name in names}
        return {**sizes, **self.kind.defines(), "shared_bytes": SHARED_BYTES, "longest_chain": LONGEST_CHAIN}

    def cycles(self, layer: Layer, multiprocessors: int, way: Sharing) -> float:
        nbytes = self.halos * self.kind.pixels * self.row_bytes + self.dy_boxes * PATCH * self.dy_row_bytes
        rows = self.halos * self.kind.rows_of_boxes(self.row_bytes) + self.dy_boxes * PATCH
        step, store = costs.step(8 * self.units, self.filters, nbytes, rows, 1), 30 * self.units * self.filters
        squares, shares = self.squares(layer), way.shared_tiles * way.splits
        whole = ceil_div(way.whole_tiles, multiprocessors) * (squares * step + store)
        shared = ceil_div(shares, multiprocessors) * (ceil_div(squares, way.splits or 1) * step + store / 4)
        return whole + shared + shares * self.tile_bytes / _SHARE_BYTES_PER_CYCLE + costs.LAUNCH_CYCLES * bool(shares)

    def sharing(self, layer: Layer, multiprocessors: int) -> Sharing:
        """The tiles of the last, partial wave are split, unless that costs more than it gains."""
        tiles, squares = self.tiles(layer), self.squares(layer)
        is_short = squares <= LONGEST_CHAIN
        shared = tiles % multiprocessors if is_short else tiles
        ways = [Sharing(tiles, 0, 0) if is_short else Sharing(0, tiles, 1)]
        for waves in range(1, 7) if shared else ():
            splits = min(waves * multiprocessors // shared, squares)
            if splits > 1 and splits * shared * self.tile_bytes <= _MOST_SHARE_BYTES:
                ways.append(Sharing(tiles - shared, shared, splits))
        return min(ways, key=functools.partial(self.cycles, layer, multiprocessors))

    def describe(self) -> str:
        return f"wgmma on {self.kind}, in tiles of {2 * self.units * PATCH} taps and channels x {self.filters} filters"

    def __str__(self) -> str:
        return ",".join(map(str, (self.kind.name, self.kind.y.taps, *self[1:])))


def _all(layer: Layer) -> Iterator[Design]:
    planes = patches.squares(layer)
    sizes = [size for size in (128, 64, 32, CHUNK_BYTES) if size < 2 * layer.channels * ITEMSIZE][:3]
    kinds = dict.fromkeys((planes, planes._replace(y=planes.y._replace(taps=1, dilation=1))))
    for kind, filters, row_bytes in itertools.product(kinds, costs.widths(layer.filters), sizes):
        counts: dict[int, int] = {}  # the fewest halos for each number of tiles
        for halos in range(1, _MOST_HALOS + 1):
            design = Design(kind, filters, halos, row_bytes)
            if design.units > _MOST_UNITS or design.units * filters > 2 * MOST_SUMS or design.stages < 2:
                break
            if counts.setdefault(design.tiles(layer), halos) == halos and design.tiles(layer) <= MOST_TILES:
                yield design


@functools.lru_cache(maxsize=1024)
def ranked(layer: Layer, multiprocessors: int) -> list[Design]:
    """The cheapest first."""
    return sorted(
        _all(layer), key=lambda each: each.cycles(layer, multiprocessors, each.sharing(layer, multiprocessors))
    )
