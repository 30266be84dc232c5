"""The ways to deal output pixels into patches and load their input; see squares.cuh and runs.cuh."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.layout import Ints, ceil_div, round_up
from gpurt.ops import divisors, hopper
from gpurt.ops.conv3d import geometry
from gpurt.ops.conv3d.geometry import Axis, Geometry, Phasing
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import MAX_EXTENT
from gpurt.ops.specs import Spec

ITEMSIZE, SIDE, PATCH = 2, 8, 64
LONGEST_BOX, LONGEST_STEP, FURTHEST_CORNER = 256, 8, 15  # TMA's limits

_PATCHING_TAIL = struct.Struct("iiI")


class Layer(NamedTuple):
    """One launch's sizes."""

    samples: int
    geometry: Geometry
    groups: int
    channels: int  # of a group, padded to whole chunks
    filters: int  # of a group
    replicates: bool
    phasing: tuple[Phasing, ...] = ()
    has_residual: bool = False

    @property
    def phases(self) -> int:
        return math.prod(axis.stride for axis in self.phasing)


class Reach(NamedTuple):
    taps: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @classmethod
    def of(cls, axis: Axis) -> Reach:
        return cls(axis.taps, axis.stride, axis.dilation if axis.taps > 1 else 1)


class Squares(NamedTuple):
    y: Reach
    x: Reach
    gathers: bool  # with threads, not TMA

    @property
    def name(self) -> str:
        return "gathered" if self.gathers else "squares"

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

    def patches(self, layer: Layer, sweeps: int) -> int:
        return layer.samples * sweeps * math.prod(_squares_in_plane(layer))

    def passes(self, layer: Layer) -> int:
        return layer.geometry[0].taps

    def tensor_map(self, x: Spec, layer: Layer, row_bytes: int, count: int) -> TensorMap | None:
        (_, rows, columns), step = self.halo, self.x.stride
        box = row_bytes // ITEMSIZE, (columns - 1) * step + 1, rows
        (channels, width, *outer), strides = map_axes(x)
        if self.gathers:
            return None
        is_dense = channels * ITEMSIZE == strides[0] == row_bytes
        if self._takes_lines(row_bytes) and is_dense and channels * width <= MAX_EXTENT:
            return TensorMap(
                ITEMSIZE, (channels * width, 1, *outer), strides, (box[0] * box[1], 1, rows), swizzled=False
            )
        return TensorMap(ITEMSIZE, (channels, width, *outer), strides, box, (1, step), swizzled=row_bytes > CHUNK_BYTES)

    def defines(self) -> dict[str, str | int]:
        y, x = (",".join(map(str, reach)) for reach in (self.y, self.x))
        return {"kind": "Squares", "reach_y": y, "reach_x": x, "gathers": int(self.gathers)}

    def __str__(self) -> str:
        return f"squares of pixels, {'gathered' if self.gathers else 'loaded by TMA'} with their halos"


class Runs:
    name, taps, taps_across, pairs_taps, gathers = "runs", 1, 1, False, False
    pixels = stored_pixels = PATCH

    def rows_of_boxes(self, row_bytes: int) -> int:
        return PATCH

    def patches(self, layer: Layer, sweeps: int) -> int:
        return ceil_div(layer.samples * math.prod(axis.outputs for axis in layer.geometry), PATCH)

    def passes(self, layer: Layer) -> int:
        return math.prod(axis.taps for axis in layer.geometry)

    def tensor_map(self, x: Spec, layer: Layer, row_bytes: int, count: int) -> TensorMap | None:
        axes = layer.geometry[::-1]
        corners = tuple(-axis.before for axis in axes), tuple(axis.after - axis.span + 1 for axis in axes)
        box, steps = (row_bytes // ITEMSIZE, count * PATCH), (1, *(axis.stride for axis in axes))
        return TensorMap(ITEMSIZE, *map_axes(x), box, steps, corners)

    def defines(self) -> dict[str, str | int]:
        return {"kind": "Runs", "reach_y": "1,1,1", "reach_x": "1,1,1", "gathers": 0}

    def __str__(self) -> str:
        return "runs of pixels, gathered by TMA for each tap"


Patches: TypeAlias = Squares | Runs
RUNS = Runs()


def map_axes(x: Spec) -> tuple[Ints, Ints]:
    return x.shape[::-1], tuple(map(hopper.checked_stride, x.shape[:4], x.strides[:4]))[::-1]


def _squares_in_plane(layer: Layer) -> tuple[int, int]:
    _, down, across = (ceil_div(axis.outputs, SIDE) for axis in layer.geometry)
    return across, down


def pack(kind: Patches, layer: Layer, sweeps: int) -> bytes:
    """A ``Patching``."""
    grid = divisors.pack(*_squares_in_plane(layer), sweeps)
    planes = ceil_div(layer.geometry[0].outputs, sweeps)
    return (
        geometry.pack(layer.geometry) + grid + _PATCHING_TAIL.pack(planes, layer.samples, kind.patches(layer, sweeps))
    )


def has_whole_lines(pixels: TensorMap | None, row_bytes: int) -> bool:
    return bool(pixels and pixels.box[0] * ITEMSIZE > row_bytes)


def squares(layer: Layer) -> Squares:
    """By TMA if it can: it pads only with zeros."""
    y, x = map(Reach.of, layer.geometry[1:])
    _, rows, columns = Squares(y, x, False).halo
    fits_box = x.stride <= LONGEST_STEP and max(rows, columns * x.stride) <= LONGEST_BOX
    return Squares(y, x, gathers=layer.replicates or not fits_box)


def kinds(layer: Layer) -> Iterator[Patches]:
    """Those that can serve. Gathering also stops at the end of a group."""
    yield (usual := squares(layer))
    if layer.groups > 1 and not usual.gathers:
        yield usual._replace(gathers=True)
    fits_im2col = all(
        axis.stride <= LONGEST_STEP and max(axis.before, axis.after, axis.span - 1) <= FURTHEST_CORNER
        for axis in layer.geometry
    )
    if fits_im2col and not layer.replicates and not layer.phasing:
        yield RUNS
