"""Chooses and launches the kernels in kernels_src/copy/."""

import functools
import struct
from collections.abc import Hashable
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.bounded import Bounded
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.runtime.arrays import elementwise, transposing
from gpurt.runtime.arrays.elementwise import CHUNK_BYTES, THREADS, Plan, Shape, Strided, Walk
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core.queue import Queue
from gpurt.runtime.core.stream_state import StreamState
from gpurt.runtime.launch.launching import launch

_WORDS = 960  # A launch carries 4 KiB of arguments.
_CODES = {"int32": "i", "int64": "q", "uint64": "Q", "float32": "f"}


class CopyArguments(NamedTuple):
    shape: Shape
    to: Strided
    source: Strided


class WordArguments(NamedTuple):
    to: View
    words: bytes
    length: int


_WRITE_WORDS = Variant("copy/write_words.cu", "write_words", WordArguments).also(words=_WORDS)

_plans: Bounded[Hashable, Plan | None] = Bounded(4096)  # for copies outside an op, which no script serves


def _variant(kernel: str, to: DType, source: DType) -> Variant:
    if to is source:
        to = source = dtypes.BITS.get(to.itemsize, to)  # One kernel serves all the types of a size.
    return Variant(f"copy/{kernel}.cu", kernel, CopyArguments).also(to=to, source=source)


@functools.cache
def _transposer(to: DType, source: DType, tiling: transposing.Tiling) -> Variant:
    return _variant("transpose", to, source).also(**tiling._asdict())


def default_variants() -> list[Variant]:
    found = [_WRITE_WORDS]
    matrix = Walk((4096, 4096), ((1, 4096), (4096, 1)))
    for to, source in [(dtypes.BFLOAT16, dtypes.BFLOAT16), (dtypes.BFLOAT16, dtypes.FLOAT32), (dtypes.FLOAT32,) * 2]:
        found += elementwise.specialisations(_variant("copy", to, source), source.itemsize)
        tiling = transposing.choose(matrix, (to.itemsize, source.itemsize), (0, 0))
        assert tiling is not None
        found.append(_transposer(to, source, tiling))
    return found


def copy(target: View, source: View, stream: Queue) -> None:
    """The source broadcasts to the target, and does not overlap it. Neither is empty."""
    both = target, source
    if not isinstance(stream, StreamState):
        planned = _plan(target, source)
    elif not (planned := _plans.get(key := (_key(target), _key(source)))):
        planned = _plans[key] = _plan(target, source)
    if planned:
        planned.launch(stream, both)
    else:
        elementwise.launch(stream, _variant("copy", target.dtype, source.dtype), both)


def _key(array: View) -> Hashable:
    return array.device, array.shape, array.strides, array.dtype, array.address % CHUNK_BYTES


def _plan(target: View, source: View) -> Plan | None:
    both = target, source
    crossed = transposing.crossed(elementwise.walk(both))
    itemsizes, misalignments = zip(*((each.itemsize, each.address % CHUNK_BYTES) for each in both), strict=True)
    if crossed and (tiling := symbols.apply(transposing.choose, crossed, itemsizes, misalignments)):
        tiles = symbols.apply(transposing.Tiling.tiles, tiling, crossed.extents)
        return Plan(symbols.apply(_transposer, target.dtype, source.dtype, tiling), tiles, tiles, crossed)
    return elementwise.plan(target.device, _variant("copy", target.dtype, source.dtype), both)


def write_numbers(target: View, values: tuple[float, ...], stream: Queue) -> None:
    """The target is dense, and has an element for each value."""
    most = 4 * _WORDS // target.itemsize
    for start in range(0, len(values), most):
        part, to = values[start : start + most], target.strided((), (), start * target.itemsize)
        words = symbols.apply(_as_words, _CODES[target.dtype.name], part)
        launch(stream, _WRITE_WORDS, 1, THREADS, WordArguments(to, words, len(part) * target.itemsize // 4))


def _as_words(code: str, values: tuple[float, ...]) -> bytes:
    return struct.pack(f"{len(values)}{code}", *values).ljust(4 * _WORDS, b"\0")
