"""The data gradient by its definition, through kernels_src/conv3d/naive_data.cu."""

from __future__ import annotations

from collections.abc import Iterator

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.ops.conv3d import geometry, naive
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "naive"


def refusal(problem: GradientProblem) -> str | None:
    return None


def _variant(dtype: DType, bias: DType, padding_mode: str) -> Variant:
    options = {"type": dtype.in_kernels, "bias": bias.in_kernels}
    return Variant.of("conv3d/naive_data.cu", "data_gradient", **options, replicate=int(padding_mode == "replicate"))


def default_variants(target: Target) -> list[Variant]:
    return [_variant(dtypes.BFLOAT16, dtypes.BFLOAT16, "zeros")]


class _Runner:
    name, description, workspace_bytes = naive.Runner.name, naive.Runner.description, 0

    def __init__(self, problem: GradientProblem) -> None:
        self._forward = forward = problem.forward
        self._variant = _variant(forward.dtype, (problem.bias or problem.dy).dtype, forward.settings.padding_mode)

    def __call__(self, operands: GradientOperands, out: Array, stream: Stream) -> None:
        forward, groups = self._forward, self._forward.settings.groups
        tensors = [*map(forward.view, (out, operands.dy, operands.factor)), operands.bias]
        sizes = out.size, groups, forward.filters // groups, forward.group_channels
        naive.launch(self._variant, out.size, tensors, stream, geometry.pack(forward.geometry), *sizes)


def runners(problem: GradientProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
