"""conv3d by its definition, through kernels_src/conv3d/naive.cu. It checks results too large for the host."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.conv3d import geometry
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.runtime import elementwise, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "naive"

_THREADS = 256
_TENSOR = struct.Struct("Q5q")


def refusal(problem: ConvProblem) -> str | None:
    return None


def _variant(dtype: DType, out: DType, bias: DType, activation: str | None, padding_mode: str) -> Variant:
    options = {"activation": activation or "none", "replicate": str(int(padding_mode == "replicate"))}
    return Variant.of(
        "conv3d/naive.cu", "conv3d", type=dtype.in_kernels, out=out.in_kernels, bias=bias.in_kernels, **options
    )


def default_variants(target: Target) -> list[Variant]:
    return [_variant(dtypes.BFLOAT16, dtypes.BFLOAT16, dtypes.BFLOAT16, None, "zeros")]


def pack_tensor(array: Array | None) -> bytes:
    """See kernels_src/conv3d/tensor.cuh."""
    if array is None:
        return bytes(_TENSOR.size)
    return _TENSOR.pack(array._ptr, *[0] * (5 - array.ndim), *[stride // array.itemsize for stride in array.strides])


def launch(variant: Variant, items: int, tensors: Sequence[Array | None], stream: Stream, *others: bytes | int) -> None:
    """Of a kernel built on naive.cuh, which writes its first tensor."""
    target, *sources = (each._buffer for each in tensors if each is not None)
    blocks, values = elementwise.grid(stream.device, ceil_div(items, _THREADS)), (*map(pack_tensor, tensors), *others)
    kernels.own(stream.device, variant)._submit(stream, blocks, _THREADS, 0, values, sources, [target])


class Runner:
    name = "direct"
    description = "a thread for each output, on plain multiply-adds"
    workspace_bytes = 0

    def __init__(self, problem: ConvProblem) -> None:
        self._problem, self._geometry = problem, geometry.pack(problem.geometry)
        settings, bias = problem.settings, (problem.bias or problem.x).dtype
        self._variant = _variant(problem.dtype, problem.out_type, bias, settings.activation, settings.padding_mode)

    def __call__(self, operands: ConvOperands, out: Array, stream: Stream) -> None:
        problem, (x, w, bias, residual) = self._problem, operands
        tensors = *map(problem.view, (out, x, w)), bias, None if residual is None else problem.view(residual)
        sizes = out.size, problem.filters, problem.filters // problem.settings.groups, problem.group_channels
        launch(self._variant, out.size, tensors, stream, self._geometry, *sizes)


def runners(problem: ConvProblem) -> Iterator[Runner]:
    yield Runner(problem)
