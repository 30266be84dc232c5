"""Enlarges x into scratch, a slab at a time, through kernels_src/conv3d/enlarge.cu."""

from typing import Annotated, NamedTuple

from gpurt.families.structs import Divisor
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div
from gpurt.operands import CHUNK_BYTES, Spec
from gpurt.ops.conv3d import layouts, packing, slabs
from gpurt.ops.conv3d.geometry import Span
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.slabs import Box, Slab
from gpurt.runtime import Queue, View, elementwise, launch, views

_THREADS = 256  # as in enlarge.cu


class _EnlargedAxis(NamedTuple):
    extent: Divisor
    factor: Divisor
    first: int


class _Enlargement(NamedTuple):
    strides: Annotated[Ints, 4]
    axes: Annotated[tuple[_EnlargedAxis, ...], 3]


class _Arguments(NamedTuple):
    out: View
    x: View
    box: _Enlargement
    pixel_chunks: Divisor
    chunks: int


KERNEL = Variant("conv3d/enlarge.cu", "enlarge", _Arguments)


class Enlarging:
    description = "a convolution of x, enlarged in scratch"

    def __init__(self, problem: ConvProblem) -> None:
        self._problem, x = problem, problem.spec(problem.x)
        self._stages_x, self._channels = not packing.is_packed(x, 1), packing.padded(x.shape[4], x.dtype)
        self._boxes = slabs.cut(slabs.whole(problem.pixels), self._scratch_bytes)

    @property
    def pieces(self) -> list[ConvProblem]:
        """The plain convolution, if the problem were not cut into slabs."""
        problem, (depth, height, width) = self._problem, (axis.size for axis in self._problem.geometry)
        samples, *_, channels = problem.spec(problem.x).shape
        x = Spec.dense((samples, depth - problem.history_frames, height, width, channels), problem.dtype)
        others = (each and problem.spec(each) for each in (problem.residual, problem.history))
        return [problem.piece(problem.geometry, x, problem.spec(problem.w), *others)]

    def run(self, convolve: layouts.Launch, operands: ConvOperands, out: View, stream: Queue) -> None:
        problem, residual = self._problem, operands.residual and self._problem.view(operands.residual)
        w, out = map(problem.view, (operands.w, out))
        for slab in (Slab.of(problem.geometry, box) for box in self._boxes):
            x, history = self._inputs(operands, slab.inputs, stream)
            given = ConvOperands(x, w, operands.bias, residual and slabs.part(residual, slab.outputs), history)
            convolve(given, slabs.part(out, slab.outputs), slab.geometry, stream)
            del given, x  # The next slab takes the same scratch.
        slabs.note_count(len(self._boxes), stream)

    def _inputs(self, operands: ConvOperands, box: Box, stream: Queue) -> tuple[View, View | None]:
        """A slab's x, enlarged, and its history. If it has only frames of history, they are its x."""
        early, late = slabs.split_depth(box, self._problem.history_frames)
        history = None
        if operands.history and early[1].start < early[1].stop:
            history = slabs.part(self._problem.view(operands.history), early)
            if late[1].start == late[1].stop:
                return history, None
        return self._enlarged(self._problem.view(operands.x), late, stream), history

    def _enlarged(self, x: View, box: Box, stream: Queue) -> View:
        source = slabs.part(x, self._source(box))
        source = packing.pack(source, 1, stream, "x") if self._stages_x else source
        enlarged = views.new(stream, (*slabs.extents(box), self._channels), x.dtype)
        axes = tuple(
            _EnlargedAxis(Divisor.of(stop - start), Divisor.of(factor), start % factor)
            for (start, stop), factor in zip(box[1:], self._problem.settings.upsample, strict=True)
        )
        strides, chunks = tuple(each // CHUNK_BYTES for each in source.strides[:4]), enlarged.nbytes // CHUNK_BYTES
        pixel_chunks = Divisor.of(self._channels * x.itemsize // CHUNK_BYTES)
        blocks = elementwise.grid(stream.device, ceil_div(chunks, _THREADS))
        arguments = _Arguments(enlarged, source, _Enlargement(strides, axes), pixel_chunks, chunks)
        launch(stream, KERNEL, blocks, _THREADS, arguments)
        return enlarged.strided((*enlarged.shape[:4], x.shape[4]), enlarged.strides)

    def _source(self, box: Box) -> Box:
        """The pixels of x that these enlarged ones repeat."""
        spans = zip(box[1:], self._problem.settings.upsample, strict=True)
        return box[0], *(Span(start // factor, ceil_div(stop, factor)) for (start, stop), factor in spans)

    def _scratch_bytes(self, outputs: Box) -> int:
        problem = self._problem
        _, late = slabs.split_depth(Slab.of(problem.geometry, outputs).inputs, problem.history_frames)
        staged = slabs.pixels(self._source(late)) if self._stages_x else 0
        return (slabs.pixels(late) + staged) * self._channels * problem.dtype.itemsize
