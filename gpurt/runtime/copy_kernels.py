"""Chooses and launches the kernels in kernels_src/copy/."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div
from gpurt.runtime import kernels

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.streams import Stream

_THREADS, _MAX_AXES = 256, 6  # as in copy.cu
_CHUNK_BYTES = 16
_BLOCKS_PER_MULTIPROCESSOR = 64
_WORTH_TRANSPOSING = 8  # a shorter axis leaves most of a square's threads idle
_WORDS = 960  # a launch carries 4 KiB of arguments

_BITS = {size: dtypes.BY_NAME[name] for size, name in {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}.items()}
_WRITE_WORDS = Variant.of("copy/write_words.cu", "write_words", words=_WORDS)


def _variant(to: DType, source: DType, run: int) -> Variant:
    """With ``run`` 0 it transposes."""
    if to is source:
        to = source = _BITS.get(to.itemsize, to)  # one kernel for each size
    return Variant.of("copy/copy.cu", "copy", to=to.in_kernels, source=source.in_kernels, run=run, side=_side(to))


def _side(to: DType) -> int:
    return 64 if to.itemsize <= 2 else 32


def default_variants() -> list[Variant]:
    pairs = [(dtypes.BFLOAT16, dtypes.BFLOAT16), (dtypes.FLOAT32, dtypes.FLOAT32)]
    pairs += [(dtypes.BFLOAT16, dtypes.FLOAT32), (dtypes.FLOAT32, dtypes.BFLOAT16)]
    return [_WRITE_WORDS, *(_variant(*pair, run) for pair in pairs for run in (0, 1, _longest_run(*pair)))]


def _longest_run(to: DType, source: DType) -> int:
    return _CHUNK_BYTES // max(to.itemsize, source.itemsize)


def copy(target: Array, source: Array, stream: Stream) -> None:
    """The arrays have one shape, are not empty, and do not overlap."""
    order = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    steps = ([array.strides[axis] // array.itemsize for axis in order] for array in (source, target))
    # (extent, source's stride, target's stride), the target's fastest axis first.
    axes = layout.merge_axes(tuple(target.shape[axis] for axis in order), *map(tuple, steps))[::-1] or [(1, 1, 1)]
    if len(axes) > _MAX_AXES:
        slowest = next(axis for axis in order if target.shape[axis] > 1)
        for position in range(target.shape[slowest]):
            key = (*[slice(None)] * slowest, position)
            copy(target[key], source[key], stream)
        return

    source_fastest = min(range(len(axes)), key=lambda i: abs(axes[i][1]) or math.inf)
    if source_fastest and min(axes[0][0], axes[source_fastest][0]) >= _WORTH_TRANSPOSING:
        axes.insert(1, axes.pop(source_fastest))
        run, side = 0, _side(target._type)
        total = blocks = math.prod(ceil_div(axis[0], side if i < 2 else 1) for i, axis in enumerate(axes))
    else:
        run = _run(axes, target, source)
        axes[0] = (axes[0][0] // run, axes[0][1] * run, axes[0][2] * run)
        total = target.size // run
        blocks = ceil_div(total, _THREADS)

    numbers = [number for axis in axes for number in axis]
    packed = struct.pack(f"{1 + len(numbers)}q{24 * (_MAX_AXES - len(axes))}x", len(axes), *numbers)
    blocks = min(blocks, stream.device.info.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)
    kernel = kernels.own(stream.device, _variant(target._type, source._type, run))
    kernel._submit(
        stream, blocks, _THREADS, 0, (target.ptr, source.ptr, packed, total), [source._buffer], [target._buffer]
    )


def _run(axes: list[Ints], target: Array, source: Array) -> int:
    """How many elements a thread can move with one access."""
    run = _longest_run(target._type, source._type)
    (extent, *inner), *outer = axes
    starts = [array.ptr // array.itemsize for array in (source, target)] + [step for axis in outer for step in axis[1:]]
    return run if inner == [1, 1] and math.gcd(extent, *starts) % run == 0 else 1


def write_words(target: Array, data: bytes, stream: Stream) -> None:
    kernel = kernels.own(stream.device, _WRITE_WORDS)
    for start in range(0, len(data), 4 * _WORDS):
        part = data[start : start + 4 * _WORDS]
        arguments = (target.ptr + start, part.ljust(4 * _WORDS, b"\0"), len(part) // 4)
        kernel._submit(stream, 1, _THREADS, 0, arguments, [], [target._buffer])
