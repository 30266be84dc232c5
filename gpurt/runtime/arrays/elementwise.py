"""Launches kernels that visit every element of some strided arrays; see gpurt/elementwise.cuh."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from gpurt import layout, symbols
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core.devices import Device
from gpurt.runtime.core.queue import Queue
from gpurt.runtime.launch import launching

THREADS, MAX_AXES = 256, 6
CHUNK_BYTES = 16  # a thread's widest access

_BLOCKS_PER_MULTIPROCESSOR, _RESIDENT_BLOCKS = 64, 8
_SPACED_RUN, _SPACING = 16, 32  # as in elementwise.cuh


class Shape(NamedTuple):
    items: int
    axes: int
    extents: Annotated[Ints, MAX_AXES]


class Strided(NamedTuple):
    data: View | None
    strides: Annotated[Ints, MAX_AXES]


class Walk(NamedTuple):
    """The fewest axes that visit some arrays, fastest first. Strides are in elements."""

    extents: Ints
    strides: tuple[Ints, ...]  # for each array

    def arguments(self, items: int, arrays: Sequence[View | None]) -> list[Any]:
        """A Shape, and a Strided for each array."""
        padding = (0,) * (MAX_AXES - len(self.extents))
        strided = (Strided(array, steps + padding) for array, steps in zip(arrays, self.strides, strict=True))
        return [Shape(items, len(self.extents), self.extents + padding), *strided]


class Plan(NamedTuple):
    """All of a launch but the arrays' addresses."""

    variant: Variant
    blocks: int
    items: int
    walk: Walk

    def launch(self, stream: Queue, arrays: Sequence[View | None], *extras: Any) -> None:
        arguments = symbols.example(self.variant).arguments(*self.walk.arguments(self.items, arrays), *extras)
        launching.launch(stream, self.variant, self.blocks, THREADS, arguments)


def walk(arrays: Sequence[View | None]) -> Walk:
    """Walk the arrays in the memory order of the first, to whose shape the others broadcast."""
    lead = arrays[0]
    assert lead
    axes = [axis for axis, extent in enumerate(lead.shape) if extent != 1]
    axes.sort(key=lambda axis: -abs(lead.strides[axis]))
    steps = [array.broadcast(lead.shape).steps if array else (0,) * lead.ndim for array in arrays]
    merged = layout.merge_axes(*(tuple([each[axis] for axis in axes]) for each in (lead.shape, *steps)))
    extents, *strides = zip(*(merged[::-1] or [(1, *[0] * len(arrays))]), strict=True)
    return Walk(extents, tuple(strides))


def _longest_run(walked: Walk, arrays: Sequence[View | None]) -> int:
    """How many adjacent elements a thread can move with one access to each array."""
    moving = [(array, steps) for array, steps in zip(arrays, walked.strides, strict=True) if array and steps[0]]
    run = CHUNK_BYTES // max((array.itemsize for array, _ in moving), default=CHUNK_BYTES)
    for array, (inner, *outer) in moving:
        start = array.address % CHUNK_BYTES // array.itemsize
        if inner != 1 or any(each % run for each in (walked.extents[0], start, *outer)):
            return 1
    return run


def specialise(variant: Variant, run: int, adjacent: bool = True) -> Variant:
    return variant.also(run=run, adjacent=adjacent)


def specialisations(variant: Variant, itemsize: int) -> list[Variant]:
    """Every form that a kernel takes on arrays whose widest type has this size."""
    runs = dict.fromkeys((CHUNK_BYTES // itemsize, 1))
    return [*(specialise(variant, run) for run in runs), specialise(variant, _SPACED_RUN, adjacent=False)]


def grid(device: Device, blocks: int, per_multiprocessor: int = _BLOCKS_PER_MULTIPROCESSOR) -> int:
    """The blocks to launch, for a kernel whose blocks loop over that many units of work."""
    return symbols.minimum(blocks, device.info.multiprocessors * per_multiprocessor)


def plan(device: Device, variant: Variant, arrays: Sequence[View | None], reduces: bool = False) -> Plan | None:
    """Plan the launch, or return None if the arrays have too many axes for one."""
    if len((walked := walk(arrays)).extents) > MAX_AXES:
        return None
    (inner, *outer), run = walked.extents, _longest_run(walked, arrays)
    if run == 1 and inner >= _SPACED_RUN * _SPACING // 2:
        variant, inner = specialise(variant, _SPACED_RUN, False), ceil_div(inner, _SPACED_RUN * _SPACING) * _SPACING
    else:
        variant, inner = specialise(variant, run), inner // run
    items, most = inner * math.prod(outer), _RESIDENT_BLOCKS if reduces else _BLOCKS_PER_MULTIPROCESSOR
    return Plan(variant, grid(device, ceil_div(items, THREADS), most), items, walked)


def launch(stream: Queue, variant: Variant, arrays: Sequence[View | None], *extras: Any, reduces: bool = False) -> None:
    """The kernel takes a Shape, a Strided for each array, and then the extras. One that ``reduces`` gets few blocks."""
    lead = arrays[0]
    assert lead
    if not lead.size:
        return
    if planned := plan(stream.device, variant, arrays, reduces):
        planned.launch(stream, arrays, *extras)
        return
    axis = next(axis for axis, extent in enumerate(lead.shape) if extent > 1)
    for position in range(lead.shape[axis]):
        slices = [each and each.broadcast(lead.shape)[(*[slice(None)] * axis, position)] for each in arrays]
        launch(stream, variant, slices, *extras, reduces=reduces)
