"""conv3d where each filter reads one channel, through kernels_src/conv3d/depthwise.cu."""

from __future__ import annotations

import math
import struct

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import divisors, matrices
from gpurt.ops.conv3d import geometry, naive
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import FLOATS
from gpurt.runtime import arrays, copies, elementwise, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_THREADS = 128  # as in depthwise.cu
_MOST_TAPS, _TAPS_IF_LONG = 7, 4  # of the width, whose weights a thread holds in registers
_WORK = struct.Struct("Q48s")


def _run_length(chunked: bool, stride: int) -> int:
    """A stride spreads a run over more inputs, and fewer of them are shared."""
    return (4 if chunked else 8) // (1 if stride <= 2 else 2)


def _variant(
    dtype: DType, taps: int, stride: int, bias: DType | None = None, activation: str | None = None, **flags: bool
) -> Variant:
    held = taps if taps <= _MOST_TAPS else _TAPS_IF_LONG
    defines: dict[str, str | int] = {"type": dtype.in_kernels, "bias": (bias or dtype).in_kernels}
    defines |= {name: int(flags.get(name, False)) for name in ("chunked", "channels_last", "replicate")}
    defines |= {"taps": held, "long": int(held < taps), "stride": min(stride, held)}
    defines |= {"run": _run_length(flags.get("chunked", False), stride), "activation": activation or "none"}
    return Variant.of("conv3d/depthwise.cu", "conv3d", **defines)


def default_variants() -> list[Variant]:
    chunked = [_variant(dtype, 3, 1, chunked=True, channels_last=True) for dtype in FLOATS]
    return [*chunked, _variant(dtypes.BFLOAT16, 3, 1)]


class Runner:
    name = "depthwise"

    def __init__(self, problem: ConvProblem) -> None:
        x, settings, width = problem.spec(problem.x), problem.settings, problem.geometry[2]
        per_chunk, multiplier = CHUNK_BYTES // problem.dtype.itemsize, max(problem.filters // settings.groups, 1)
        chunked = multiplier == 1 and problem.filters % per_chunk == 0 and matrices.is_chunked(x, 4)
        self._problem, self._chunked, self._geometry = problem, chunked, geometry.pack(problem.geometry)
        self._variant = _variant(
            problem.dtype,
            width.taps,
            width.stride,
            problem.bias.dtype if problem.bias else None,
            settings.activation,
            chunked=chunked,
            channels_last=chunked or abs(x.strides[4]) <= abs(x.strides[3]),
            replicate=settings.padding_mode == "replicate",
        )

        lanes = per_chunk if chunked else 1
        length = _run_length(chunked, width.stride)
        phases = min(width.dilation, width.outputs)
        runs = phases * ceil_div(width.outputs, length * width.dilation)
        items = math.prod(problem.pixels[:3]) * runs * (problem.filters // lanes)
        counts = max(problem.filters // lanes, 1), runs, phases, multiplier
        self._work = _WORK.pack(items, divisors.pack(*counts))
        self._blocks = elementwise.grid(problem.device, ceil_div(items, _THREADS))

        self.description = f"a depthwise kernel, with {length} outputs of {lanes} filter(s) in each thread"
        self.workspace_bytes = 0
        if chunked:
            self.description += "; copied to put filters last: w"
            self.workspace_bytes = math.prod(problem.w.shape) * problem.dtype.itemsize

    def __call__(self, operands: ConvOperands, out: Array, stream: Stream) -> None:
        problem = self._problem
        x, w, out = map(problem.view, (operands.x, operands.w, out))
        if self._chunked:
            given, w = w, arrays.new(stream, w.shape, w._type, (1, 2, 3, 4, 0), purpose="scratch")
            copies.copy(w, given, stream)
        inputs = x, w, operands.bias, None if operands.residual is None else problem.view(operands.residual)
        values = *map(naive.pack_tensor, (out, *inputs)), self._geometry, self._work
        reads = [each._buffer for each in inputs if each is not None]
        kernel = kernels.own(problem.device, self._variant)
        kernel._submit(stream, self._blocks, _THREADS, 0, values, reads, [out._buffer])
