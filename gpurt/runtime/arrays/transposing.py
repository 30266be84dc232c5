"""Chooses the tile and the accesses of kernels_src/copy/transpose.cu."""

import functools
import math
from typing import NamedTuple

from gpurt.layout import Ints, ceil_div, round_up
from gpurt.runtime.arrays.elementwise import CHUNK_BYTES, MAX_AXES, Walk

_TILE_BYTES, _MOST_TILE_ELEMENTS = 16 << 10, 8192  # a thread holds its share in registers
_WIDE_SIDES, _NARROW_SIDES = (64, 32), (16, 8, 4)
_MOST_PACKED = 8  # each such extent is another variant
_FEWEST_ELEMENTS = 1 << 15  # a smaller copy takes as long as its launch, whichever the kernel
_LEAST_FILL = 1 / 32
_MOST_TILES = 2**24 - 1  # HIP's grids have fewer than 2^32 threads


class Tiling(NamedTuple):
    """The kernel's defines. Axis 0, the width, is the target's fastest, and axis 1 the source's."""

    width: int
    height: int
    to_run: int
    source_run: int
    straight_axis: int

    def tiles(self, extents: Ints) -> int:
        return ceil_div(extents[0], self.width) * ceil_div(extents[1], self.height) * math.prod(extents[2:])


def crossed(walked: Walk) -> Walk | None:
    """The same walk with the source's fastest axis second, unless both arrays have the same fastest axis."""
    steps = walked.strides[1]
    fastest = min((axis for axis, step in enumerate(steps) if step), key=lambda axis: abs(steps[axis]), default=0)
    if not fastest or not steps[0] or len(steps) > MAX_AXES:
        return None

    def reordered(values: Ints) -> Ints:
        return values[0], values[fastest], *values[1:fastest], *values[fastest + 1 :]

    return Walk(reordered(walked.extents), tuple(map(reordered, walked.strides)))


@functools.lru_cache(maxsize=256)  # Each script that a new size is tried on asks again.
def choose(walked: Walk, itemsizes: Ints, misalignments: Ints) -> Tiling | None:
    """Choose the tiles of a transposing copy, or return None if the elementwise copy will do better."""
    extents, elements = walked.extents, min(_TILE_BYTES // max(itemsizes), _MOST_TILE_ELEMENTS)
    if math.prod(extents) < _FEWEST_ELEMENTS:
        return None
    sides, runs, packed = list(_sides(extents[:2], elements)), [1, 1], None
    for axis, strides in enumerate(walked.strides):
        run, extent, row_stride = CHUNK_BYTES // itemsizes[axis], extents[axis], strides[1 - axis]
        if strides[axis] != 1 or misalignments[axis] or math.gcd(*strides[2:]) % run:
            continue
        if row_stride % run == 0 and (extent % run == 0 or extent > 4 * run):  # few runs are cut
            runs[axis] = run
        elif row_stride == extent <= sides[axis] <= _MOST_PACKED:
            runs[axis], sides[axis], packed = run, extent, axis
    # Single elements meet the fewest bank conflicts on the straight side, and after them, short rows.
    straight = min((1, 0), key=lambda axis: (axis != packed, runs[axis] > 1, sides[axis]))
    tiling = Tiling(sides[0], sides[1], runs[0], runs[1], straight)
    tiles = tiling.tiles(extents)
    return tiling if tiles <= _MOST_TILES and math.prod(extents) >= _LEAST_FILL * tiles * elements else None


@functools.lru_cache(maxsize=1024)
def _sides(extents: Ints, elements: int) -> tuple[int, int]:
    """The squarest tile that idles hardly more threads than any other."""
    shapes = [
        (elements // side, side) if axis else (side, elements // side)
        for side in (*_WIDE_SIDES, *_NARROW_SIDES)
        for axis in (0, 1)
        if side in _WIDE_SIDES or extents[axis] <= side  # cutting rows this short would waste memory transactions
    ]
    covered = {shape: round_up(extents[0], shape[0]) * round_up(extents[1], shape[1]) for shape in shapes}
    return next(shape for shape in shapes if 7 * covered[shape] <= 8 * min(covered.values()))
