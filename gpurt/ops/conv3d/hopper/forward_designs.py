"""The forms that kernels_src/conv3d/hopper/forward.cu can take, and a model of their cost that ranks them.

They are ranked again for each new size. So all that depends only on the layer is put in a table once, and NumPy then
evaluates the rest for every design together.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpurt.layout import Ints, ceil_div, next_power_of_two, round_up
from gpurt.operands import CHUNK_BYTES
from gpurt.ops.conv3d.hopper import costs, tiles
from gpurt.ops.conv3d.hopper.costs import MOST_ACCS, MOST_TILES, SHARED_BYTES, Floats
from gpurt.ops.conv3d.hopper.layers import LONGEST_BOX, Layer
from gpurt.ops.conv3d.hopper.tiles import M_TILE, HaloTiles, Im2colTiles, PixelTiles

_SPARE_BYTES = 11 << 10  # for barriers, alignment and the epilogue
_MOST_STAGES, _LARGEST_WEIGHT_STAGE = 8, 24 << 10
_MOST_WEIGHT_STAGES = 64  # whose barriers fit in a kibibyte
_RESIDUAL_REGISTERS = 32
_MOST_SWEEPS = 33
_TILE_CYCLES, _SPLIT_CYCLES = 700, 800
_GATHERED_BYTES_PER_CYCLE = 70  # Copies by threads slow the products, even when they keep up.
_BLOCKS_IN_CLUSTERS = 0.8  # of the multiprocessors, as clusters of more than two do not fill every GPC


class Design(NamedTuple):
    kind: PixelTiles
    filters: int  # of a tile
    m_tiles: int  # for each warpgroup
    row_bytes: int  # of a pixel's channels, in a stage
    terms: int = 1  # in a stage of weights
    pixel_stages: int = 2
    weight_stages: int = 2
    split: int = 1  # the blocks that share a tile
    stack: int = 1  # the planes of the filter that one wgmma takes

    @property
    def term_taps(self) -> int:
        return self.kind.taps_across if self.row_bytes == CHUNK_BYTES else 1

    @property
    def weight_row_bytes(self) -> int:
        return max(next_power_of_two(self.term_taps * self.row_bytes), 2 * CHUNK_BYTES)

    @property
    def pass_terms(self) -> int:
        return self.kind.taps // self.term_taps

    def sweeps(self, layer: Layer, pixels: Ints, multiprocessors: int) -> int:
        if self.stack == 1:
            return pixels[1]
        in_plane = HaloTiles.m_tiles(pixels, 1)
        return int(_sweeps(layer, in_plane, pixels[1], multiprocessors, 2 * self.m_tiles, self.n_tiles(layer)))

    def has_resident_weights(self, layer: Layer) -> bool:
        """Whether each stage of their pipeline always holds the same weights, and so is loaded once."""
        alike = self.stack == self.kind.passes(layer) and layer.groups == layer.phases == self.split == 1
        period = self.channel_blocks(layer) * self.pass_terms // self.terms
        return alike and layer.filters <= self.filters and self.weight_stages % period == 0

    def n_tiles(self, layer: Layer) -> int:
        """The tiles that compute the same pixels."""
        return layer.phases * layer.groups * ceil_div(layer.filters, self.filters)

    def channel_blocks(self, layer: Layer) -> int:
        return ceil_div(layer.channel_bytes, self.row_bytes)

    def defines(self) -> dict[str, str | int]:
        sizes = {name: getattr(self, name) for name in (*self._fields[1:], "weight_row_bytes")}
        return {**sizes, **self.kind.defines(), "shared_bytes": SHARED_BYTES}

    def row(self, layer: Layer, multiprocessors: int) -> tuple[float, ...]:
        """Its entries in a ``_Table``."""
        count, width = 2 * self.m_tiles, self.stack * self.filters
        weight_rows = 0 if self.has_resident_weights(layer) else self.pass_terms * width
        wgmmas = count * self.pass_terms * ceil_div(self.term_taps * self.row_bytes, 32)
        nbytes = count * self.kind.pixels * self.row_bytes + weight_rows * self.weight_row_bytes
        rows = count * self.kind.rows_of_boxes(self.row_bytes) + weight_rows
        step = costs.step(wgmmas, width, nbytes, rows, self.pass_terms // self.terms)
        step += self.kind.gathers * count * self.kind.pixels * self.row_bytes / _GATHERED_BYTES_PER_CYCLE
        epilogue = _TILE_CYCLES + self.m_tiles * (60 + 8 * self.filters) + _SPLIT_CYCLES * (self.split - 1)
        most = int(multiprocessors * _BLOCKS_IN_CLUSTERS) // self.split if self.split > 1 else MOST_TILES
        loop = self.kind.passes(layer) - 1, self.channel_blocks(layer), self.split
        return count, self.n_tiles(layer), most, costs.load(nbytes, rows), *loop, step, epilogue

    def describe(self) -> str:
        shared = f", each shared by {self.split} blocks" * (self.split > 1)
        shared += ", sweeping through the depth" * (self.stack > 1)
        return f"wgmma on {self.kind}, in tiles of {2 * self.m_tiles * M_TILE} pixels x {self.filters} filters{shared}"

    def __str__(self) -> str:
        return ",".join(map(str, (self.kind.name, *self[1:])))


def _fit(layer: Layer, bare: Design) -> Design | None:
    """The design with as many stages as shared memory holds, or None if they are too few."""
    kind, filters, count, row_bytes, *_, split, stack = bare
    tile_bytes, term_bytes = kind.stored_pixels * row_bytes, stack * filters * bare.weight_row_bytes
    zeros, partials = (row_bytes == CHUNK_BYTES) * tile_bytes, (split > 1) * 2 * M_TILE * filters * 4
    room = SHARED_BYTES - _SPARE_BYTES - zeros - partials
    choices = () if layer.phasing else (bare.pass_terms, kind.taps_across // bare.term_taps)
    terms = next((each for each in choices if each * term_bytes <= _LARGEST_WEIGHT_STAGE and each <= LONGEST_BOX), 1)
    pixel_stage, weight_stage = (round_up(each, 1024) for each in (2 * count * tile_bytes, terms * term_bytes))
    per_step = bare.pass_terms // terms
    kept = bare._replace(terms=terms, weight_stages=max(per_step * bare.channel_blocks(layer), 2))
    left = (room - kept.weight_stages * weight_stage) // pixel_stage
    if kept.has_resident_weights(layer) and kept.weight_stages <= _MOST_WEIGHT_STAGES and left >= 2:
        return kept._replace(pixel_stages=min(left, _MOST_STAGES))
    pixel_stages = min(max(room // (pixel_stage + per_step * weight_stage), 2), _MOST_STAGES)
    fitting = (room - pixel_stages * pixel_stage) // weight_stage
    weight_stages = min(fitting, _MOST_STAGES * per_step, _MOST_WEIGHT_STAGES)
    if weight_stages < min(2 * per_step, 3):
        return None
    return bare._replace(terms=terms, pixel_stages=pixel_stages, weight_stages=weight_stages)


def _row_sizes(kind: PixelTiles, layer: Layer) -> list[int]:
    """A row that ran past the end of a group would meet the next one's NaNs."""
    nbytes = layer.channel_bytes
    if nbytes == CHUNK_BYTES and kind.pairs_taps and not layer.phasing:
        return [nbytes]
    sizes = [size for size in (128, 64, 32) if size < 2 * nbytes or size == 32]
    return [size for size in sizes if nbytes % size == 0 or layer.groups == 1 or kind.gathers]


def _stacks(kind: PixelTiles, layer: Layer, filters: int) -> list[int]:
    depth = layer.axes[0]
    sweeps = isinstance(kind, HaloTiles) and depth.stride == depth.dilation == 1 and depth.taps > 1 and filters <= 64
    width = depth.taps * filters
    has_wgmma = width <= costs.WIDTHS[-1] and (width % 16 == 0 or width == 24)
    return [1, depth.taps] if sweeps and has_wgmma and not layer.phasing else [1]


def _all(layer: Layer) -> Iterator[Design | None]:
    for kind in tiles.kinds(layer):
        most_accs = MOST_ACCS - _RESIDUAL_REGISTERS * layer.has_residual
        for filters, row_bytes in itertools.product(costs.widths(layer.filters), _row_sizes(kind, layer)):
            for stack, count in itertools.product(_stacks(kind, layer, filters), (1, 2, 3, 4, 6, 8)):
                if count * stack * filters <= 2 * most_accs:
                    yield _fit(layer, Design(kind, filters, count, row_bytes, stack=stack))
            yield from (_fit(layer, Design(kind, filters, 1, row_bytes, split=split)) for split in (2, 3, 4, 6, 8))


class _Table(NamedTuple):
    """Every design that fits in shared memory."""

    designs: list[Design]
    columns: tuple[Floats, ...]  # of ``Design.row``
    is_im2col: np.ndarray[Any, Any]
    sweeping: np.ndarray[Any, Any]  # the positions of the designs that sweep through the depth
    used: float  # the share of a window's taps that a phase multiplies, on average


@functools.lru_cache(maxsize=512)
def _table(layer: Layer, multiprocessors: int) -> _Table:
    designs = list(filter(None, _all(layer)))
    columns = np.array([each.row(layer, multiprocessors) for each in designs], float).T.copy()
    is_im2col = np.array([isinstance(each.kind, Im2colTiles) for each in designs])
    used = math.prod(each.taps / each.stride / axis.taps for each, axis in zip(layer.phasing, layer.axes, strict=False))
    return _Table(designs, tuple(columns), is_im2col, np.flatnonzero([each.stack > 1 for each in designs]), used)


def _sweeps(layer: Layer, in_plane: int, depth: int, multiprocessors: int, block_m_tiles: Any, n_tiles: Any) -> Any:
    """How many sweeps cover the depth best, for one design or a column of them.

    Long ones waste less at their start, and short ones fill the chip. ``in_plane`` counts one plane's M tiles.
    """
    sweeps = np.arange(1.0, min(depth, _MOST_SWEEPS) + 1)
    waves = np.ceil(np.ceil(in_plane * sweeps / block_m_tiles) * n_tiles / multiprocessors)
    return (waves * (np.ceil(depth / sweeps) + (layer.axes[0].taps - 1))).argmin(-1) + 1


@functools.lru_cache(maxsize=1024)
def _halo_cycles(layer: Layer, in_plane: int, depth: int, multiprocessors: int) -> tuple[Floats, Floats]:
    """The cycles of each design if its tiles are halo tiles, and of one of its tiles. Many sizes share these."""
    designs, columns, _, sweeping, used = _table(layer, multiprocessors)
    block_m_tiles, n_tiles, most_tiles, load, later_passes, channel_blocks, split, step, epilogue = columns
    count, planes = np.ceil(in_plane * depth / block_m_tiles) * n_tiles, np.ones(len(designs))
    has_too_many = count > most_tiles
    if len(sweeping):
        down, across = block_m_tiles[sweeping], n_tiles[sweeping]
        sweeps = _sweeps(layer, in_plane, depth, multiprocessors, down[:, None], across[:, None])
        count[sweeping], planes[sweeping] = np.ceil(in_plane * sweeps / down) * across, np.ceil(depth / sweeps)
    tile = np.ceil((later_passes + planes) * channel_blocks / split) * step * used + planes * epilogue
    return np.where(has_too_many, np.inf, load + np.ceil(count / multiprocessors) * tile), tile


def cycles(layer: Layer, pixels: Ints, multiprocessors: int) -> Floats:
    """The cost of each design of a table that is not empty. It is infinite if the design would have too many tiles."""
    table = _table(layer, multiprocessors)
    block_m_tiles, n_tiles, most_tiles, load = table.columns[:4]
    halo, tile = _halo_cycles(layer, HaloTiles.m_tiles(pixels, 1), pixels[1], multiprocessors)
    count = np.ceil(Im2colTiles.m_tiles(pixels, 1) / block_m_tiles) * n_tiles
    im2col = np.where(count > most_tiles, np.inf, load + np.ceil(count / multiprocessors) * tile)
    return np.where(table.is_im2col, im2col, halo)


def ranked(layer: Layer, pixels: Ints, multiprocessors: int, most: int | None = None) -> list[Design]:
    """The cheapest first."""
    if not (designs := _table(layer, multiprocessors).designs):
        return []
    return [designs[index] for index in costs.cheapest(cycles(layer, pixels, multiprocessors), most)]


def can_serve(layer: Layer, pixels: Ints, multiprocessors: int) -> bool:
    """Whether any design can. Only a problem with more results than a kernel has tiles needs a ranking to tell."""
    if math.prod(pixels) * layer.phases * layer.groups * layer.filters > MOST_TILES:
        return bool(ranked(layer, pixels, multiprocessors, 1))
    return bool(_table(layer, multiprocessors).designs)
