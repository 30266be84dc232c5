"""Puts an operand's channels last and pads each group of them, through kernels_src/conv3d/pack.cu."""

from typing import Annotated, NamedTuple

from gpurt import layout
from gpurt.dtypes import DType
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div, round_up
from gpurt.operands import CHUNK_BYTES, MAX_EXTENT, Spec, staging
from gpurt.runtime import Queue, View, copies, elementwise, launch, views

LAUNCH_CHUNKS = MAX_EXTENT  # The kernel counts them in 32 bits.

_THREADS, _IN_FLIGHT, _MAX_AXES = 256, 4, 5  # as in pack.cu
_LONGEST_STRIDE = CHUNK_BYTES << 32  # The matrix kernels count an input's strides in 32 bits, in chunks.


class _Walk(NamedTuple):
    channel_stride: int
    strides: Annotated[Ints, _MAX_AXES]
    group_chunks: Divisor
    extents: Annotated[tuple[Divisor, ...], _MAX_AXES - 1]
    axes: int
    channels: int


class _Arguments(NamedTuple):
    out: View
    source: View
    walk: _Walk
    chunks: int


VARIANTS = {size: Variant("conv3d/pack.cu", "pack", _Arguments).also(bits=f"u{8 * size}") for size in (2, 4)}


def padded(channels: int, dtype: DType) -> int:
    """A group's channels, once they fill whole chunks."""
    return round_up(channels or 1, CHUNK_BYTES // dtype.itemsize)


def is_packed(spec: Spec, groups: int) -> bool:
    """Whether kernels can read it in chunks as it is."""
    is_whole = spec.shape[4] == groups * padded(spec.shape[4] // groups, spec.dtype)
    in_range = (0 < stride < _LONGEST_STRIDE or extent <= 1 for extent, stride in zip(*spec[:2], strict=True))
    # The channels are tested first, so that a trace of an operand with its channels first guards no other stride.
    return is_whole and spec.strides[4] == spec.dtype.itemsize and spec.is_chunked(4) and all(in_range)


def pack(array: View, groups: int, stream: Queue, name: str) -> View:
    """A dense copy, with each group of channels padded with zeros to whole chunks. ``name`` is for the note."""
    *outer, channels = array.shape
    packed = views.new(stream, (*outer, groups * padded(channels // groups, array.dtype)), array.dtype)
    if packed.shape[4] == channels:
        return staging.copied_in(stream, array, packed, f"{name} is copied to put its channels last")
    stream.note(f"{name} is copied to pad its channels")
    if packed.size:
        _pad(by_group(packed, groups), by_group(array, groups), stream)
    return packed


def concatenate(history: View, x: View, groups: int, stream: Queue) -> View:
    """A packed copy of the frames of both."""
    (samples, depth, *plane, channels), frames = x.shape, history.shape[1]
    packed = views.new(stream, (samples, frames + depth, *plane, groups * padded(channels // groups, x.dtype)), x.dtype)
    if packed.shape[4] > channels:
        views.clear(packed, stream)
    stream.note("history and x are copied to join them")
    for source, first in ((by_group(history, groups), 0), (by_group(x, groups), frames)):
        target = packed.strided(source.shape, by_group(packed, groups).strides, first * packed.strides[1])
        copies.copy(target, source, stream)
    return packed


def by_group(array: View, groups: int) -> View:
    """The same elements, with an axis for the groups and then one for each group's channels."""
    channels, step = array.shape[4] // groups, array.strides[4]
    return array.strided((*array.shape[:4], groups, channels), (*array.strides[:4], channels * step, step))


def _pad(packed: View, source: View, stream: Queue) -> None:
    chunks, size = packed.nbytes // CHUNK_BYTES, packed.itemsize
    if chunks > LAUNCH_CHUNKS:
        axis = next(axis for axis, extent in enumerate(packed.shape) if extent > 1)  # so that each half stays dense
        middle = packed.shape[axis] // 2
        for half in (slice(middle), slice(middle, None)):
            key = (*[slice(None)] * axis, half)
            _pad(packed[key], source[key], stream)
        return

    axes = layout.merge_axes(source.shape[:5], source.steps[:5])[::-1] or [(1, 0)]
    extents, steps = zip(*axes, *[(1, 0)] * (_MAX_AXES - len(axes)), strict=True)
    group_chunks, divisors = Divisor.of(packed.shape[5] * size // CHUNK_BYTES), tuple(map(Divisor.of, extents[:-1]))
    walk = _Walk(source.steps[5], steps, group_chunks, divisors, len(axes), source.shape[5])
    blocks = elementwise.grid(stream.device, ceil_div(chunks, _THREADS * _IN_FLIGHT))
    launch(stream, VARIANTS[size], blocks, _THREADS, _Arguments(packed, source, walk, chunks))
