"""Stages a convolution's operands into the layout that the matrix kernels take, a slab at a time.

There, each group's channels are contiguous and fill whole chunks, padded with zeros in both x and w, and w is dense.
The filters of the residual and the result are contiguous. For a kernel that ``needs_matrix``, their pixels are also
evenly spaced.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from gpurt import layout, symbols
from gpurt.layout import Ints
from gpurt.operands import Spec, staging
from gpurt.ops.conv3d import packing, slabs
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.slabs import Box, Slab
from gpurt.runtime import Queue, View, views

Launch: TypeAlias = Callable[[ConvOperands, View, Geometry, Queue], None]  # given one slab's operands and result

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


def _staged(problem: ConvProblem, out: Spec, needs_matrix: bool) -> tuple[bool, bool, bool]:
    """Whether x, the residual and the result pass through scratch."""
    residual = problem.residual is not None and not has_rows(problem.spec(problem.residual), needs_matrix)
    x = not packing.is_packed(problem.spec(problem.x), problem.settings.groups)
    return x, residual, not has_rows(problem.spec(out), needs_matrix)


def cut(problem: ConvProblem, out: Spec, needs_matrix: bool) -> list[Box]:
    """The slabs of the result. It raises UnsupportedError if there are too many."""
    stages_x, stages_residual, stages_out = _staged(problem, out, needs_matrix)
    x_bytes = problem.settings.groups * packing.padded(problem.group_channels, problem.dtype) * problem.dtype.itemsize
    result_bytes = problem.filters * (problem.dtype.itemsize * stages_residual + problem.out_type.itemsize * stages_out)

    def scratch_bytes(outputs: Box) -> int:
        inputs = slabs.pixels(Slab.of(problem.geometry, outputs).inputs) if stages_x else 0
        return inputs * x_bytes + slabs.pixels(outputs) * result_bytes

    return slabs.cut(slabs.whole(problem.pixels), scratch_bytes)


def run(
    problem: ConvProblem, launch: Launch, operands: ConvOperands, out: View, stream: Queue, needs_matrix: bool
) -> None:
    stages_x, stages_residual, stages_out = _staged(problem, Spec.of(out), needs_matrix)
    boxes = cut(problem, Spec.of(out), needs_matrix)
    x, w, out = map(problem.view, (operands.x, operands.w, out))
    is_dense = layout.same_layout(w.shape, w.strides, layout.dense_strides(w.shape, w.itemsize))
    if not (is_dense and packing.is_packed(Spec.of(w), 1)):
        w = packing.pack(w, 1, stream, "w")
    for slab in (Slab.of(problem.geometry, box) for box in boxes):
        source, result = slabs.part(x, slab.inputs), slabs.part(out, slab.outputs)
        addend = operands.residual and slabs.part(problem.view(operands.residual), slab.outputs)
        if stages_x:
            source = packing.pack(source, problem.settings.groups, stream, "x")
        if addend and stages_residual:
            addend = staging.copied_in(stream, addend, views.new(stream, addend.shape, addend.dtype), _RESIDUAL_NOTE)
        scratch = views.new(stream, result.shape, result.dtype) if stages_out else None
        with staging.copied_out(stream, result, scratch, RESULT_NOTE) as target:
            launch(ConvOperands(source, w, operands.bias, addend), target, slab.geometry, stream)
        del target, scratch, addend, source  # In this order, the next slab puts each piece of scratch to the same use.
    slabs.note_count(len(boxes), stream)
