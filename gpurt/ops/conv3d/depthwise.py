"""conv3d where each filter reads one channel, through kernels_src/conv3d/depthwise.cu."""

import math
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.dtypes import DType
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import CHUNK_BYTES, FLOATS, activations, staging
from gpurt.ops.conv3d.geometry import ZEROS, padding_defines
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.structs import Frames, KernelGeometry, Tensor
from gpurt.runtime import Queue, View, elementwise, launch, views

_THREADS = 128  # as in depthwise.cu
_MOST_TAPS, _TAPS_IF_LONG = 7, 4  # of the width, whose weights a thread holds in registers


class _Work(NamedTuple):
    items: int
    lanes: Divisor
    runs: Divisor
    phases: Divisor
    multiplier: Divisor


class _Arguments(NamedTuple):
    out: Tensor
    input: Frames
    w: Tensor
    bias: Tensor
    residual: Tensor
    geometry: KernelGeometry
    work: _Work


def _run_length(chunked: bool, stride: int) -> int:
    """A stride spreads a run over more inputs, and fewer of them are shared."""
    return (4 if chunked else 8) // (1 if stride <= 2 else 2)


def _variant(dtype: DType, bias: DType, taps: int, stride: int, chunked: bool, channels_last: bool) -> Variant:
    held = taps if taps <= _MOST_TAPS else _TAPS_IF_LONG
    kernel = Variant("conv3d/depthwise.cu", "conv3d", _Arguments)
    kernel = kernel.also(type=dtype, bias=bias, chunked=chunked, channels_last=channels_last)
    return kernel.also(taps=held, long=held < taps, stride=min(stride, held), run=_run_length(chunked, stride))


def default_variants() -> list[Variant]:
    cases = [*((dtype, True) for dtype in FLOATS), (dtypes.BFLOAT16, False)]
    plain = (_variant(each, each, 3, 1, last, last).also(has_history=False) for each, last in cases)
    return [variant.also(**padding_defines(ZEROS), activation="none") for variant in plain]


class Runner:
    name = "depthwise"

    def __init__(self, problem: ConvProblem) -> None:
        self._problem, per_chunk = problem, CHUNK_BYTES // problem.dtype.itemsize
        fills_chunks = problem.group_filters <= 1 and problem.filters % per_chunk == 0
        inputs = filter(None, (problem.x, problem.history))
        self._chunked = fills_chunks and all(problem.spec(each).is_chunked(4) for each in inputs)
        self._lanes = per_chunk if self._chunked else 1
        self._length = _run_length(self._chunked, problem.geometry[2].stride)
        self.description = f"a depthwise kernel, with {self._length} outputs of {self._lanes} filter(s) in each thread"

    def __call__(self, operands: ConvOperands, out: View, stream: Queue) -> None:
        problem, chunked, (x, w, bias, residual, history) = self._problem, self._chunked, operands
        (x, w, out), width = map(problem.view, (x, w, out)), problem.geometry[2]
        if chunked:
            scratch = views.new(stream, w.shape, w.dtype, (1, 2, 3, 4, 0))
            w = staging.copied_in(stream, w, scratch, "w is copied to put its filters last")
        channels_last = chunked or abs(x.strides[4]) <= abs(x.strides[3])
        variant = _variant(x.dtype, (bias or x).dtype, width.taps, width.stride, chunked, channels_last)
        variant = variant.also(has_history=bool(problem.history), **padding_defines(problem.modes))
        variant = variant.also(**activations.defines(problem.settings.activation))

        phases, lanes = symbols.minimum(width.dilation, width.outputs), problem.filters // self._lanes
        runs = phases * ceil_div(width.outputs, self._length * width.dilation)
        divisors = map(Divisor.of, (lanes, runs, phases, problem.group_filters))
        work = _Work(math.prod(problem.pixels[:3]) * runs * lanes, *divisors)
        frames, addend = Frames.of(history and problem.view(history), x), residual and problem.view(residual)
        tensors = Tensor.of(out), frames, *map(Tensor.of, (w, bias, addend))
        arguments = _Arguments._make((*tensors, KernelGeometry.of(problem.geometry), work))
        launch(stream, variant, elementwise.grid(stream.device, ceil_div(work.items, _THREADS)), _THREADS, arguments)
