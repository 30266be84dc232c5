"""conv3d and its gradients by their definitions, through kernels_src/conv3d/naive*.cu.

They check results that are too large for the host.
"""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

from gpurt import symbols
from gpurt.dispatch import Implementation
from gpurt.dtypes import BFLOAT16, FLOAT32
from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import activations
from gpurt.ops.conv3d import partials
from gpurt.ops.conv3d.geometry import ZEROS, padding_defines
from gpurt.ops.conv3d.gradient_problem import GradientOperands, GradientProblem
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.structs import Frames, KernelGeometry, Tensor
from gpurt.runtime import Queue, View, elementwise, launch, views

_THREADS, _THREADS_PER_MULTIPROCESSOR, _MOST_SPLITS = 256, 4096, 512


class _Factors(NamedTuple):
    axes: Annotated[tuple[Divisor, ...], 3]


class _ForwardArguments(NamedTuple):
    out: Tensor
    input: Frames
    w: Tensor
    bias: Tensor
    residual: Tensor
    upsample: _Factors
    geometry: KernelGeometry
    outputs: int
    filters: int
    group_filters: int
    channels: int


class _DataArguments(NamedTuple):
    dx: Tensor
    dy: Tensor
    w: Tensor
    bias: Tensor
    geometry: KernelGeometry
    inputs: int
    groups: int
    filters: int
    channels: int


class _WeightArguments(NamedTuple):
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


_FORWARD = Variant("conv3d/naive.cu", "conv3d", _ForwardArguments)
_DATA = Variant("conv3d/naive_data.cu", "data_gradient", _DataArguments)
_WEIGHT = Variant("conv3d/naive_weight.cu", "weight_gradient", _WeightArguments)


class _Runner:
    name = "direct"

    def __init__(self, problem: ConvProblem | GradientProblem) -> None:
        self.conv = problem.forward if isinstance(problem, GradientProblem) else problem

    @property
    def description(self) -> str:
        return "a thread for each output, on plain multiply-adds"

    def launch(self, stream: Queue, kernel: Variant, items: int, leading: Iterable[Any], *sizes: int) -> None:
        """Each item gets a thread. The ``leading`` arguments come before the geometry."""
        given = kernel.arguments(*leading, KernelGeometry.of(self.conv.geometry), *sizes)
        blocks = elementwise.grid(stream.device, ceil_div(items, _THREADS))
        launch(stream, kernel.also(**padding_defines(self.conv.modes)), blocks, _THREADS, given)


class ForwardRunner(_Runner):
    def __call__(self, operands: ConvOperands, out: View, stream: Queue) -> None:
        conv, (x, w, bias, residual, history) = self.conv, operands
        activation = activations.defines(conv.settings.activation)
        kernel = _FORWARD.also(type=x.dtype, out=out.dtype, bias=(bias or x).dtype, **activation)
        frames, addend = Frames.of(history and conv.view(history), conv.view(x)), residual and conv.view(residual)
        factors = _Factors(tuple(map(Divisor.of, conv.settings.upsample)))
        leading = Tensor.of(conv.view(out)), frames, *map(Tensor.of, (conv.view(w), bias, addend)), factors
        self.launch(stream, kernel, out.size, leading, out.size, conv.filters, conv.group_filters, conv.group_channels)


class _DataRunner(_Runner):
    def __call__(self, operands: GradientOperands, out: View, stream: Queue) -> None:
        conv, (dy, w, bias, _) = self.conv, operands
        kernel = _DATA.also(type=dy.dtype, bias=(bias or dy).dtype)
        sizes = out.size, conv.settings.groups, conv.group_filters, conv.group_channels
        self.launch(stream, kernel, out.size, map(Tensor.of, (*map(conv.view, (out, dy, w)), bias)), *sizes)


class WeightRunner(_Runner):
    @property
    def _splits(self) -> int:
        conv = self.conv
        wanted = conv.device.info.multiprocessors * _THREADS_PER_MULTIPROCESSOR // (math.prod(conv.w.shape) or 1)
        return symbols.maximum(symbols.minimum(wanted, math.prod(conv.pixels[:3]), _MOST_SPLITS), 1)

    @property
    def description(self) -> str:
        return f"{self._splits} thread(s) for each weight, on plain multiply-adds"

    def __call__(self, operands: GradientOperands, out: View, stream: Queue) -> None:
        conv, splits = self.conv, self._splits
        dw, x, dy = map(conv.view, (out, operands.factor, operands.dy))
        partial = views.new(stream, (splits, *dw.shape), FLOAT32, (0, 2, 3, 4, 5, 1))
        sizes = dw.size, math.prod(conv.pixels[:3]), splits, conv.filters, conv.group_filters, conv.group_channels
        self.launch(stream, _WEIGHT.also(type=x.dtype), partial.size, map(Tensor.of, (partial[0], x, dy)), *sizes)
        partials.reduce(dw, partial, None, stream)


def _implementation(runner: Callable[[Any], Any], typical: Variant) -> Implementation[Any, Any]:
    variant = typical.also(**padding_defines(ZEROS))
    return Implementation(
        "naive", lambda problem: [runner(problem)], default_variants=lambda target: [variant], only_on_request=True
    )


FORWARD = _implementation(ForwardRunner, _FORWARD.also(type=BFLOAT16, out=BFLOAT16, bias=BFLOAT16, activation="none"))
DATA = _implementation(_DataRunner, _DATA.also(type=BFLOAT16, bias=BFLOAT16))
WEIGHT = _implementation(WeightRunner, _WEIGHT.also(type=BFLOAT16))
