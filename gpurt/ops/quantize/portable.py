"""Quantization on any device, through the kernels in kernels_src/fp8/."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import specs
from gpurt.ops.quantize.problem import QuantizeOperands, QuantizeProblem
from gpurt.ops.scaled import Scaled
from gpurt.runtime import arrays, buffers, copies, elementwise, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.elementwise import CHUNK_BYTES, THREADS
from gpurt.runtime.streams import Stream

NAME = "portable"

_USUALLY_HELD, _MOST_HELD = 4, 16  # chunks, in one thread's registers
_BLOCK = struct.Struct("qqII")


def _variant(kernel: str, **types: DType) -> Variant:
    return Variant.of(f"fp8/{kernel}.cu", kernel, **{name: dtype.in_kernels for name, dtype in types.items()})


def _team_variant(wide: DType, fp8: DType, chunks: int, one_row: bool, warp_size: int) -> tuple[Variant, int]:
    """The kernel for blocks of this many chunks, and the threads that share one."""
    team = min(specs.bucket(ceil_div(chunks, _USUALLY_HELD)), THREADS)
    team = THREADS if team > warp_size else team
    held = max(specs.bucket(ceil_div(chunks, team)), _USUALLY_HELD)
    return _variant("quantize_blocks", wide=wide, fp8=fp8).also(team=team, held=held, one_row=int(one_row)), team


def default_variants(target: Target) -> list[Variant]:
    wide, fp8 = dtypes.BFLOAT16, dtypes.resolve(next(iter(target.fp8_types), dtypes.E4M3FN))
    blocks = ((16, True), (512, True), (2048, False))  # 1 x 128, a row of 4096, and 128 x 128
    return [
        *(_team_variant(wide, fp8, *block, target.warp_size)[0] for block in blocks),
        *elementwise.specialisations(_variant("find_largest", wide=wide), 2),
        *elementwise.specialisations(_variant("divide", wide=wide, fp8=fp8), 2),
        elementwise.specialise(_variant("to_scales", fp8=fp8), 1),
    ]


def refusal(problem: QuantizeProblem) -> str | None:
    return None


def launch(out: Scaled, x: Array, scale: Array | None, stream: Stream) -> None:
    if scale is not None:
        if scale.ptr != out.scale.ptr:
            copies.copy(out.scale, scale, stream)
    elif not x.size:
        copies.assign_number(out.scale, 1, stream)
    for scales, codes, values in out._factor.pieces(x):
        if scale is None:
            if _in_one_pass(scales, codes, values, stream):
                continue
            _find_scales(scales, codes._type, values, stream)
        elementwise.launch(_variant("divide", wide=x._type, fp8=codes._type), [codes, values, scales], stream)


def _find_scales(scales: Array, fp8: DType, x: Array, stream: Stream) -> None:
    largest = arrays.new(stream, scales.shape, dtypes.INT32, purpose="scratch")
    buffers.fill(stream, largest._buffer, largest.ptr, largest.nbytes)
    elementwise.launch(_variant("find_largest", wide=x._type), [x, largest], stream, written=1, per_multiprocessor=8)
    elementwise.launch(_variant("to_scales", fp8=fp8), [scales, largest], stream)


def _in_one_pass(scales: Array, codes: Array, x: Array, stream: Stream) -> bool:
    """Quantize a piece if each block is a few aligned rows that fit in registers."""
    axes, chunk = x.ndim // 2, CHUNK_BYTES // x.itemsize
    within = elementwise.walk([each._view(each.shape[axes:], each.strides[axes:]) for each in (codes, x)])
    across = elementwise.walk([each._view(each.shape[:axes], each.strides[:axes]) for each in (codes, x, scales)])
    chunks = math.prod(within.extents) // chunk
    if len(within.extents) > 2 or len(across.extents) > elementwise.MAX_AXES or chunks > THREADS * _MOST_HELD:
        return False
    for index, array in enumerate((codes, x)):
        step, *outer = within.strides[index]
        if (
            step != 1
            or math.gcd(within.extents[0], array._ptr // array.itemsize, *outer, *across.strides[index]) % chunk
        ):
            return False

    variant, team = _team_variant(x._type, codes._type, chunks, len(within.extents) == 1, x.device.info.warp_size)
    count = math.prod(across.extents)
    block = _BLOCK.pack(within.strides[1][-1], within.strides[0][-1], within.extents[0] // chunk, chunks)
    values = across.pack_shape(count), across.pack(0, codes), across.pack(1, x), across.pack(2, scales), block
    blocks, written = elementwise.grid(stream, ceil_div(count * team, THREADS)), [codes._buffer, scales._buffer]
    kernels.own(x.device, variant)._submit(stream, blocks, THREADS, 0, values, [x._buffer], written)
    return True


class _Runner:
    name = ""
    description = "one pass for aligned blocks of up to 64 KiB or with a given scale, and otherwise two"

    def __init__(self, problem: QuantizeProblem) -> None:
        self.workspace_bytes = 0 if problem.scale else 4 * math.prod(problem.output.scale_shape)

    def __call__(self, operands: QuantizeOperands, out: Scaled, stream: Stream) -> None:
        launch(out, *operands, stream)


def runners(problem: QuantizeProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
