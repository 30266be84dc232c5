"""Ragged dot on cuDNN's grouped matmul, between group_starts.cu and finish_rows.cu in kernels_src/ragged_dot."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation
from gpurt.dtypes import DType
from gpurt.families import cudnn, hopper
from gpurt.families.structs import Matrix
from gpurt.jit.build import Variant
from gpurt.layout import Ints, round_up
from gpurt.libraries.cudnn_graph import Engine, Form, Graph
from gpurt.operands import staging
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.ragged_dot.sizes import GroupSizes
from gpurt.runtime import Queue, View, elementwise, launch, views

_OLDEST = 9, 18  # cuDNN's own tests begin there.
_CANDIDATES = 4  # cuDNN compiles a kernel for each.
_CHUNK, _THREADS, _BLOCKS_PER_MULTIPROCESSOR = 8, 256, 8


class _StartsArguments(NamedTuple):
    starts: View
    sizes: GroupSizes
    rows: int


class _FinishArguments(NamedTuple):
    out: Matrix
    acc: Matrix
    bias: Matrix
    starts: View
    groups: int
    rows: int
    columns: int


_STARTS = Variant("ragged_dot/group_starts.cu", "group_starts", _StartsArguments)


def _finish(acc: DType, out: DType, bias: DType) -> Variant:
    return Variant("ragged_dot/finish_rows.cu", "finish_rows", _FinishArguments).also(in_=acc, out=out, bias=bias)


class GroupedProduct(NamedTuple):
    """Its tensors are dense, the weights are stored [groups, n, k], and k and n fill whole chunks."""

    groups: int
    m: int
    k: int
    n: int
    dtype: DType
    out_type: DType

    @classmethod
    def of(cls, problem: RaggedProblem) -> Self:
        groups, m, k, n = symbols.pin((problem.groups, problem.m, problem.k, problem.n))
        out_type = dtypes.FLOAT32 if problem.bias else problem.out_type  # The bias comes before the one rounding.
        return cls(groups, m, round_up(k, _CHUNK), round_up(n, _CHUNK), problem.dtype, out_type)

    def add_to(self, graph: Graph) -> None:
        groups, m, k, n = self[:4]
        graph.grouped_matmul(
            graph.memory("lhs", Form.dense((1, m, k), self.dtype)),
            graph.memory("rhs", Form((groups, k, n), (k * n, 1, k), self.dtype)),
            graph.memory("starts", Form.dense((groups, 1, 1), dtypes.INT32)),
            graph.memory("out", Form.dense((1, m, n), self.out_type)),
        )

    def suits(self, engine: Engine) -> bool:
        return True


def _dense(array: View, shape: Ints, note: str, stream: Queue) -> View:
    """The array, or a copy that is padded with zeros to that shape."""
    if array.shape == shape and cudnn.is_dense(array, array.dtype):
        return array
    copy = views.new(stream, shape, array.dtype)
    return staging.copied_in(stream, array, copy if array.shape == shape else views.clear(copy, stream), note)


def _multiply(problem: RaggedProblem, rank: int, operands: RaggedOperands, out: View, stream: Queue) -> None:
    product, device, bias = GroupedProduct.of(problem), stream.device, operands.bias
    (groups, m, k, n), (lhs, rhs, out) = product[:4], map(cudnn.pinned, (operands.lhs.data, operands.rhs.data, out))
    starts = views.new(stream, (groups + 1,), dtypes.INT32)
    sizes = GroupSizes.of(operands.sizes, stream)
    launch(stream, _STARTS, 1, device.info.warp_size, _StartsArguments(starts, sizes, m))

    is_in_place = not bias and out.shape == (m, n) and cudnn.is_dense(out, product.out_type)
    acc = out if is_in_place else views.new(stream, (m, n), product.out_type)
    if not is_in_place:
        stream.note("the result passes through scratch")
    lhs = _dense(lhs, (m, k), "lhs is copied to make its rows dense and 16-byte aligned", stream)
    rhs = _dense(rhs.mT, (groups, n, k), "rhs is copied to make it dense along k and 16-byte aligned", stream)
    cudnn.run(stream, product, rank, {"lhs": lhs, "rhs": rhs, "starts": starts, "out": acc}, "out")

    # cuDNN gives the last group every row that is left, so those must be cleared even with no bias.
    arrays = Matrix.of(out), Matrix.of(None if is_in_place else acc), Matrix.of(bias)
    variant = _finish(acc.dtype, out.dtype, (bias or out).dtype)
    blocks = elementwise.grid(device, m, _BLOCKS_PER_MULTIPROCESSOR)
    launch(stream, variant, blocks, _THREADS, _FinishArguments(*arrays, starts, groups, m, out.shape[1]))


def _runners(problem: RaggedProblem) -> Iterator[cudnn.Runner]:
    return (cudnn.Runner("grouped matmul", functools.partial(_multiply, problem), rank) for rank in range(_CANDIDATES))


def _refusal(problem: RaggedProblem) -> str | None:
    if reason := cudnn.refusal(problem.device, _OLDEST):
        return reason
    if problem.splits_k:
        return "has no weight gradient; leave impl unset"
    if any(each.scales or each.data.dtype not in hopper.WIDE_TYPES for each in (problem.lhs, problem.rhs)):
        return "needs operands of bfloat16 or float16, with no scales; leave impl unset"
    if 0 in (problem.groups, problem.m, problem.k, problem.n):
        return "needs at least one group, row and column, and a k of at least 1; leave impl unset"
    product = GroupedProduct.of(problem)
    if max(product.m * product.k, product.m * product.n, product.groups * product.k * product.n) > cudnn.MOST_ELEMENTS:
        return f"takes tensors of at most {cudnn.MOST_ELEMENTS:,} elements; leave impl unset"
    return built if isinstance(built := cudnn.build(problem.device, product, 0), str) else None


def _reservation(problem: RaggedProblem) -> str | None:
    if problem.device.info.arch == hopper.ARCH:
        return "is slow on a Hopper GPU, and takes seconds to plan, so there it runs only on request"
    return None


def _variants(target: Target) -> list[Variant]:
    return [_STARTS, _finish(*[dtypes.BFLOAT16] * 3)] * target.arch.startswith("sm_")


CUDNN = Implementation("cudnn", _runners, _refusal, _variants, _reservation, is_vendor_library=True)
