"""Stages the weight gradient's operands, a slab at a time, so that each group's channels fill whole chunks."""

from collections.abc import Callable
from typing import NamedTuple

from gpurt import dtypes
from gpurt.operands import staging
from gpurt.ops.conv3d import layouts, packing, slabs
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.slabs import Box, Slab
from gpurt.runtime import Queue, View, views


class SlabOperands(NamedTuple):
    x: View
    dy: View
    dw: View  # with any strides
    adds: bool  # to what dw holds
    geometry: Geometry


def _staged(problem: GradientProblem, needs_matrix: bool) -> tuple[bool, bool]:
    """Whether x and dy are copied. ``needs_matrix`` is for a kernel that reads dy as a matrix."""
    (x, dy), groups = map(problem.forward.spec, (problem.factor, problem.dy)), problem.forward.settings.groups
    return not packing.is_packed(x, groups), not (packing.is_packed(dy, groups) and layouts.has_rows(dy, needs_matrix))


def cut(problem: GradientProblem, needs_matrix: bool) -> list[Box]:
    """The slabs of dy. It raises UnsupportedError if there are too many."""
    forward, (stages_x, stages_dy) = problem.forward, _staged(problem, needs_matrix)
    channels = packing.padded(forward.group_channels, forward.dtype)
    filters = packing.padded(forward.group_filters, forward.dtype)

    def scratch_bytes(outputs: Box) -> int:
        x = slabs.pixels(Slab.of(forward.geometry, outputs).inputs) * channels if stages_x else 0
        return (x + slabs.pixels(outputs) * filters * stages_dy) * forward.settings.groups * forward.dtype.itemsize

    return slabs.cut(slabs.whole(forward.pixels), scratch_bytes)


def run(
    problem: GradientProblem,
    launch: Callable[[SlabOperands, Queue], None],
    operands: GradientOperands,
    out: View,
    stream: Queue,
    needs_matrix: bool,
) -> None:
    forward, (stages_x, stages_dy), boxes = problem.forward, _staged(problem, needs_matrix), cut(problem, needs_matrix)
    x, dy, dw = map(forward.view, (operands.factor, operands.dy, out))
    scratch = views.new(stream, dw.shape, dtypes.FLOAT32) if len(boxes) > 1 else None
    with staging.copied_out(stream, dw, scratch, f"in {len(boxes)} slabs, which are summed in float32") as total:
        for index, slab in enumerate(Slab.of(forward.geometry, box) for box in boxes):
            inputs, outputs = slabs.part(x, slab.inputs), slabs.part(dy, slab.outputs)
            inputs = packing.pack(inputs, forward.settings.groups, stream, "x") if stages_x else inputs
            outputs = packing.pack(outputs, forward.settings.groups, stream, "dy") if stages_dy else outputs
            launch(SlabOperands(inputs, outputs, total, index > 0, slab.geometry), stream)
            del outputs, inputs  # In this order, the next slab puts each piece of scratch to the same use.
