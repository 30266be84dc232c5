"""Folds an enlargement into the filter, through kernels_src/conv3d/fold.cu.

Along an enlarged axis, neighbouring taps fall on copies of one input, so their weights can be summed. Outputs that lie
a factor apart share those sums. They form a phase, which is a plain convolution of x with a shorter filter.
"""

import itertools
import math
from typing import NamedTuple

from gpurt import symbols
from gpurt.dtypes import BFLOAT16, DType
from gpurt.jit.build import Variant
from gpurt.layout import Ints, ceil_div
from gpurt.operands import Spec
from gpurt.ops.conv3d import layouts, packing, slabs
from gpurt.ops.conv3d.geometry import Axis, Span
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.slabs import Box
from gpurt.ops.conv3d.structs import Tensor
from gpurt.runtime import Queue, View, elementwise, launch, views

_THREADS = 128  # as in fold.cu
_MOST_PHASES = 64  # Each is a launch.
_MOST_TERMS = 2048  # phases times taps, which the kernel unrolls


class _Arguments(NamedTuple):
    out: View
    w: Tensor
    filters: int
    channels: int
    padded_channels: int


def _variant(dtype: DType, depth: str, height: str, width: str) -> Variant:
    return Variant("conv3d/fold.cu", "fold", _Arguments).also(type=dtype, depth=depth, height=height, width=width)


DEFAULT_VARIANT = _variant(BFLOAT16, "3,1,1,0", "3,1,2,1", "3,1,2,1")  # It doubles the height and the width.


class _Part(NamedTuple):
    """Along one axis, what a slab has of a phase."""

    phase: int
    outputs: Span  # among the phase's own
    inputs: Span
    axis: Axis  # convolves those inputs into those outputs


def can_fold(problem: ConvProblem) -> bool:
    factors, axes = problem.settings.upsample, problem.geometry
    phases, taps = math.prod(factors), math.prod(axis.taps for axis in axes)
    if problem.history or phases > _MOST_PHASES or phases * taps > _MOST_TERMS:
        return False
    # A longer dilation would skip inputs, and a reflection of the enlarged input is not one of x.
    return all(
        factor == 1 or (axis.stride == 1 and axis.mode != "reflect" and (axis.dilation <= factor or axis.taps == 1))
        for axis, factor in zip(axes, factors, strict=True)
    )


def _phases(axis: Axis, factor: int) -> list[Axis]:
    """For each phase, the axis that convolves x itself. A short result leaves the last ones with no outputs."""
    if factor == 1:
        return [axis]
    found = []
    for phase in range(factor):
        low, high = ((phase - axis.before + reach) // factor for reach in (0, axis.span - 1))
        after = (axis.after + axis.before - axis.span - phase) // factor + 1 + high
        found.append(Axis(axis.size // factor, high - low + 1, 1, 1, -low, after, axis.mode))
    return found


def _parts(phases: list[Axis], outputs: Span) -> list[_Part]:
    spans = (Span(outputs.start, symbols.minimum(outputs.stop, axis.outputs)) for axis in phases)
    return [_Part(i, span, *phases[i].part(span)) for i, span in enumerate(spans) if span.start < span.stop]


def _inputs(parts: list[_Part]) -> Span:
    starts, stops = zip(*(part.inputs for part in parts), strict=True)
    return Span(symbols.minimum(*starts), symbols.maximum(*stops))


class Folding:
    """A slab is a box of the first phase's outputs, and the same box of every other's. They share its staged x."""

    def __init__(self, problem: ConvProblem) -> None:
        self._problem, groups, dtype = problem, problem.settings.groups, problem.dtype
        self._phases = list(map(_phases, problem.geometry, problem.settings.upsample))
        is_thin = problem.has_thin_groups  # Their kernels take any layout, and would only multiply the padding.
        self._channels = problem.group_channels if is_thin else packing.padded(problem.group_channels, dtype)
        self._stages_x = not is_thin and not packing.is_packed(problem.spec(problem.x), groups)
        outputs = slabs.whole((problem.x.shape[0], *(phases[0].outputs for phases in self._phases)))
        self._boxes = slabs.cut(outputs, self._scratch_bytes, math.prod(problem.settings.upsample))

    @property
    def description(self) -> str:
        return f"upsample folded into the filters of {math.prod(self._problem.settings.upsample)} phases"

    @property
    def pieces(self) -> list[ConvProblem]:
        """The plain convolutions, if the problem were not cut into slabs."""
        problem, found = self._problem, []
        x = Spec.dense((*problem.spec(problem.x).shape[:4], problem.settings.groups * self._channels), problem.dtype)
        for axes in itertools.product(*([axis for axis in phases if axis.outputs > 0] for phases in self._phases)):
            w = Spec.dense((problem.filters, *(axis.taps for axis in axes), self._channels), problem.dtype)
            out = Spec.dense((x.shape[0], *(axis.outputs for axis in axes), problem.filters), problem.dtype)
            found.append(problem.piece(axes, x, w, problem.residual and out))
        return found

    def run(self, convolve: layouts.Launch, operands: ConvOperands, out: View, stream: Queue) -> None:
        problem, residual = self._problem, operands.residual and self._problem.view(operands.residual)
        x, w, out = map(problem.view, (operands.x, operands.w, out))
        filters = self._folded(w, stream)

        def run_slab(samples: Span, by_axis: list[list[_Part]]) -> None:  # Its scratch is freed before the next's.
            shared = tuple(map(_inputs, by_axis))
            source = slabs.part(x, (samples, *shared))
            source = packing.pack(source, problem.settings.groups, stream, "x") if self._stages_x else source
            for parts in itertools.product(*by_axis):
                phase, outputs, inputs, axes = zip(*parts, strict=True)
                within = (Span(a - at.start, b - at.start) for (a, b), at in zip(inputs, shared, strict=True))
                read = slabs.part(source, (Span(0, source.shape[0]), *within))
                addend = residual and self._interleaved(residual, phase, (samples, *outputs))
                target = self._interleaved(out, phase, (samples, *outputs))
                convolve(ConvOperands(read, filters[phase], operands.bias, addend), target, axes, stream)

        for box in self._boxes:
            run_slab(box[0], list(map(_parts, self._phases, box[1:])))
        slabs.note_count(len(self._boxes), stream)

    def _scratch_bytes(self, box: Box) -> int:
        if not self._stages_x:
            return 0
        inputs = (box[0], *map(_inputs, map(_parts, self._phases, box[1:])))
        return slabs.pixels(inputs) * self._problem.settings.groups * self._channels * self._problem.dtype.itemsize

    def _interleaved(self, array: View, phase: Ints, box: Box) -> View:
        """A box of one phase's outputs, where they lie among all the others."""
        sample, *steps, channel = array.strides
        spaced = (step * factor for step, factor in zip(steps, self._problem.settings.upsample, strict=True))
        offset = sum(step * first for step, first in zip(steps, phase, strict=True) if first)
        return slabs.part(array.strided(array.shape, (sample, *spaced, channel), offset), box)

    def _folded(self, w: View, stream: Queue) -> dict[Ints, View]:
        """Each phase's filters. They are dense, and lie one after another."""
        problem, filters, channels = self._problem, w.shape[0], self._channels
        taps = math.prod(sum(axis.taps for axis in phases) for phases in self._phases)
        folded = views.new(stream, (filters * taps * channels,), w.dtype)
        if folded.size:
            kernel = _variant(w.dtype, *map(_define, problem.geometry, problem.settings.upsample))
            blocks = elementwise.grid(stream.device, ceil_div(filters * channels, _THREADS))
            launch(stream, kernel, blocks, _THREADS, _Arguments(folded, Tensor.of(w), filters, w.shape[4], channels))
        found, offset = {}, 0
        for each in itertools.product(*map(enumerate, self._phases)):
            phase, axes = zip(*each, strict=True)
            spec = Spec.dense((filters, *(axis.taps for axis in axes), channels), w.dtype)
            found[phase] = folded.strided(spec.shape, spec.strides, offset)
            offset += found[phase].nbytes
        return found


def _define(axis: Axis, factor: int) -> str:
    """The fields of a FoldedAxis. An axis that is not enlarged keeps its taps, however far apart they are."""
    if factor == 1:
        return f"{axis.taps},1,1,0"
    return f"{axis.taps},{axis.dilation},{factor},{-axis.before % factor}"
