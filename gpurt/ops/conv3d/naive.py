"""conv3d by its definition, through kernels_src/conv3d/naive.cu. It checks results too large for the host."""

from typing import Any, NamedTuple

from gpurt.dispatch import Implementation
from gpurt.dtypes import BFLOAT16, DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.structs import KernelGeometry, Tensor
from gpurt.runtime import Queue, View, elementwise, launch

_THREADS = 256


class _Arguments(NamedTuple):
    out: Tensor
    x: Tensor
    w: Tensor
    bias: Tensor
    residual: Tensor
    geometry: KernelGeometry
    outputs: int
    filters: int
    group_filters: int
    channels: int


def _variant(dtype: DType, out: DType, bias: DType, activation: str | None = None, replicate: bool = False) -> Variant:
    kernel = Variant("conv3d/naive.cu", "conv3d", _Arguments)
    return kernel.also(type=dtype, out=out, bias=bias, activation=activation or "none", replicate=replicate)


def launch_items(stream: Queue, variant: Variant, items: int, arguments: Any) -> None:
    """Launch a kernel that is built on naive.cuh, with a thread for each item."""
    launch(stream, variant, elementwise.grid(stream.device, ceil_div(items, _THREADS)), _THREADS, arguments)


class Runner:
    name, description = "direct", "a thread for each output, on plain multiply-adds"

    def __init__(self, problem: ConvProblem) -> None:
        self._problem = problem

    def __call__(self, operands: ConvOperands, out: View, stream: Queue) -> None:
        problem, (x, w, bias, residual) = self._problem, operands
        variant = _variant(x.dtype, out.dtype, (bias or x).dtype, problem.settings.activation, problem.replicates)
        tensors = map(Tensor.of, (*map(problem.view, (out, x, w)), bias, residual and problem.view(residual)))
        sizes = out.size, problem.filters, problem.group_filters, problem.group_channels
        arguments = _Arguments._make((*tensors, KernelGeometry.of(problem.geometry), *sizes))
        launch_items(stream, variant, out.size, arguments)


NAIVE: Implementation[ConvProblem, ConvOperands] = Implementation(
    "naive",
    lambda problem: [Runner(problem)],
    default_variants=lambda target: [_variant(BFLOAT16, BFLOAT16, BFLOAT16)],
    only_on_request=True,
)
