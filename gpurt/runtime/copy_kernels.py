"""Chooses and launches the kernels in kernels_src/copy/."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div
from gpurt.runtime import elementwise, kernels

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.streams import Stream

_WORTH_TRANSPOSING = 8  # a shorter axis leaves most of a square's threads idle
_WORDS = 960  # a launch carries 4 KiB of arguments

_BITS = {size: dtypes.BY_NAME[f"uint{8 * size}"] for size in (1, 2, 4, 8)}
_WRITE_WORDS = Variant.of("copy/write_words.cu", "write_words", words=_WORDS)


@functools.cache
def _variant(kernel: str, to: DType, source: DType) -> Variant:
    if to is source:
        to = source = _BITS.get(to.itemsize, to)  # one kernel for each size
    return Variant.of(f"copy/{kernel}.cu", kernel, to=to.in_kernels, source=source.in_kernels)


def _side(to: DType) -> int:
    return 64 if to.itemsize <= 2 else 32


def default_variants() -> list[Variant]:
    found = [_WRITE_WORDS]
    for to, source in [(dtypes.BFLOAT16, dtypes.BFLOAT16), (dtypes.BFLOAT16, dtypes.FLOAT32), (dtypes.FLOAT32,) * 2]:
        found += elementwise.specialisations(_variant("copy", to, source), source.itemsize)
        found.append(_variant("transpose", to, source).also(side=_side(to)))
    return found


def copy(target: Array, source: Array, stream: Stream) -> None:
    """The source broadcasts to the target, and does not overlap it."""
    walked = elementwise.walk([target, source])
    extents, (_, steps) = walked
    fastest = min(range(len(steps)), key=lambda axis: abs(steps[axis]) or math.inf)
    crossed = fastest and steps[0] and min(extents[0], extents[fastest]) >= _WORTH_TRANSPOSING
    if not crossed or len(extents) > elementwise.MAX_AXES:
        elementwise.launch(_variant("copy", target._type, source._type), [target, source], stream)
        return

    def reordered(values: Ints) -> Ints:
        return values[0], values[fastest], *values[1:fastest], *values[fastest + 1 :]

    walked, side = elementwise.Walk(reordered(extents), tuple(map(reordered, walked.strides))), _side(target._type)
    squares = math.prod(ceil_div(extent, side if axis < 2 else 1) for axis, extent in enumerate(walked.extents))
    variant = _variant("transpose", target._type, source._type).also(side=side)
    elementwise.Launch(variant, walked, squares, elementwise.grid(stream.device, squares))(
        target, source, stream=stream
    )


def write_words(target: Array, data: bytes, stream: Stream) -> None:
    kernel = kernels.own(stream.device, _WRITE_WORDS)
    for start in range(0, len(data), 4 * _WORDS):
        part = data[start : start + 4 * _WORDS]
        arguments = (target.ptr + start, part.ljust(4 * _WORDS, b"\0"), len(part) // 4)
        kernel._submit(stream, 1, elementwise.THREADS, 0, arguments, [], [target._buffer])
