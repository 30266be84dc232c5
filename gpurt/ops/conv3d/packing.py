"""Puts an operand's channels last and pads each group of them, through kernels_src/conv3d/pack.cu."""

from __future__ import annotations

import functools
import struct

from gpurt import layout
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import divisors
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import MAX_EXTENT
from gpurt.runtime import arrays, copies, elementwise, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

LAUNCH_CHUNKS = MAX_EXTENT  # the kernel counts them in 32 bits

_THREADS, _IN_FLIGHT, _MAX_AXES = 256, 4, 5  # as in pack.cu
_WALK = struct.Struct("6q60sii4x")


@functools.cache
def _variant(itemsize: int) -> Variant:
    return Variant.of("conv3d/pack.cu", "pack", bits=f"u{8 * itemsize}")


def default_variants() -> list[Variant]:
    return [_variant(2), _variant(4)]


def pack(array: Array, groups: int, group_channels: int, stream: Stream) -> Array:
    """Dense scratch memory, with each group padded with zeros to ``group_channels``, which fill whole chunks."""
    packed = arrays.new(stream, (*array.shape[:4], groups * group_channels), array._type, purpose="scratch")
    pack_into(packed, array, stream, groups)
    return packed


def pack_into(packed: Array, array: Array, stream: Stream, groups: int) -> None:
    *outer, channels = array.shape
    if packed.shape == array.shape:
        copies.copy(packed, array, stream)
    elif packed.size:
        given, step = channels // groups, array.strides[4]
        by_group = array._view((*outer, groups, given), (*array.strides[:4], given * step, step))
        _pad(packed.reshape(*outer, groups, packed.shape[4] // groups), by_group, stream)


def _pad(packed: Array, source: Array, stream: Stream) -> None:
    chunks, size = packed.nbytes // CHUNK_BYTES, packed.itemsize
    if chunks > LAUNCH_CHUNKS:
        axis = next(axis for axis, extent in enumerate(packed.shape) if extent > 1)  # so that each half stays dense
        middle = packed.shape[axis] // 2
        for half in (slice(middle), slice(middle, None)):
            key = (*[slice(None)] * axis, half)
            _pad(packed[key], source[key], stream)
        return

    axes = layout.merge_axes(source.shape[:5], source.strides[:5])[::-1] or [(1, 0)]
    extents, strides = zip(*axes, *[(1, 0)] * (_MAX_AXES - len(axes)), strict=True)
    counts = divisors.pack(packed.shape[5] * size // CHUNK_BYTES, *extents[:-1])
    steps = [stride // size for stride in (source.strides[5], *strides)]
    values = packed._ptr, source._ptr, _WALK.pack(*steps, counts, len(axes), source.shape[5]), chunks
    blocks = elementwise.grid(stream.device, ceil_div(chunks, _THREADS * _IN_FLIGHT))
    kernel = kernels.own(stream.device, _variant(size))
    kernel._submit(stream, blocks, _THREADS, 0, values, [source._buffer], [packed._buffer])
