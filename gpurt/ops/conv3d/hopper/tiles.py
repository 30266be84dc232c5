"""The ways to divide output pixels into M tiles and load their input; see halo_tiles.cuh and im2col_tiles.cuh."""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple, Self, TypeAlias

from gpurt.backends.protocol import TensorMap
from gpurt.families.structs import Divisor
from gpurt.layout import Ints, ceil_div, round_up
from gpurt.operands import CHUNK_BYTES, MAX_EXTENT
from gpurt.ops.conv3d.geometry import ZEROS, Geometry
from gpurt.ops.conv3d.hopper.layers import LONGEST_BOX, LONGEST_STEP, FilterAxis, Layer, MapAxes, input_map
from gpurt.ops.conv3d.structs import KernelGeometry

SIDE, M_TILE = 8, 64  # in pixels


class HaloTiles(NamedTuple):
    """Squares of 8 x 8 pixels, each loaded once with the halo that a plane of the filter reaches."""

    y: FilterAxis
    x: FilterAxis
    gathers: bool  # with threads, not TMA

    @property
    def name(self) -> str:
        return "gathered" if self.gathers else "halo"

    @property
    def halo(self) -> tuple[int, int, int]:
        """Its phases, rows and columns."""
        y, x = self.y, self.x
        return min(x.stride, x.span), (SIDE - 1) * y.stride + y.span, SIDE + (x.span - 1) // x.stride

    @property
    def pixels(self) -> int:
        return math.prod(self.halo)

    @property
    def stored_pixels(self) -> int:
        return self.halo[0] * round_up(math.prod(self.halo[1:]), 8)

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def taps_across(self) -> int:
        return self.x.taps

    @property
    def pairs_taps(self) -> bool:
        """Whether a wgmma can take two taps of a row: the second must lie after the first."""
        phases = [tap * self.x.dilation % self.x.stride for tap in range(min(self.x.taps, 9))]
        return self.x.taps <= 8 and all(map(operator.le, phases[::2], phases[1::2]))

    def rows_of_boxes(self, row_bytes: int) -> int:
        return self.halo[1] if self._takes_lines(row_bytes) else self.pixels

    def _takes_lines(self, row_bytes: int) -> bool:
        return row_bytes == CHUNK_BYTES and self.x.stride == 1 and self.halo[2] * 8 <= LONGEST_BOX

    @staticmethod
    def m_tiles(pixels: Ints, sweeps: int) -> int:
        return pixels[0] * sweeps * ceil_div(pixels[2], SIDE) * ceil_div(pixels[3], SIDE)

    def passes(self, layer: Layer) -> int:
        return layer.axes[0].taps

    def has_whole_lines(self, x: MapAxes, row_bytes: int, itemsize: int) -> bool:
        """Whether a row of TMA's boxes can be a line of pixels."""
        (channels, width, *_), strides = x
        is_dense = channels * itemsize == strides[0] == row_bytes
        return not self.gathers and self._takes_lines(row_bytes) and is_dense and channels * width <= MAX_EXTENT

    def tensor_map(
        self, x: MapAxes, geometry: Geometry, row_bytes: int, itemsize: int, count: int, whole_lines: bool
    ) -> TensorMap | None:
        (_, rows, columns), step = self.halo, self.x.stride
        box = row_bytes // itemsize, (columns - 1) * step + 1, rows
        (channels, width, *outer), strides = x
        if self.gathers:
            return None
        if whole_lines:
            return input_map(
                itemsize, (channels * width, 1, *outer), strides, (box[0] * box[1], 1, rows), swizzled=False
            )
        return input_map(itemsize, *x, box, (1, step), swizzled=row_bytes > CHUNK_BYTES)

    def defines(self) -> dict[str, str | int]:
        y, x = (",".join(map(str, axis)) for axis in (self.y, self.x))
        return {"kind": "HaloTiles", "filter_y": y, "filter_x": x, "gathers": int(self.gathers)}

    def __str__(self) -> str:
        return f"halo tiles {'gathered by threads' if self.gathers else 'loaded by TMA'}"


class Im2colTiles:
    """Runs of consecutive pixels, which TMA gathers again for each tap."""

    name, taps, taps_across, pairs_taps, gathers = "im2col", 1, 1, False, False
    pixels = stored_pixels = M_TILE

    def rows_of_boxes(self, row_bytes: int) -> int:
        return M_TILE

    @staticmethod
    def m_tiles(pixels: Ints, sweeps: int) -> int:
        return ceil_div(math.prod(pixels), M_TILE)

    def passes(self, layer: Layer) -> int:
        return math.prod(axis.taps for axis in layer.axes)

    def has_whole_lines(self, x: MapAxes, row_bytes: int, itemsize: int) -> bool:
        return False

    def tensor_map(
        self, x: MapAxes, geometry: Geometry, row_bytes: int, itemsize: int, count: int, whole_lines: bool
    ) -> TensorMap | None:
        axes = geometry[::-1]
        corners = tuple(-axis.before for axis in axes), tuple(axis.after - axis.span + 1 for axis in axes)
        box, steps = (row_bytes // itemsize, count * M_TILE), (1, *(axis.stride for axis in axes))
        return input_map(itemsize, *x, box, steps, corners)

    def defines(self) -> dict[str, str | int]:
        return {"kind": "Im2colTiles", "filter_y": "1,1,1", "filter_x": "1,1,1", "gathers": 0}

    def __str__(self) -> str:
        return "im2col tiles gathered by TMA for each tap"


PixelTiles: TypeAlias = HaloTiles | Im2colTiles
_IM2COL = Im2colTiles()


class PixelTiling(NamedTuple):
    """See problem.cuh."""

    geometry: KernelGeometry
    across: Divisor
    down: Divisor
    sweeps: Divisor
    sweep_planes: int
    samples: int
    m_tiles: int

    @classmethod
    def of(cls, geometry: Geometry, pixels: Ints, sweeps: int, m_tiles: int) -> Self:
        samples, depth, height, width = pixels
        across, down = Divisor.of(ceil_div(width, SIDE)), Divisor.of(ceil_div(height, SIDE))
        planes = ceil_div(depth, sweeps)
        return cls(KernelGeometry.of(geometry), across, down, Divisor.of(sweeps), planes, samples, m_tiles)


def halo_tiles(layer: Layer) -> HaloTiles:
    """They are loaded by TMA if they can be. Within a plane it pads only with zeros."""
    _, y, x = layer.axes
    _, rows, columns = HaloTiles(y, x, False).halo
    fits_box = x.stride <= LONGEST_STEP and max(rows, columns * x.stride) <= LONGEST_BOX
    return HaloTiles(y, x, gathers=layer.modes[1:] != ZEROS[1:] or not fits_box)


def kinds(layer: Layer) -> Iterator[PixelTiles]:
    """The kinds that can serve. Gathering is offered for groups, since it stops at the end of one."""
    usual, can_gather = halo_tiles(layer), layer.itemsize == 2  # Only TMA rounds to TF32.
    if not usual.gathers:
        yield usual
    if can_gather and (usual.gathers or layer.groups > 1):
        yield usual._replace(gathers=True)
    if layer.fits_im2col and layer.modes == ZEROS and not layer.phasing and not layer.has_history:
        yield _IM2COL
