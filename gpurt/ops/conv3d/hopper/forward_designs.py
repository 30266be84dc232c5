"""The forms that kernels_src/conv3d/hopper/forward.cu can take, and a model of their cost that ranks them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurt.layout import ceil_div, round_up
from gpurt.ops.conv3d.hopper import costs, patches
from gpurt.ops.conv3d.hopper.costs import MOST_SUMS, MOST_TILES, SHARED_BYTES
from gpurt.ops.conv3d.hopper.patches import ITEMSIZE, LONGEST_BOX, PATCH, Layer, Patches, Squares
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.specs import bucket

_SPARE_BYTES = 11 << 10  # for barriers, alignment and the epilogue
_MOST_STAGES, _LARGEST_WEIGHT_STAGE = 8, 24 << 10
_MOST_WEIGHT_STAGES = 64  # whose barriers fit in a kibibyte
_RESIDUAL_REGISTERS = 32
_MOST_SWEEPS = 33
_TILE_CYCLES, _SPLIT_CYCLES = 700, 800
_BLOCKS_IN_CLUSTERS = 0.8  # of the multiprocessors, as clusters of more than two do not fill every GPC


class Design(NamedTuple):
    kind: Patches
    filters: int  # of a tile
    patches: int  # for each warpgroup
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
        return max(bucket(self.term_taps * self.row_bytes), 2 * CHUNK_BYTES)

    @property
    def pass_terms(self) -> int:
        return self.kind.taps // self.term_taps

    def sweeps(self, layer: Layer, multiprocessors: int) -> int:
        """Through the depth. Long ones waste less at their start, and short ones fill the chip."""
        depth = layer.geometry[0].outputs

        def passes(sweeps: int) -> int:
            return ceil_div(self.tiles(layer, sweeps), multiprocessors) * (ceil_div(depth, sweeps) + self.stack - 1)

        return min(range(1, min(depth, _MOST_SWEEPS) + 1), key=passes) if self.stack > 1 else depth

    def keeps_weights(self, layer: Layer) -> bool:
        """Whether every lap of their ring holds the same."""
        alike = self.stack == self.kind.passes(layer) and layer.groups == layer.phases == self.split == 1
        period = self.channel_blocks(layer) * self.pass_terms // self.terms
        return alike and layer.filters <= self.filters and self.weight_stages % period == 0

    def tiles(self, layer: Layer, sweeps: int) -> int:
        down = ceil_div(self.kind.patches(layer, sweeps), 2 * self.patches)
        return down * layer.phases * layer.groups * ceil_div(layer.filters, self.filters)

    def channel_blocks(self, layer: Layer) -> int:
        return ceil_div(layer.channels * ITEMSIZE, self.row_bytes)

    def defines(self) -> dict[str, str | int]:
        sizes = {name: getattr(self, name) for name in (*self._fields[1:], "weight_row_bytes")}
        return {**sizes, **self.kind.defines(), "shared_bytes": SHARED_BYTES}

    def cycles(self, layer: Layer, multiprocessors: int) -> float:
        count, width, sweeps = 2 * self.patches, self.stack * self.filters, self.sweeps(layer, multiprocessors)
        weight_rows = 0 if self.keeps_weights(layer) else self.pass_terms * width
        wgmmas = count * self.pass_terms * ceil_div(self.term_taps * self.row_bytes, 32)
        nbytes = count * self.kind.pixels * self.row_bytes + weight_rows * self.weight_row_bytes
        rows = count * self.kind.rows_of_boxes(self.row_bytes) + weight_rows
        step = costs.step(wgmmas, width, nbytes, rows, self.pass_terms // self.terms)
        planes = ceil_div(layer.geometry[0].outputs, sweeps)
        steps = ceil_div((self.kind.passes(layer) + planes - 1) * self.channel_blocks(layer), self.split)
        used = math.prod(
            each.taps / each.stride / axis.taps for each, axis in zip(layer.phasing, layer.geometry, strict=False)
        )
        epilogue = _TILE_CYCLES + self.patches * (60 + 8 * self.filters) + _SPLIT_CYCLES * (self.split - 1)
        waves = ceil_div(self.tiles(layer, sweeps), multiprocessors)
        return costs.load(nbytes, rows) + waves * (steps * step * used + planes * epilogue)

    def describe(self) -> str:
        shared = f", each shared by {self.split} blocks" * (self.split > 1)
        shared += ", sweeping through the depth" * (self.stack > 1)
        return f"wgmma on {self.kind}, in tiles of {2 * self.patches * PATCH} pixels x {self.filters} filters{shared}"

    def __str__(self) -> str:
        return ",".join(map(str, (self.kind.name, *self[1:])))


def fit(layer: Layer, bare: Design) -> Design | None:
    """With as many stages as shared memory holds."""
    kind, filters, count, row_bytes, *_, split, stack = bare
    patch_bytes, term_bytes = kind.stored_pixels * row_bytes, stack * filters * bare.weight_row_bytes
    zeros, shares = (row_bytes == CHUNK_BYTES) * patch_bytes, (split > 1) * 2 * PATCH * filters * 4
    room = SHARED_BYTES - _SPARE_BYTES - zeros - shares
    choices = () if layer.phasing else (bare.pass_terms, kind.taps_across // bare.term_taps)
    terms = next((each for each in choices if each * term_bytes <= _LARGEST_WEIGHT_STAGE and each <= LONGEST_BOX), 1)
    pixel_stage, weight_stage = (round_up(each, 1024) for each in (2 * count * patch_bytes, terms * term_bytes))
    per_step = bare.pass_terms // terms
    kept = bare._replace(terms=terms, weight_stages=max(per_step * bare.channel_blocks(layer), 2))
    left = (room - kept.weight_stages * weight_stage) // pixel_stage
    if kept.keeps_weights(layer) and kept.weight_stages <= _MOST_WEIGHT_STAGES and left >= 2:
        return kept._replace(pixel_stages=min(left, _MOST_STAGES))
    pixel_stages = min(max(room // (pixel_stage + per_step * weight_stage), 2), _MOST_STAGES)
    weight_stages = min(
        (room - pixel_stages * pixel_stage) // weight_stage, _MOST_STAGES * per_step, _MOST_WEIGHT_STAGES
    )
    if weight_stages < min(2 * per_step, 3):
        return None
    return bare._replace(terms=terms, pixel_stages=pixel_stages, weight_stages=weight_stages)


def _row_sizes(kind: Patches, layer: Layer) -> list[int]:
    """A row that ran past the end of a group would meet the next one's NaNs."""
    nbytes = layer.channels * ITEMSIZE
    if nbytes == CHUNK_BYTES and kind.pairs_taps and not layer.phasing:
        return [nbytes]
    sizes = [size for size in (128, 64, 32) if size < 2 * nbytes or size == 32]
    return [size for size in sizes if nbytes % size == 0 or layer.groups == 1 or kind.gathers]


def _stacks(kind: Patches, layer: Layer, filters: int) -> list[int]:
    depth = layer.geometry[0]
    sweeps = isinstance(kind, Squares) and depth.stride == depth.dilation == 1 and depth.taps > 1 and filters <= 64
    width = depth.taps * filters
    return (
        [1, depth.taps]
        if sweeps and not layer.phasing and width <= costs.WIDTHS[-1] and (width % 16 == 0 or width == 24)
        else [1]
    )


def _all(layer: Layer, multiprocessors: int) -> Iterator[Design | None]:
    for kind in patches.kinds(layer):
        most_sums = MOST_SUMS - _RESIDUAL_REGISTERS * layer.has_residual
        for filters, row_bytes in itertools.product(costs.widths(layer.filters), _row_sizes(kind, layer)):
            for stack, count in itertools.product(_stacks(kind, layer, filters), (1, 2, 3, 4, 6, 8)):
                if count * stack * filters <= 2 * most_sums:
                    yield fit(layer, Design(kind, filters, count, row_bytes, stack=stack))
            smallest = Design(kind, filters, 1, row_bytes)
            most = int(multiprocessors * _BLOCKS_IN_CLUSTERS) // smallest.tiles(layer, layer.geometry[0].outputs)
            yield from (fit(layer, smallest._replace(split=split)) for split in (2, 3, 4, 6, 8) if split <= most)


@functools.lru_cache(maxsize=1024)
def ranked(layer: Layer, multiprocessors: int) -> list[Design]:
    """The cheapest first."""
    depth = layer.geometry[0].outputs
    found = (each for each in _all(layer, multiprocessors) if each and each.tiles(layer, depth) <= MOST_TILES)
    return sorted(found, key=lambda each: each.cycles(layer, multiprocessors))
