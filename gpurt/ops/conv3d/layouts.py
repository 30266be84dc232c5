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
from gpurt.ops.conv3d.gradient_problem import GradientOperands, GradientProblem
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.slabs import Box, Slab
from gpurt.runtime import Queue, View, views

Launch: TypeAlias = Callable[[ConvOperands, View, Geometry, Queue], None]  # given one slab's operands and result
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


def _cut(problem: ConvProblem, stages_x: bool, output_bytes: int, stages_history: bool = False) -> list[Box]:
    """The slabs, given the scratch that each of the result's pixels needs. Too many raise UnsupportedError."""
    x_bytes = problem.settings.groups * packing.padded(problem.group_channels, problem.dtype) * problem.dtype.itemsize

    def scratch_bytes(outputs: Box) -> int:
        inputs = 0
        if stages_x or stages_history:
            early, late = slabs.split_depth(Slab.of(problem.geometry, outputs).inputs, problem.history_frames)
            inputs = (slabs.pixels(early) if stages_history else 0) + (slabs.pixels(late) if stages_x else 0)
        return inputs * x_bytes + slabs.pixels(outputs) * output_bytes

    return slabs.cut(slabs.whole(problem.pixels), scratch_bytes)


class Staging:
    """Which operands of a convolution pass through scratch, for a result that is laid out as ``out``.

    A kernel that ``reads_history`` gets a slab's frames of it apart from x's, and any other gets them joined. One that
    ``writes_any_strides`` gets the result and the residual as they lie.
    """

    def __init__(
        self,
        problem: ConvProblem,
        out: Spec,
        needs_matrix: bool,
        reads_history: bool = False,
        writes_any_strides: bool = False,
    ) -> None:
        def stages_input(spec: Spec | None) -> bool:
            return spec is not None and not packing.is_packed(problem.spec(spec), problem.settings.groups)

        def stages_output(spec: Spec | None) -> bool:
            return spec is not None and not writes_any_strides and not has_rows(problem.spec(spec), needs_matrix)

        self._problem, self._joins = problem, problem.history is not None and not reads_history
        self._stages_x, self._stages_history = stages_input(problem.x), stages_input(problem.history)
        self._stages_out, self._stages_residual = stages_output(out), stages_output(problem.residual)
        nbytes = problem.dtype.itemsize * self._stages_residual + problem.out_type.itemsize * self._stages_out
        self._boxes = _cut(
            problem, self._joins or self._stages_x, problem.filters * nbytes, self._joins or self._stages_history
        )

    def run(self, launch: Launch, operands: ConvOperands, out: View, stream: Queue) -> None:
        problem = self._problem
        w, out = map(problem.view, (operands.w, out))
        is_dense = layout.same_layout(w.shape, w.strides, layout.dense_strides(w.shape, w.itemsize))
        if not (is_dense and packing.is_packed(Spec.of(w), 1)):
            w = packing.pack(w, 1, stream, "w")
        for slab in (Slab.of(problem.geometry, box) for box in self._boxes):
            (source, history), result = self._inputs(operands, slab.inputs, stream), slabs.part(out, slab.outputs)
            addend = operands.residual and slabs.part(problem.view(operands.residual), slab.outputs)
            if addend and self._stages_residual:
                addend = staging.copied_in(stream, addend, views.new(stream, addend.shape, w.dtype), _RESIDUAL_NOTE)
            scratch = views.new(stream, result.shape, result.dtype) if self._stages_out else None
            with staging.copied_out(stream, result, scratch, RESULT_NOTE) as target:
                launch(ConvOperands(source, w, operands.bias, addend, history), target, slab.geometry, stream)
            del target, scratch, addend, history, source  # In this order, the next slab puts each slot to the same use.
        slabs.note_count(len(self._boxes), stream)

    def _inputs(self, operands: ConvOperands, box: Box, stream: Queue) -> tuple[View, View | None]:
        """A slab's x and history, both packed. If it has only frames of history, they are its x."""
        problem, groups = self._problem, self._problem.settings.groups

        def packed(array: View, stages: bool, name: str) -> View:
            return packing.pack(array, groups, stream, name) if stages else array

        early, late = slabs.split_depth(box, problem.history_frames)
        x = slabs.part(problem.view(operands.x), late)
        if not operands.history or early[1].start == early[1].stop:
            return packed(x, self._stages_x, "x"), None
        history = slabs.part(problem.view(operands.history), early)
        if not x.shape[1]:
            return packed(history, self._stages_history, "history"), None
        if self._joins:
            return packing.concatenate(history, x, groups, stream), None
        return packed(x, self._stages_x, "x"), packed(history, self._stages_history, "history")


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
