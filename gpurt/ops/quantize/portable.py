"""Quantization on any device, through the kernels in kernels_src/fp8/ and kernels_src/mxfp4/."""

import math
from typing import NamedTuple, Self

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, next_power_of_two
from gpurt.operands import CHUNK_BYTES, ScaledView, mxfp4
from gpurt.ops.quantize.problem import QuantizeOperands, QuantizeProblem
from gpurt.runtime import Queue, View, copies, elementwise, launch, views
from gpurt.runtime.arrays.elementwise import THREADS, Shape, Strided

_USUALLY_HELD, _MOST_HELD = 4, 16  # chunks, in one thread's registers


class _AmaxArguments(NamedTuple):
    shape: Shape
    array: Strided  # the values that give amax, or the scales that it gives
    amax: Strided


class _DivideArguments(NamedTuple):
    shape: Shape
    out: Strided
    x: Strided
    scales: Strided


class _Block(NamedTuple):
    x_stride: int
    out_stride: int
    row_chunks: int
    chunks: int


class _BlocksArguments(NamedTuple):
    shape: Shape
    out: Strided
    x: Strided
    scales: Strided
    block: _Block


class _Mxfp4Arguments(NamedTuple):
    shape: Shape
    scales: Strided
    out: Strided
    x: Strided
    out_step: int
    x_step: int


_TO_MXFP4 = Variant("mxfp4/quantize.cu", "quantize", _Mxfp4Arguments)
_FIND_AMAX = Variant("fp8/find_amax.cu", "find_amax", _AmaxArguments)
_TO_SCALES = Variant("fp8/to_scales.cu", "to_scales", _AmaxArguments)
_DIVIDE = Variant("fp8/divide.cu", "divide", _DivideArguments)
_QUANTIZE_BLOCKS = Variant("fp8/quantize_blocks.cu", "quantize_blocks", _BlocksArguments)


class _ThreadMap(NamedTuple):
    """The threads that share a block, and the chunks that each holds."""

    threads_per_scale: int
    held: int

    @classmethod
    def of(cls, rows: int, row_chunks: int, warp_size: int) -> Self | None:
        """Spread a block over threads, or return None if it does not fit in their registers."""
        if rows > 1 and row_chunks > THREADS:
            return None
        threads = next_power_of_two(max(ceil_div(rows * row_chunks, _USUALLY_HELD), row_chunks if rows > 1 else 1))
        threads = THREADS if threads > warp_size else threads
        held = ceil_div(rows, threads // row_chunks) if rows > 1 else ceil_div(row_chunks, threads)
        return cls(threads, max(next_power_of_two(held), 2)) if held <= _MOST_HELD else None

    def variant(self, wide: DType, fp8: DType) -> Variant:
        return _QUANTIZE_BLOCKS.also(wide=wide, fp8=fp8, **self._asdict())


def _default_variants(target: Target) -> list[Variant]:
    wide, fp8 = dtypes.BFLOAT16, dtypes.resolve(next(iter(target.fp8_types), dtypes.E4M3FN))
    blocks = ((1, 16), (1, 512), (128, 16))  # 1 x 128, a row of 4096, and 128 x 128
    return [
        *(each.variant(wide, fp8) for block in blocks if (each := _ThreadMap.of(*block, target.warp_size))),
        *elementwise.specialisations(_FIND_AMAX.also(wide=wide), 2),
        *elementwise.specialisations(_DIVIDE.also(wide=wide, fp8=fp8), 2),
        elementwise.specialise(_TO_SCALES.also(fp8=fp8), 1),
        elementwise.specialisations(_TO_MXFP4.also(wide=wide), 2)[-1],
    ]


def quantize_into(out: ScaledView, x: View, scale: View | float | None, stream: Queue) -> None:
    """Other ops call this too, for their fp8 results."""
    if isinstance(scale, View):
        if scale.address != out.scale.address:
            copies.copy(out.scale, scale, stream)
    elif scale is not None or not x.size:
        copies.assign_number(out.scale, 1 if scale is None else scale, stream)
    for scales, codes, values in out.factor.pieces(x):
        if scale is None:
            if _in_one_pass(scales, codes, values, stream):
                continue
            stream.note("x is read twice, first for its scales")
            amax = views.clear(views.new(stream, scales.shape, dtypes.INT32), stream)
            elementwise.launch(stream, _FIND_AMAX.also(wide=x.dtype), [values, amax], reduces=True)
            elementwise.launch(stream, _TO_SCALES.also(fp8=codes.dtype), [scales, amax])
        elementwise.launch(stream, _DIVIDE.also(wide=x.dtype, fp8=codes.dtype), [codes, values, scales])


def _in_one_pass(scales: View, codes: View, x: View, stream: Queue) -> bool:
    """Quantize a piece if each block is a few aligned rows that fit in registers."""
    axes, chunk = x.ndim // 2, CHUNK_BYTES // x.itemsize
    within = elementwise.walk([each.strided(each.shape[axes:], each.strides[axes:]) for each in (codes, x)])
    across = elementwise.walk([each.strided(each.shape[:axes], each.strides[:axes]) for each in (codes, x, scales)])
    if len(within.extents) > 2 or len(across.extents) > elementwise.MAX_AXES:
        return False
    for array, (step, *outer), between in zip((codes, x), within.strides, across.strides, strict=False):
        starts = within.extents[0], array.address % CHUNK_BYTES // array.itemsize, *outer, *between
        if step != 1 or any(start % chunk for start in starts):
            return False
    rows, row_chunks = math.prod(within.extents[1:]), within.extents[0] // chunk
    if not (mapping := symbols.decide(_ThreadMap.of, rows, row_chunks, stream.device.info.warp_size)):
        return False

    threads, count = mapping.threads_per_scale, math.prod(across.extents)
    if rows > 1:
        block = _Block(within.strides[1][1], within.strides[0][1], row_chunks, rows * row_chunks)
    else:
        block = _Block(threads * chunk, threads * chunk, threads, row_chunks)
    arguments = _BlocksArguments._make((*across.arguments(count, (codes, x, scales)), block))
    blocks = elementwise.grid(stream.device, ceil_div(count * threads, THREADS))
    launch(stream, mapping.variant(x.dtype, codes.dtype), blocks, THREADS, arguments)
    return True


class _Runner:
    name, description = "", "one pass over x, where the scales are given or a block fits in registers"

    def __call__(self, operands: QuantizeOperands, out: ScaledView, stream: Queue) -> None:
        if out.data.dtype is not dtypes.UINT8:
            quantize_into(out, *operands, stream)
            return
        x = operands.x
        arrays = [out.scale, out.data[..., :: mxfp4.BLOCK_BYTES], x[..., :: mxfp4.BLOCK]]
        elementwise.launch(stream, _TO_MXFP4.also(wide=x.dtype), arrays, out.data.steps[-1], x.steps[-1])


PORTABLE: Implementation[QuantizeProblem, QuantizeOperands] = Implementation(
    "portable", lambda problem: [_Runner()], default_variants=_default_variants
)
