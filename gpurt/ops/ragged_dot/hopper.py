"""Ragged dot on Hopper's wgmma and TMA, through kernels_src/ragged_dot/hopper*.cu."""

from collections.abc import Iterator
from typing import Any

from gpurt import dtypes
from gpurt.backends.protocol import Target, TensorMap
from gpurt.dispatch import Implementation, Runner
from gpurt.families import hopper
from gpurt.families.hopper import BOX_BYTES, COLUMNS, checked_stride
from gpurt.families.structs import Matrix, Scales
from gpurt.jit.build import Variant
from gpurt.ops.ragged_dot import hopper_gradient, hopper_kernels, layouts
from gpurt.ops.ragged_dot.hopper_kernels import KernelProblem, Scaling, TiledKernel
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, weight_order
from gpurt.ops.ragged_dot.sizes import GroupSizes
from gpurt.runtime import Queue, Tma, View, launch


def _refusal(problem: RaggedProblem) -> str | None:
    if reason := hopper.refusal(problem.device.info):
        return reason
    if not problem.k or not problem.groups:
        return "needs k and the number of groups to be at least 1"
    return hopper_gradient.refusal(problem) if problem.splits_k else hopper_kernels.refusal(problem)


def _default_variants(target: Target) -> list[Variant]:
    return [] if hopper.refusal(target) else [*hopper_kernels.default_variants(), *hopper_gradient.default_variants()]


def _tokens_map(lhs: View, box_rows: int) -> Tma:
    (m, k), size = lhs.shape, lhs.itemsize
    strides = checked_stride(m, lhs.strides[0]), checked_stride(1, 0)
    return Tma(TensorMap(size, (k, m, 1), strides, (BOX_BYTES // size, box_rows)), lhs)


def _weights_map(rhs: View, major: str) -> Tma:
    groups, k, n = zip(rhs.shape, rhs.strides, strict=True)
    inner, outer = (k, n) if major == "k" else (n, k)
    extents, strides = (inner[0], outer[0], groups[0]), (checked_stride(*outer), checked_stride(*groups))
    return Tma(TensorMap(rhs.itemsize, extents, strides, (BOX_BYTES // rhs.itemsize, COLUMNS // 2)), rhs)


class Launcher:
    """Launches any kernel that is built on hopper.cuh. They differ in their first and last arguments."""

    def __init__(self, problem: RaggedProblem, kernel: TiledKernel, **defines: str) -> None:
        self._problem, self._shape, self._variant = problem, kernel.shape, kernel.variant_for(problem).also(**defines)
        self._blocks = kernel.shape.blocks(problem.device, problem.most_row_tiles(kernel.shape.rows), problem.n)

    @property
    def description(self) -> str:
        return self._shape.describe(self._blocks)

    def __call__(self, tokens: Any, operands: RaggedOperands, out: View, stream: Queue, *scaling: Any) -> None:
        problem, variant, sizes = self._problem, self._variant, GroupSizes.of(operands.sizes, stream)
        windows, output = hopper.output(out, self._shape)
        extents = problem.m, problem.n, problem.k, problem.clears
        described = KernelProblem(sizes, Matrix.of(operands.bias), output, hopper.tile_counter(stream), *extents)
        weights = _weights_map(operands.rhs.data, weight_order(problem.rhs.data)[0])
        arguments = variant.arguments(tokens, weights, windows, described, *scaling)
        launch(stream, variant, self._blocks, hopper.THREADS, arguments, hopper.shared_bytes(variant))


class _Runner:
    def __init__(self, problem: RaggedProblem, kernel: TiledKernel) -> None:
        self._problem, self._shape, self._launch = problem, kernel.shape, Launcher(problem, kernel)
        self.name = str(kernel.shape)

    @property
    def description(self) -> str:
        return self._launch.description

    def __call__(self, operands: RaggedOperands, out: View, stream: Queue) -> None:
        lhs = layouts.routes(self._problem)[0].take(operands.lhs, stream)
        if layouts.needs_row_scales(self._problem):
            lhs = layouts.with_row_scales(lhs, stream)
        scales = [Scales.of(factor) for factor in (lhs, operands.rhs.mT) if factor.data.dtype in dtypes.FP8]
        scaling = [Scaling(*scales)] if len(scales) == 2 else scales
        self._launch(_tokens_map(lhs.data, self._shape.load_rows), operands, out, stream, *scaling)


def _runners(problem: RaggedProblem) -> Iterator[Runner[RaggedOperands]]:
    if problem.splits_k:
        return hopper_gradient.runners(problem)
    return (_Runner(problem, kernel) for kernel in hopper_kernels.candidates(problem))


HOPPER = Implementation("hopper", _runners, _refusal, _default_variants)
