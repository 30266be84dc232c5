"""Quantization on any device, through the kernels in kernels_src/fp8/."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import specs
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.quantize.problem import QuantizeOperands, QuantizeProblem
from gpurt.ops.scaled import Scaled
from gpurt.ops.script import Script
from gpurt.ops.specs import Spec
from gpurt.runtime import copies, elementwise
from gpurt.runtime.arrays import Array
from gpurt.runtime.elementwise import THREADS
from gpurt.runtime.streams import Stream

NAME = "portable"

_USUALLY_HELD, _MOST_HELD = 4, 16  # chunks, in one thread's registers
_BLOCK = struct.Struct("qqII")


def _variant(kernel: str, **types: DType) -> Variant:
    return Variant.of(f"fp8/{kernel}.cu", kernel, **{name: dtype.in_kernels for name, dtype in types.items()})


class _Team(NamedTuple):
    """The threads that share a block, and the chunks that each holds."""

    team: int
    held: int

    @classmethod
    def of(cls, rows: int, row_chunks: int, warp_size: int) -> _Team:
        team = specs.bucket(max(ceil_div(rows * row_chunks, _USUALLY_HELD), row_chunks if rows > 1 else 1))
        team = THREADS if team > warp_size else team
        held = ceil_div(rows, team // row_chunks) if rows > 1 else ceil_div(row_chunks, team)
        return cls(team, max(specs.bucket(held), 2))

    def variant(self, wide: DType, fp8: DType) -> Variant:
        return _variant("quantize_blocks", wide=wide, fp8=fp8).also(**self._asdict())


def default_variants(target: Target) -> list[Variant]:
    wide, fp8 = dtypes.BFLOAT16, dtypes.resolve(next(iter(target.fp8_types), dtypes.E4M3FN))
    blocks = ((1, 16), (1, 512), (128, 16))  # 1 x 128, a row of 4096, and 128 x 128
    return [
        *(_Team.of(*block, target.warp_size).variant(wide, fp8) for block in blocks),
        *elementwise.specialisations(_variant("find_largest", wide=wide), 2),
        *elementwise.specialisations(_variant("divide", wide=wide, fp8=fp8), 2),
        elementwise.specialise(_variant("to_scales", fp8=fp8), 1),
    ]


def refusal(problem: QuantizeProblem) -> str | None:
    return None


def stage(script: Script, out: Scaled, x: Array, scale: Array | None) -> None:
    """Add the steps that quantize ``x`` into ``out``."""
    if scale is not None:
        script.do(copies.copy, out.scale, scale)
    elif not x.size:
        script.fill(out.scale, 1)
    wide, fp8 = x._type, out.data._type
    for scales, codes, values in out._factor.pieces(x):
        if scale is None:
            if _in_one_pass(script, scales, codes, values):
                continue
            largest = script.scratch(scales.shape, dtypes.INT32, zeroed=True)
            script.elementwise(_variant("find_largest", wide=wide), values, largest, reduces=True)
            script.elementwise(_variant("to_scales", fp8=fp8), scales, largest)
            script.notes["x is read twice, first for its scales"] = None
        script.elementwise(_variant("divide", wide=wide, fp8=fp8), codes, values, scales)


def _in_one_pass(script: Script, scales: Array, codes: Array, x: Array) -> bool:
    """Quantize a piece if each block is a few aligned rows that fit in registers."""
    axes, chunk = x.ndim // 2, CHUNK_BYTES // x.itemsize
    within = elementwise.walk([each._view(each.shape[axes:], each.strides[axes:]) for each in (codes, x)])
    across = elementwise.walk([each._view(each.shape[:axes], each.strides[:axes]) for each in (codes, x, scales)])
    rows, row_chunks = math.prod(within.extents[1:]), within.extents[0] // chunk
    if len(within.extents) > 2 or len(across.extents) > elementwise.MAX_AXES or (rows > 1 and row_chunks > THREADS):
        return False
    for index, array in enumerate((codes, x)):
        step, *outer = within.strides[index]
        boundary = math.gcd(within.extents[0], array._ptr // array.itemsize, *outer, *across.strides[index])
        if step != 1 or boundary % chunk:
            return False

    team = _Team.of(rows, row_chunks, x.device.info.warp_size)
    if team.held > _MOST_HELD:
        return False
    if rows > 1:
        block = _BLOCK.pack(within.strides[1][1], within.strides[0][1], row_chunks, rows * row_chunks)
    else:
        block = _BLOCK.pack(team.team * chunk, team.team * chunk, team.team, row_chunks)
    count = math.prod(across.extents)
    blocks = elementwise.grid(x.device, ceil_div(count * team.team, THREADS))
    launch = elementwise.Launch(team.variant(x._type, codes._type), across, count, blocks, written=(0, 2))
    script.do(functools.partial(launch, extras=[block]), codes, x, scales)
    return True


@functools.lru_cache(maxsize=1024)
def _script(problem: QuantizeProblem, data: Spec, scale: Spec) -> Script:
    script = Script(problem.device)
    operands = problem.operands(script.placeholder)
    out = Scaled(script.placeholder(data), script.placeholder(scale), problem.output.block)
    script.take([*operands.arrays().values(), out.data, out.scale])
    stage(script, out, *operands)
    return script


class _Runner:
    name = ""

    def __init__(self, problem: QuantizeProblem) -> None:
        self._problem = problem
        output = problem.output
        usual = _script(problem, output.data.spec, Spec.dense(output.scale_shape, dtypes.FLOAT32, output.scale_order))
        self.description = "; ".join(usual.notes) or "one pass"
        self.workspace_bytes = usual.scratch_bytes

    def __call__(self, operands: QuantizeOperands, out: Scaled, stream: Stream) -> None:
        script = _script(self._problem, Spec.of(out.data), Spec.of(out.scale))
        script.run([*operands.arrays().values(), out.data, out.scale], stream)


def runners(problem: QuantizeProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
