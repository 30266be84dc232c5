"""The data gradient by its definition, through kernels_src/conv3d/naive_data.cu."""

from typing import NamedTuple

from gpurt.dispatch import Implementation
from gpurt.dtypes import BFLOAT16
from gpurt.jit.build import Variant
from gpurt.ops.conv3d import naive
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.structs import KernelGeometry, Tensor
from gpurt.runtime import Queue, View


class _Arguments(NamedTuple):
    dx: Tensor
    dy: Tensor
    w: Tensor
    bias: Tensor
    geometry: KernelGeometry
    inputs: int
    groups: int
    filters: int
    channels: int


_KERNEL = Variant("conv3d/naive_data.cu", "data_gradient", _Arguments)


class _Runner:
    name, description = naive.Runner.name, naive.Runner.description

    def __init__(self, problem: GradientProblem) -> None:
        self._forward = problem.forward

    def __call__(self, operands: GradientOperands, out: View, stream: Queue) -> None:
        forward, (dy, w, bias, _) = self._forward, operands
        variant = _KERNEL.also(type=dy.dtype, bias=(bias or dy).dtype, replicate=forward.replicates)
        tensors = map(Tensor.of, (*map(forward.view, (out, dy, w)), bias))
        geometry = KernelGeometry.of(forward.geometry)
        sizes = out.size, forward.settings.groups, forward.group_filters, forward.group_channels
        naive.launch_items(stream, variant, out.size, _Arguments._make((*tensors, geometry, *sizes)))


NAIVE: Implementation[GradientProblem, GradientOperands] = Implementation(
    "naive",
    lambda problem: [_Runner(problem)],
    default_variants=lambda target: [_KERNEL.also(type=BFLOAT16, bias=BFLOAT16, replicate=False)],
    only_on_request=True,
)
