"""Cuts a convolution into slabs, so that scratch memory stays bounded and kernels can count in 32 bits."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self, TypeAlias

from gpurt import symbols
from gpurt.errors import UnsupportedError
from gpurt.layout import Ints, ceil_div
from gpurt.operands.limits import MAX_EXTENT, MAX_LAUNCHES, MAX_SLABS
from gpurt.ops.conv3d.geometry import Geometry, Span
from gpurt.runtime import Queue, View

SLAB_BYTES = 512 << 20  # of scratch
SLAB_PIXELS = MAX_EXTENT

Box: TypeAlias = tuple[Span, ...]  # some samples, planes, rows and columns


def extents(box: Box) -> Ints:
    return tuple([span.stop - span.start for span in box])


def pixels(box: Box) -> int:
    return math.prod(extents(box))


def whole(shape: Ints) -> Box:
    return tuple([Span(0, extent) for extent in shape])


def part(array: View, box: Box) -> View:
    offset = sum(span.start * stride for span, stride in zip(box, array.strides, strict=False) if span.start)
    return array.strided((*extents(box), array.shape[4]), array.strides, offset)


def split_depth(box: Box, frames: int) -> tuple[Box, Box]:
    """Its part of a history of this many frames, and its part of the x that follows. Either may be empty."""
    if not frames:
        return (box[0], Span(0, 0), *box[2:]), box
    early = Span(*(symbols.minimum(end, frames) for end in box[1]))
    late = Span(*(symbols.maximum(end - frames, 0) for end in box[1]))
    return (box[0], early, *box[2:]), (box[0], late, *box[2:])


def note_count(count: int, stream: Queue) -> None:
    if count > 1:
        stream.note(f"in {count} slabs")


class Slab(NamedTuple):
    """Some of the output's pixels, and the input's that they need."""

    outputs: Box
    inputs: Box
    geometry: Geometry

    @classmethod
    def of(cls, geometry: Geometry, outputs: Box) -> Self:
        inputs, axes = zip(*(axis.part(span) for axis, span in zip(geometry, outputs[1:], strict=True)), strict=True)
        return cls(outputs, (outputs[0], *inputs), axes)


def cut(box: Box, scratch_bytes: Callable[[Box], int], phases: int = 1) -> list[Box]:
    """Boxes that each need little scratch. Each takes ``phases`` launches, and too many raise UnsupportedError."""
    most = min(MAX_SLABS, MAX_LAUNCHES // phases)
    if not most or len(boxes := list(itertools.islice(_cut(box, scratch_bytes), most + 1))) > most:
        raise UnsupportedError(
            f"conv3d: this takes more than {MAX_SLABS:,} slabs or {MAX_LAUNCHES:,} launches ({phases:,} a slab); "
            'work on it in parts, or use impl="naive"'
        )
    return boxes


def _cut(box: Box, scratch_bytes: Callable[[Box], int]) -> Iterator[Box]:
    """Cut the outermost axis that is longer than 1, so that a piece's pixels stay evenly spaced."""
    pieces = symbols.maximum(ceil_div(scratch_bytes(box), SLAB_BYTES), ceil_div(pixels(box), SLAB_PIXELS))
    if pieces <= 1 or pixels(box) <= 1:
        yield box
        return
    axis, extent = next(pair for pair in enumerate(extents(box)) if pair[1] > 1)
    step, span = ceil_div(extent, pieces), box[axis]
    for index in range(ceil_div(extent, step)):
        start = span.start + index * step
        piece = Span(start, symbols.minimum(start + step, span.stop))
        yield from _cut((*box[:axis], piece, *box[axis + 1 :]), scratch_bytes)
