"""Launches kernels that visit every element of some strided arrays; see gpurt/elementwise.cuh."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gpurt import layout
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div
from gpurt.runtime import kernels

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.streams import Stream

THREADS, MAX_AXES, CHUNK_BYTES = 256, 6, 16

_BLOCKS_PER_MULTIPROCESSOR = 64
_SPACED_RUN, _SPACING = 16, 32  # as in elementwise.cuh
_SHAPE, _STRIDED = struct.Struct(f"{2 + MAX_AXES}q"), struct.Struct(f"Q{MAX_AXES}q")


class Walk(NamedTuple):
    """The fewest axes that visit some arrays, fastest first. Strides are in elements."""

    extents: Ints
    strides: tuple[Ints, ...]  # for each array

    def pack_shape(self, items: int) -> bytes:
        return _SHAPE.pack(items, len(self.extents), *_padded(self.extents))

    def pack(self, index: int, array: Array | None) -> bytes:
        return _STRIDED.pack(array.ptr if array is not None else 0, *_padded(self.strides[index]))


def _padded(values: Ints) -> Ints:
    return (*values, *[0] * (MAX_AXES - len(values)))


def walk(arrays: Sequence[Array | None]) -> Walk:
    """In the memory order of the first array, to whose shape the others broadcast."""
    return _walk(tuple([None if each is None else (each.shape, each.strides, each.itemsize) for each in arrays]))


@functools.lru_cache(maxsize=4096)
def _walk(outlines: tuple[tuple[Ints, Ints, int] | None, ...]) -> Walk:
    assert outlines[0]
    shape, lead, _ = outlines[0]
    order = sorted(range(len(shape)), key=lambda axis: -abs(lead[axis]))

    def steps(outline: tuple[Ints, Ints, int] | None) -> Ints:
        own, strides, itemsize = outline or ((), (), 1)
        stretched = layout.broadcast_strides(own, strides, shape)
        assert stretched is not None
        return tuple(stretched[axis] // itemsize for axis in order)

    axes = layout.merge_axes(tuple(shape[axis] for axis in order), *map(steps, outlines))
    extents, *strides = zip(*(axes[::-1] or [(1, *[0] * len(outlines))]), strict=True)
    return Walk(extents, tuple(strides))


def longest_run(walked: Walk, arrays: Sequence[Array | None]) -> int:
    """How many adjacent elements a thread can move with one access to each array."""
    moving = [
        (array, steps) for array, steps in zip(arrays, walked.strides, strict=True) if array is not None and steps[0]
    ]
    run = CHUNK_BYTES // max((array.itemsize for array, _ in moving), default=CHUNK_BYTES)
    for array, (inner, *outer) in moving:
        if inner != 1 or math.gcd(walked.extents[0], array._ptr // array.itemsize, *outer) % run:
            return 1
    return run


def specialise(variant: Variant, run: int, adjacent: bool = True) -> Variant:
    return variant.also(run=run, adjacent=int(adjacent))


def specialisations(variant: Variant, itemsize: int) -> list[Variant]:
    """Every form that a kernel takes on arrays whose widest type has this size."""
    runs = dict.fromkeys((CHUNK_BYTES // itemsize, 1))
    return [*(specialise(variant, run) for run in runs), specialise(variant, _SPACED_RUN, adjacent=False)]


def grid(stream: Stream, blocks: int, per_multiprocessor: int = _BLOCKS_PER_MULTIPROCESSOR) -> int:
    return min(blocks, stream.device.info.multiprocessors * per_multiprocessor)


def slices(arrays: Sequence[Array | None]) -> list[list[Array | None]]:
    """The arrays cut along their first long axis, for a walk that has too many."""
    assert arrays[0] is not None
    shape = arrays[0].shape
    axis = next(axis for axis, extent in enumerate(shape) if extent > 1)
    keys = [(*[slice(None)] * axis, position) for position in range(shape[axis])]
    return [[None if array is None else array._broadcast(shape)[key] for array in arrays] for key in keys]


def launch(
    variant: Variant,
    arrays: Sequence[Array | None],
    stream: Stream,
    *extras: Any,
    written: int = 0,
    per_multiprocessor: int = _BLOCKS_PER_MULTIPROCESSOR,
) -> None:
    """The kernel takes a Shape, a Strided for each array, then ``extras``. It writes array number ``written``."""
    walked = walk(arrays)
    if 0 in walked.extents:
        return
    if len(walked.extents) > MAX_AXES:
        for part in slices(arrays):
            launch(variant, part, stream, *extras, written=written, per_multiprocessor=per_multiprocessor)
        return
    inner, *outer = walked.extents
    run = longest_run(walked, arrays)
    if run == 1 and inner >= _SPACED_RUN * _SPACING // 2:
        variant, inner = specialise(variant, _SPACED_RUN, False), ceil_div(inner, _SPACED_RUN * _SPACING) * _SPACING
    else:
        variant, inner = specialise(variant, run), inner // run
    items = inner * math.prod(outer)
    values = [walked.pack_shape(items), *(walked.pack(i, array) for i, array in enumerate(arrays)), *extras]
    used = [
        [a._buffer for i, a in enumerate(arrays) if a is not None and (i == written) == side] for side in (False, True)
    ]
    blocks = grid(stream, ceil_div(items, THREADS), per_multiprocessor)
    kernels.own(stream.device, variant)._submit(stream, blocks, THREADS, 0, values, *used)
