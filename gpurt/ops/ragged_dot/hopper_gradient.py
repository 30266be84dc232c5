"""The weight gradient on Hopper, through kernels_src/ragged_dot/hopper_gradient.cu."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpurt.backends.protocol import TensorMap
from gpurt.dtypes import DType
from gpurt.families import hopper
from gpurt.families.hopper import Output, Tiling
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.ragged_dot import layouts
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, is_transposed
from gpurt.ops.ragged_dot.sizes import GroupSizes
from gpurt.runtime import Queue, Tma, View, launch

_DEPTH = 64  # of a stage, and the width of a box

TALL = Tiling(rows=256, stages=4, cluster=2, load_rows=_DEPTH, held=192)
_SHORT = Tiling(rows=64, stages=8, cluster=1, load_rows=_DEPTH)


class _KernelProblem(NamedTuple):
    sizes: GroupSizes
    out: Output
    tile_counter: View
    m: int
    n: int
    k: int
    unused: int = 0


def kernel_arguments(first: type) -> type:
    """The arguments of a kernel on hopper_gradient.cuh. They differ in how the first operand is given."""
    fields = {"first": first, "second": Tma, "out": Tma, "problem": _KernelProblem}
    return NamedTuple("_Arguments", fields.items())  # type: ignore[return-value]


class GradientKernel(NamedTuple):
    path: str
    arguments: type

    def variant(self, shape: Tiling, dtype: DType, out_type: DType) -> Variant:
        return Variant(self.path, "ragged_dot", self.arguments).also(in_=dtype, out=out_type, **shape.defines(out_type))


_PLAIN = GradientKernel("ragged_dot/hopper_gradient.cu", kernel_arguments(Tma))


def refusal(problem: RaggedProblem) -> str | None:
    lhs, rhs = problem.lhs.data.dtype, problem.rhs.data.dtype
    if lhs is not rhs or lhs not in hopper.WIDE_TYPES:
        return f"needs a weight gradient's operands both in bfloat16 or float16, not {lhs} and {rhs}"
    return None


def default_variants() -> list[Variant]:
    return [_PLAIN.variant(shape, dtype, dtype) for shape in (TALL, _SHORT) for dtype in hopper.WIDE_TYPES]


def in_windows(matrix: View) -> Tma:
    """The map of a matrix that is indexed (k, index). Its last windows pass the end, where nothing is read."""
    k, width = matrix.shape
    stride = hopper.checked_stride(k, matrix.strides[0])
    return Tma(TensorMap(2, (width, _DEPTH, k), (stride, stride), (_DEPTH, _DEPTH)), matrix)


def launch_tiles(
    variant: Variant, shape: Tiling, operands: tuple[Any, Tma], sizes: GroupSizes, k: int, out: View, stream: Queue
) -> None:
    (groups, m, n), (out_map, output) = out.shape, hopper.output(out, shape)
    described = _KernelProblem(sizes, output, hopper.tile_counter(stream), m, n, k)
    arguments = variant.arguments(*operands, out_map, described)
    blocks = shape.blocks(stream.device, groups * ceil_div(m, shape.rows), n)
    launch(stream, variant, blocks, hopper.THREADS, arguments, hopper.shared_bytes(variant))


class _Runner:
    def __init__(self, problem: RaggedProblem, shape: Tiling) -> None:
        self._problem, self._shape, self.name = problem, shape, str(shape)

    @property
    def description(self) -> str:
        problem, shape = self._problem, self._shape
        return shape.describe(shape.blocks(problem.device, problem.most_row_tiles(shape.rows), problem.n))

    def __call__(self, operands: RaggedOperands, out: View, stream: Queue) -> None:
        problem, shape, (lhs_route, rhs_route) = self._problem, self._shape, layouts.routes(self._problem)
        lhs, rhs = lhs_route.take(operands.lhs, stream).data.mT, rhs_route.take(operands.rhs, stream).data
        if is_transposed(out):
            lhs, rhs, out = rhs, lhs, out.mT
        sizes, variant = GroupSizes.of(operands.sizes, stream), _PLAIN.variant(shape, problem.dtype, problem.out_type)
        launch_tiles(variant, shape, (in_windows(lhs), in_windows(rhs)), sizes, problem.k, out, stream)


def tilings(m: int) -> tuple[Tiling, ...]:
    """The best guess first."""
    return (_SHORT, TALL) if m <= _SHORT.rows else (TALL, TALL._replace(cluster=1))


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    return (_Runner(problem, shape) for shape in tilings(problem.m))
