"""The weight gradient by its definition, through kernels_src/conv3d/naive_weight.cu."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.ops.conv3d import geometry, naive, shares
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.runtime import arrays
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "naive"

_THREADS_PER_MULTIPROCESSOR, _MOST_SPLITS = 4096, 512


def refusal(problem: GradientProblem) -> str | None:
    return None


def _variant(dtype: DType, padding_mode: str) -> Variant:
    replicate = int(padding_mode == "replicate")
    return Variant.of("conv3d/naive_weight.cu", "weight_gradient", type=dtype.in_kernels, replicate=replicate)


def default_variants(target: Target) -> list[Variant]:
    return [_variant(dtypes.BFLOAT16, "zeros")]


class Runner:
    name = "direct"

    def __init__(self, problem: GradientProblem) -> None:
        self._forward = forward = problem.forward
        self._lines, weights = math.prod(forward.pixels[:3]), math.prod(forward.w.shape)
        wanted = problem.device.info.multiprocessors * _THREADS_PER_MULTIPROCESSOR // max(weights, 1)
        self._splits = max(min(wanted, self._lines, _MOST_SPLITS), 1)
        self.description = f"{self._splits} thread(s) for each weight, on plain multiply-adds"
        self.workspace_bytes = 4 * self._splits * weights

    def __call__(self, operands: GradientOperands, out: Array, stream: Stream) -> None:
        forward, variant = self._forward, _variant(self._forward.dtype, self._forward.settings.padding_mode)
        dw, x, dy = map(forward.view, (out, operands.factor, operands.dy))
        partial = arrays.new(stream, (self._splits, *dw.shape), dtypes.FLOAT32, (0, 2, 3, 4, 5, 1), "scratch")
        sizes = self._lines, self._splits, len(dw), len(dw) // forward.settings.groups, dw.shape[4]
        tensors = [partial[0], x, dy]
        naive.launch(variant, partial.size, tensors, stream, geometry.pack(forward.geometry), dw.size, *sizes)
        shares.add(dw, partial, None, stream)


def runners(problem: GradientProblem) -> Iterator[Runner]:
    yield Runner(problem)
