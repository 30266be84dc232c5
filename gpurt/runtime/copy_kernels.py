"""Chooses and launches the kernels in kernels_src/copy/."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.runtime import elementwise, kernels, transposing
from gpurt.runtime.elementwise import CHUNK_BYTES, Walk

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.streams import Stream

_WORDS = 960  # a launch carries 4 KiB of arguments

_BITS = {size: dtypes.BY_NAME[f"uint{8 * size}"] for size in (1, 2, 4, 8)}
_WRITE_WORDS = Variant.of("copy/write_words.cu", "write_words", words=_WORDS)


@functools.cache
def _variant(kernel: str, to: DType, source: DType) -> Variant:
    if to is source:
        to = source = _BITS.get(to.itemsize, to)  # one kernel for each size
    return Variant.of(f"copy/{kernel}.cu", kernel, to=to.in_kernels, source=source.in_kernels)


@functools.lru_cache(maxsize=4096)
def _transposition(walked: Walk, to: DType, source: DType, misalignments: Ints) -> elementwise.Launch | None:
    crossed = transposing.crossed(walked)
    if not crossed or not (tiling := transposing.choose(crossed, (to.itemsize, source.itemsize), misalignments)):
        return None
    tiles = tiling.tiles(crossed.extents)
    return elementwise.Launch(_variant("transpose", to, source).also(**tiling._asdict()), crossed, tiles, tiles)


def default_variants() -> list[Variant]:
    found = [_WRITE_WORDS]
    matrix = Walk((4096, 4096), ((1, 4096), (4096, 1)))
    for to, source in [(dtypes.BFLOAT16, dtypes.BFLOAT16), (dtypes.BFLOAT16, dtypes.FLOAT32), (dtypes.FLOAT32,) * 2]:
        found += elementwise.specialisations(_variant("copy", to, source), source.itemsize)
        tiling = transposing.choose(matrix, (to.itemsize, source.itemsize), (0, 0))
        assert tiling is not None
        found.append(_variant("transpose", to, source).also(**tiling._asdict()))
    return found


def copy(target: Array, source: Array, stream: Stream) -> None:
    """The source broadcasts to the target, and does not overlap it."""
    misalignments = target._ptr % CHUNK_BYTES, source._ptr % CHUNK_BYTES
    if launch := _transposition(elementwise.walk([target, source]), target._type, source._type, misalignments):
        launch(target, source, stream=stream)
    else:
        elementwise.launch(_variant("copy", target._type, source._type), [target, source], stream)


def write_words(target: Array, data: bytes, stream: Stream) -> None:
    kernel = kernels.own(stream.device, _WRITE_WORDS)
    for start in range(0, len(data), 4 * _WORDS):
        part = data[start : start + 4 * _WORDS]
        arguments = (target.ptr + start, part.ljust(4 * _WORDS, b"\0"), len(part) // 4)
        kernel._submit(stream, 1, elementwise.THREADS, 0, arguments, [], [target._buffer])
