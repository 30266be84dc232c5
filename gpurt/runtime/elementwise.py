"""Launches kernels that visit every element of some strided arrays; see gpurt/elementwise.cuh."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from gpurt import layout
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div
from gpurt.runtime import kernels

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.devices import Device
    from gpurt.runtime.streams import Stream

THREADS, MAX_AXES = 256, 6
CHUNK_BYTES = 16  # a thread's widest access

_BLOCKS_PER_MULTIPROCESSOR, _RESIDENT_BLOCKS = 64, 8
_SPACED_RUN, _SPACING = 16, 32  # as in elementwise.cuh
_SHAPE, _STRIDES = struct.Struct(f"{2 + MAX_AXES}q"), struct.Struct(f"{MAX_AXES}q")

_Outline: TypeAlias = tuple[Ints, Ints, int, int]  # an array's shape, strides, itemsize and misalignment
_Outlines: TypeAlias = tuple[_Outline | None, ...]


class Walk(NamedTuple):
    """The fewest axes that visit some arrays, fastest first. Strides are in elements."""

    extents: Ints
    strides: tuple[Ints, ...]  # for each array


def _padded(values: Ints) -> Ints:
    return (*values, *[0] * (MAX_AXES - len(values)))


def walk(arrays: Sequence[Array | None]) -> Walk:
    """In the memory order of the first array, to whose shape the others broadcast."""
    return _walk(_outlines(arrays))


def _outlines(arrays: Sequence[Array | None]) -> _Outlines:
    return tuple([None if a is None else (a.shape, a.strides, a._type.itemsize, a._ptr % CHUNK_BYTES) for a in arrays])


@functools.lru_cache(maxsize=4096)
def _walk(outlines: _Outlines) -> Walk:
    assert outlines[0]
    shape, lead, *_ = outlines[0]
    order = sorted(range(len(shape)), key=lambda axis: -abs(lead[axis]))

    def steps(outline: _Outline | None) -> Ints:
        own, strides, itemsize, _ = outline or ((), (), 1, 0)
        stretched = layout.broadcast_strides(own, strides, shape)
        assert stretched is not None
        return tuple(stretched[axis] // itemsize for axis in order)

    axes = layout.merge_axes(tuple(shape[axis] for axis in order), *map(steps, outlines))
    extents, *strides = zip(*(axes[::-1] or [(1, *[0] * len(outlines))]), strict=True)
    return Walk(extents, tuple(strides))


def _longest_run(walked: Walk, outlines: _Outlines) -> int:
    """How many adjacent elements a thread can move with one access to each array."""
    moving = [(each, steps) for each, steps in zip(outlines, walked.strides, strict=True) if each and steps[0]]
    run = CHUNK_BYTES // max((itemsize for (_, _, itemsize, _), _ in moving), default=CHUNK_BYTES)
    for (_, _, itemsize, misalignment), (inner, *outer) in moving:
        if inner != 1 or math.gcd(walked.extents[0], misalignment // itemsize, *outer) % run:
            return 1
    return run


def specialise(variant: Variant, run: int, adjacent: bool = True) -> Variant:
    return variant.also(run=run, adjacent=int(adjacent))


def specialisations(variant: Variant, itemsize: int) -> list[Variant]:
    """Every form that a kernel takes on arrays whose widest type has this size."""
    runs = dict.fromkeys((CHUNK_BYTES // itemsize, 1))
    return [*(specialise(variant, run) for run in runs), specialise(variant, _SPACED_RUN, adjacent=False)]


def grid(device: Device, blocks: int, per_multiprocessor: int = _BLOCKS_PER_MULTIPROCESSOR) -> int:
    return min(blocks, device.info.multiprocessors * per_multiprocessor)


class Launch:
    """A kernel that takes a Shape, a Strided for each array and then some extras, for arrays laid out like these."""

    def __init__(
        self, variant: Variant, walked: Walk, items: int, blocks: int, written: Collection[int] = (0,)
    ) -> None:
        self._variant, self._blocks, self._written = variant, blocks, written
        self._shape = _SHAPE.pack(items, len(walked.extents), *_padded(walked.extents))
        self._strides = [_STRIDES.pack(*_padded(strides)) for strides in walked.strides]

    def __call__(self, *arrays: Array | None, stream: Stream, extras: Sequence[Any] = ()) -> None:
        values = [self._shape]
        reads: list[Buffer] = []
        writes: list[Buffer] = []
        for index, array in enumerate(arrays):
            values.append((0 if array is None else array.ptr).to_bytes(8, "little") + self._strides[index])
            if array is not None:
                (writes if index in self._written else reads).append(array._buffer)
        kernel = kernels.own(stream.device, self._variant)
        kernel._submit(stream, self._blocks, THREADS, 0, (*values, *extras), reads, writes)


def launch(
    variant: Variant, arrays: Sequence[Array | None], stream: Stream, *extras: Any, reduces: bool = False
) -> None:
    """The kernel writes the first array, or if it ``reduces``, the last."""
    assert arrays[0] is not None
    if prepared := _prepare(variant, _outlines(arrays), stream.device, reduces):
        prepared(*arrays, stream=stream, extras=extras)
    elif arrays[0].size:  # too many axes
        shape = arrays[0].shape
        axis = next(axis for axis, extent in enumerate(shape) if extent > 1)
        for position in range(shape[axis]):
            key = (*[slice(None)] * axis, position)
            part = [None if array is None else array._broadcast(shape)[key] for array in arrays]
            launch(variant, part, stream, *extras, reduces=reduces)


@functools.lru_cache(maxsize=4096)
def _prepare(variant: Variant, outlines: _Outlines, device: Device, reduces: bool) -> Launch | None:
    walked = _walk(outlines)
    if 0 in walked.extents or len(walked.extents) > MAX_AXES:
        return None
    (inner, *outer), run = walked.extents, _longest_run(walked, outlines)
    if run == 1 and inner >= _SPACED_RUN * _SPACING // 2:
        variant, inner = specialise(variant, _SPACED_RUN, False), ceil_div(inner, _SPACED_RUN * _SPACING) * _SPACING
    else:
        variant, inner = specialise(variant, run), inner // run
    items = inner * math.prod(outer)
    blocks = grid(device, ceil_div(items, THREADS), _RESIDENT_BLOCKS if reduces else _BLOCKS_PER_MULTIPROCESSOR)
    return Launch(variant, walked, items, blocks, [len(outlines) - 1 if reduces else 0])
