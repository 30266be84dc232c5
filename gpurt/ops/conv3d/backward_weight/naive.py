"""The weight gradient by its definition, through kernels_src/conv3d/naive_weight.cu."""

import math
from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.dispatch import Implementation
from gpurt.jit.build import Variant
from gpurt.ops.conv3d import naive, partials
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.structs import KernelGeometry, Tensor
from gpurt.runtime import Queue, View, views

_THREADS_PER_MULTIPROCESSOR, _MOST_SPLITS = 4096, 512


class _Arguments(NamedTuple):
    partial: Tensor
    x: Tensor
    dy: Tensor
    geometry: KernelGeometry
    weights: int
    lines: int
    splits: int
    filters: int
    group_filters: int
    channels: int


_KERNEL = Variant("conv3d/naive_weight.cu", "weight_gradient", _Arguments)


class Runner:
    name = "direct"

    def __init__(self, problem: GradientProblem) -> None:
        self._forward = forward = problem.forward
        self._lines = math.prod(forward.pixels[:3])
        wanted = problem.device.info.multiprocessors * _THREADS_PER_MULTIPROCESSOR // (math.prod(forward.w.shape) or 1)
        self._splits = symbols.maximum(symbols.minimum(wanted, self._lines, _MOST_SPLITS), 1)

    @property
    def description(self) -> str:
        return f"{self._splits} thread(s) for each weight, on plain multiply-adds"

    def __call__(self, operands: GradientOperands, out: View, stream: Queue) -> None:
        forward = self._forward
        dw, x, dy = map(forward.view, (out, operands.factor, operands.dy))
        partial = views.new(stream, (self._splits, *dw.shape), dtypes.FLOAT32, (0, 2, 3, 4, 5, 1))
        sizes = dw.size, self._lines, self._splits, forward.filters, forward.group_filters, forward.group_channels
        tensors = map(Tensor.of, (partial[0], x, dy))
        arguments = _Arguments._make((*tensors, KernelGeometry.of(forward.geometry), *sizes))
        naive.launch_items(stream, _KERNEL.also(type=x.dtype, replicate=forward.replicates), partial.size, arguments)
        partials.reduce(dw, partial, None, stream)


NAIVE: Implementation[GradientProblem, GradientOperands] = Implementation(
    "naive",
    lambda problem: [Runner(problem)],
    default_variants=lambda target: [_KERNEL.also(type=dtypes.BFLOAT16, replicate=False)],
    only_on_request=True,
)
