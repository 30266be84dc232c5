"""The weight gradient on Hopper, through kernels_src/ragged_dot/hopper_gradient.cu."""

from collections.abc import Iterator
from typing import NamedTuple

from gpurt.backends.protocol import TensorMap
from gpurt.dtypes import DType
from gpurt.families import hopper
from gpurt.families.hopper import Output, Tiling
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.ragged_dot import layouts
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.ragged_dot.sizes import GroupSizes
from gpurt.runtime import Queue, Tma, View, launch

_DEPTH = 64  # of a stage, and the width of a box

_TALL = Tiling(rows=256, stages=4, cluster=2, load_rows=_DEPTH, held=192)
_SHORT = Tiling(rows=64, stages=8, cluster=1, load_rows=_DEPTH)


class _KernelProblem(NamedTuple):
    sizes: GroupSizes
    out: Output
    tile_counter: View
    m: int
    n: int
    k: int
    unused: int = 0


class _Arguments(NamedTuple):
    lhs: Tma
    rhs: Tma
    out: Tma
    problem: _KernelProblem


def refusal(problem: RaggedProblem) -> str | None:
    lhs, rhs = problem.lhs.data.dtype, problem.rhs.data.dtype
    if lhs is not rhs or lhs not in hopper.WIDE_TYPES:
        return f"needs a weight gradient's operands both in bfloat16 or float16, not {lhs} and {rhs}"
    return None


def _variant(shape: Tiling, dtype: DType, out_type: DType) -> Variant:
    variant = Variant("ragged_dot/hopper_gradient.cu", "ragged_dot", _Arguments)
    return variant.also(in_=dtype, out=out_type, **shape.defines(out_type))


def default_variants() -> list[Variant]:
    return [_variant(shape, dtype, dtype) for shape in (_TALL, _SHORT) for dtype in hopper.WIDE_TYPES]


def _in_windows(matrix: View) -> Tma:
    """The map of a matrix that is indexed (k, index). Its last windows pass the end, where nothing is read."""
    k, width = matrix.shape
    stride = hopper.checked_stride(k, matrix.strides[0])
    return Tma(TensorMap(2, (width, _DEPTH, k), (stride, stride), (_DEPTH, _DEPTH)), matrix)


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
        if abs(out.strides[1]) < abs(out.strides[2]):  # The transpose is the same kind of product.
            lhs, rhs, out = rhs, lhs, out.mT
        (groups, m, n), (out_map, output) = out.shape, hopper.output(out, shape)
        sizes, variant = GroupSizes.of(operands.sizes, stream), _variant(shape, problem.dtype, problem.out_type)
        described = _KernelProblem(sizes, output, hopper.tile_counter(stream), m, n, problem.k)
        arguments = _Arguments(_in_windows(lhs), _in_windows(rhs), out_map, described)
        blocks = shape.blocks(stream.device, groups * ceil_div(m, shape.rows), n)
        launch(stream, variant, blocks, hopper.THREADS, arguments, hopper.shared_bytes(variant))


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    shapes = (_SHORT, _TALL) if problem.m <= _SHORT.rows else (_TALL, _TALL._replace(cluster=1))
    return (_Runner(problem, shape) for shape in shapes)
