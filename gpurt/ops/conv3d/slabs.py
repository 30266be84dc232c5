"""Cuts a convolution into slabs, so that scratch memory stays bounded and kernels can count in 32 bits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gpurt.errors import UnsupportedError
from gpurt.layout import Ints, ceil_div
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.limits import MAX_LAUNCHES, MAX_SLABS
from gpurt.ops.operands import MAX_EXTENT
from gpurt.runtime.arrays import Array

SLAB_BYTES = 512 << 20  # of scratch
SLAB_PIXELS = MAX_EXTENT

Box: TypeAlias = tuple[slice, ...]  # some samples, planes, rows and columns


def extents(box: Box) -> Ints:
    return tuple([span.stop - span.start for span in box])


def pixels(box: Box) -> int:
    return math.prod(extents(box))


def whole(shape: Ints) -> Box:
    return tuple([slice(0, extent) for extent in shape])


def part(array: Array, box: Box) -> Array:
    return array if extents(box) == array.shape[:4] else array[box]


class Slab(NamedTuple):
    """Some of the output's pixels, and the input's that they need."""

    outputs: Box
    inputs: Box
    geometry: Geometry

    @classmethod
    def of(cls, geometry: Geometry, outputs: Box) -> Slab:
        inputs, axes = zip(*(axis.part(span) for axis, span in zip(geometry, outputs[1:], strict=True)), strict=True)
        return cls(outputs, (outputs[0], *inputs), axes)


def cut(box: Box, scratch_bytes: Callable[[Box], int], phases: int = 1) -> list[Box]:
    """Each slab takes a launch for each of ``phases``."""
    most = min(MAX_SLABS, MAX_LAUNCHES // phases)
    if not most or len(boxes := list(itertools.islice(_cut(box, scratch_bytes), most + 1))) > most:
        raise UnsupportedError(
            f"conv3d: this takes more than {MAX_SLABS:,} slabs or {MAX_LAUNCHES:,} launches ({phases:,} a slab); "
            'work on it in parts, or use impl="naive"'
        )
    return boxes


def _cut(box: Box, scratch_bytes: Callable[[Box], int]) -> Iterator[Box]:
    """Along the outermost axis that is left, so that a piece's pixels stay evenly spaced."""
    pieces = max(ceil_div(scratch_bytes(box), SLAB_BYTES), ceil_div(pixels(box), SLAB_PIXELS))
    if pieces <= 1 or pixels(box) <= 1:
        yield box
        return
    axis, extent = next(pair for pair in enumerate(extents(box)) if pair[1] > 1)
    step, span = ceil_div(extent, pieces), box[axis]
    for start in range(span.start, span.stop, step):
        yield from _cut((*box[:axis], slice(start, min(start + step, span.stop)), *box[axis + 1 :]), scratch_bytes)
