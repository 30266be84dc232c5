"""Stages a convolution's operands into the layout that the matrix kernels take, a slab at a time.

There, each group's channels are contiguous and fill whole chunks, padded with zeros in both x and w, and w is dense.
The filters of the residual and the result are contiguous. For a kernel that ``needs_matrix``, their pixels are also
evenly spaced.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from gpurt import dtypes, layout, symbols
from gpurt.layout import Ints
from gpurt.operands import Spec, staging
from gpurt.ops.conv3d import packing, slabs
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem, GradientOperands, GradientProblem
from gpurt.ops.conv3d.slabs import Box, Slab
from gpurt.runtime import Queue, View, views

_Launch: TypeAlias = Callable[[ConvOperands, View, Geometry, Queue], None]  # given one slab's operands and result
# Given one slab's x and dy, then dw with any strides, and whether to add to what dw holds.
_WeightLaunch: TypeAlias = Callable[[View, View, View, bool, Geometry, Queue], None]

RESULT_NOTE = "the result passes through scratch that has its channels last"
_RESIDUAL_NOTE = "residual is copied to put its channels last"


def _pixel_stride(shape: Ints, strides: Ints) -> int | None:
    """None unless the pixels are evenly spaced."""
    (_, stride), *others = layout.merge_axes(shape, strides) or [(1, 0)]
    return None if others else stride


def _is_even(shape: Ints, strides: Ints) -> bool:
    return _pixel_stride(shape, strides) is not None


def has_rows(spec: Spec, needs_matrix: bool) -> bool:
    """Whether each pixel's channels are contiguous and, for a matrix, the pixels are evenly spaced."""
    is_contiguous = spec.strides[4] == spec.dtype.itemsize or spec.shape[4] == 1
    return is_contiguous and (not needs_matrix or symbols.decide(_is_even, spec.shape[:4], spec.strides[:4]))


def as_matrix(array: View) -> View:
    """A row for each pixel. They must be evenly spaced."""
    stride: int = symbols.apply(_pixel_stride, array.shape[:4], array.strides[:4])  # type: ignore[assignment]
    return array.strided((math.prod(array.shape[:4]), array.shape[4]), (stride, array.itemsize))


def _cut(problem: ConvProblem, stages_x: bool, output_bytes: int) -> list[Box]:
    """The slabs, given the scratch that each of the result's pixels needs. Too many raise UnsupportedError."""
    x_bytes = problem.settings.groups * packing.padded(problem.group_channels, problem.dtype) * problem.dtype.itemsize

    def scratch_bytes(outputs: Box) -> int:
        inputs = slabs.pixels(Slab.of(problem.geometry, outputs).inputs) if stages_x else 0
        return inputs * x_bytes + slabs.pixels(outputs) * output_bytes

    return slabs.cut(slabs.whole(problem.pixels), scratch_bytes)


class Staging:
    """Which operands of a convolution pass through scratch, for a result that is laid out as ``out``."""

    def __init__(self, problem: ConvProblem, out: Spec, needs_matrix: bool) -> None:
        self._problem, residual = problem, problem.residual
        self._stages_residual = residual is not None and not has_rows(problem.spec(residual), needs_matrix)
        self._stages_x = not packing.is_packed(problem.spec(problem.x), problem.settings.groups)
        self._stages_out = not has_rows(problem.spec(out), needs_matrix)
        nbytes = problem.dtype.itemsize * self._stages_residual + problem.out_type.itemsize * self._stages_out
        self._boxes = _cut(problem, self._stages_x, problem.filters * nbytes)

    def run(self, launch: _Launch, operands: ConvOperands, out: View, stream: Queue) -> None:
        problem = self._problem
        x, w, out = map(problem.view, (operands.x, operands.w, out))
        is_dense = layout.same_layout(w.shape, w.strides, layout.dense_strides(w.shape, w.itemsize))
        if not (is_dense and packing.is_packed(Spec.of(w), 1)):
            w = packing.pack(w, 1, stream, "w")
        for slab in (Slab.of(problem.geometry, box) for box in self._boxes):
            source, result = slabs.part(x, slab.inputs), slabs.part(out, slab.outputs)
            addend = operands.residual and slabs.part(problem.view(operands.residual), slab.outputs)
            if self._stages_x:
                source = packing.pack(source, problem.settings.groups, stream, "x")
            if addend and self._stages_residual:
                addend = staging.copied_in(stream, addend, views.new(stream, addend.shape, x.dtype), _RESIDUAL_NOTE)
            scratch = views.new(stream, result.shape, result.dtype) if self._stages_out else None
            with staging.copied_out(stream, result, scratch, RESULT_NOTE) as target:
                launch(ConvOperands(source, w, operands.bias, addend), target, slab.geometry, stream)
            del target, scratch, addend, source  # In this order, the next slab puts each slot to the same use.
        slabs.note_count(len(self._boxes), stream)


class WeightStaging:
    """The same for the weight gradient. Here ``needs_matrix`` is for a kernel that reads dy as a matrix."""

    def __init__(self, problem: GradientProblem, needs_matrix: bool) -> None:
        self._forward = forward = problem.forward
        (x, dy), groups = map(forward.spec, (problem.factor, problem.dy)), forward.settings.groups
        self._stages_x = not packing.is_packed(x, groups)
        self._stages_dy = not (packing.is_packed(dy, groups) and has_rows(dy, needs_matrix))
        dy_bytes = groups * packing.padded(forward.group_filters, dy.dtype) * dy.dtype.itemsize
        self.boxes = _cut(forward, self._stages_x, dy_bytes * self._stages_dy)

    def run(self, launch: _WeightLaunch, operands: GradientOperands, out: View, stream: Queue) -> None:
        forward, count = self._forward, len(self.boxes)
        x, dy, dw = map(forward.view, (operands.factor, operands.dy, out))
        scratch = views.new(stream, dw.shape, dtypes.FLOAT32) if count > 1 else None
        with staging.copied_out(stream, dw, scratch, f"in {count} slabs, which are summed in float32") as total:
            for index, slab in enumerate(Slab.of(forward.geometry, box) for box in self.boxes):
                inputs, outputs = slabs.part(x, slab.inputs), slabs.part(dy, slab.outputs)
                inputs = packing.pack(inputs, forward.settings.groups, stream, "x") if self._stages_x else inputs
                outputs = packing.pack(outputs, forward.settings.groups, stream, "dy") if self._stages_dy else outputs
                launch(inputs, outputs, total, index > 0, slab.geometry, stream)
                del outputs, inputs  # In this order, the next slab puts each slot to the same use.
