"""Works the data gradient out as pieces: forward convolutions of dy, one for each phase of each slab."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gpurt import dtypes
from gpurt.dispatch import Runner
from gpurt.operands import Spec, staging
from gpurt.ops.conv3d import layouts, packing, partials, slabs
from gpurt.ops.conv3d.backward_data import borders, phases
from gpurt.ops.conv3d.backward_data.phases import Phase
from gpurt.ops.conv3d.geometry import ZEROS, Geometry, Phasing, Span
from gpurt.ops.conv3d.gradient_problem import GradientOperands, GradientProblem
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.slabs import Box
from gpurt.runtime import Queue, View, copies, views

_Chooser: TypeAlias = Callable[[ConvProblem], Runner[ConvOperands]]


class _Piece(NamedTuple):
    problem: ConvProblem  # Its operands are described as dense, since they need no further copy.
    dy: Box  # within the slab's part of dy
    taps: tuple[range, ...]  # of w
    positions: tuple[slice, ...]  # within the slab


class _Slab(NamedTuple):
    box: Box
    padded: Box  # the box, and the padding that copies it
    dy: Box
    pieces: list[_Piece]
    has_gaps: bool = False  # whether there are pixels that no tap reaches
    merged: int = 1  # how many phases of the width each piece computes, as further filters


class Pieces:
    """The pieces for a result that is laid out as ``out``. ``at_once`` puts all the phases of a slab in one."""

    def __init__(self, problem: GradientProblem, out: Spec, at_once: bool) -> None:
        self._problem, self._forward = problem, (forward := problem.forward)
        self._out, self._at_once = forward.spec(out), at_once
        self._dy_channels = forward.settings.groups * packing.padded(forward.group_filters, forward.dtype)
        self._stages_dy = not packing.is_packed(forward.spec(problem.dy), forward.settings.groups)
        self._stages_out = not layouts.has_rows(self._out, needs_matrix=False)

        regions = filter(slabs.pixels, borders.regions(self._out.shape[:4], forward.geometry))
        counts = [min(axis.taps, axis.stride // math.gcd(axis.stride, axis.dilation)) for axis in forward.geometry]
        boxes = [box for region in regions for box in slabs.cut(region, self._scratch_bytes, math.prod(counts))]
        self._slabs = list(map(self._plan_slab, boxes if self._out.shape[4] else ()))
        self.problems = [piece.problem for slab in self._slabs for piece in slab.pieces]

    def run(self, runner: _Chooser, operands: GradientOperands, out: View, stream: Queue) -> None:
        dy, w, out = map(self._forward.view, (operands.dy, operands.factor, out))
        groups = self._forward.settings.groups
        filters = functools.cache(functools.partial(_transposed, w, groups, stream))  # Slabs share these copies.

        def convolve(slab: _Slab, target: View, bias: View | None) -> None:
            source = slabs.part(dy, slab.dy)
            source = packing.pack(source, groups, stream, "dy") if self._stages_dy else source
            if slab.has_gaps and bias:
                copies.copy(target, bias, stream)
            elif slab.has_gaps:
                copies.assign_number(target, 0, stream)
            if slab.merged > 1:
                *outer, width, channels = target.shape
                target = target.reshape(*outer, width // slab.merged, slab.merged * channels)
                repeated = bias and copies.clone(bias.broadcast((slab.merged, bias.size)), bias.dtype, stream)
                bias = repeated and repeated.reshape(repeated.size)
            for problem, box, taps, positions in slab.pieces:
                given = ConvOperands(slabs.part(source, box), filters(taps, slab.merged > 1), bias, None)
                runner(problem)(given, target[:, *positions], stream)

        def run_slab(slab: _Slab) -> None:  # Its scratch is freed before the next slab's is taken.
            result = slabs.part(out, slab.box)
            if slab.padded != slab.box:
                acc = views.new(stream, (*slabs.extents(slab.padded), result.shape[4]), dtypes.FLOAT32)
                convolve(slab, acc, None)
                total = borders.folded(acc, self._forward.geometry, slab.box, slab.padded, stream)
                partials.reduce(result, total[None], operands.bias, stream)
                return
            scratch = views.new(stream, result.shape, result.dtype) if self._stages_out else None
            with staging.copied_out(stream, result, scratch, layouts.RESULT_NOTE) as target:
                convolve(slab, target, operands.bias)

        for slab in self._slabs:
            run_slab(slab)
        slabs.note_count(len(self._slabs), stream)

    def _with_padding(self, box: Box) -> tuple[Box, Box]:
        """The box with the padding that copies it, and the part of dy that reaches them."""
        geometry = self._forward.geometry
        spans = tuple(map(borders.widened, geometry, box[1:]))
        return (box[0], *spans), (box[0], *map(phases.dy_span, geometry, spans))

    def _scratch_bytes(self, box: Box) -> int:
        (padded, dy), size = self._with_padding(box), self._forward.dtype.itemsize
        result = slabs.pixels(padded) * self._out.shape[4] * (4 if padded != box else size * self._stages_out)
        return result + slabs.pixels(dy) * self._dy_channels * size * self._stages_dy

    def _plan_slab(self, box: Box) -> _Slab:
        geometry, (padded, dy) = self._forward.geometry, self._with_padding(box)
        samples, is_padded = slabs.extents(box)[0], padded != box
        if self._at_once:
            axes, phasing = zip(*map(phases.together, geometry, padded[1:], dy[1:]), strict=True)
            problem = self._piece(samples, axes, is_padded, 1, phasing)
            taps = tuple(range(axis.taps) for axis in geometry)
            return _Slab(box, padded, dy, [_Piece(problem, slabs.whole(slabs.extents(dy)), taps, ())])

        by_axis, merged, pieces = list(map(phases.phases, geometry, padded[1:])), 1, []
        has_gaps = tuple(sum(phase.axis.outputs for phase in each) for each in by_axis) != slabs.extents(padded[1:])
        if self._has_adjacent_phases(by_axis[2], in_scratch=is_padded or self._stages_out):
            # Then they differ only in their weights, and are one convolution with more filters.
            merged = len(by_axis[2])
            by_axis[2] = [by_axis[2][0]._replace(positions=slice(None), taps=range(merged))]
        for phase in itertools.product(*by_axis):
            positions, taps, spans, axes = zip(*phase, strict=True)
            part = (Span(start - at.start, stop - at.start) for (start, stop), at in zip(spans, dy[1:], strict=True))
            problem = self._piece(samples, axes, is_padded, merged)
            pieces.append(_Piece(problem, (Span(0, samples), *part), taps, positions))
        return _Slab(box, padded, dy, pieces, has_gaps, merged)

    def _has_adjacent_phases(self, across: Sequence[Phase], in_scratch: bool) -> bool:
        """Whether each pixel of dy alone makes a run of the result's pixels, as when the filter equals the stride."""
        width, out = self._forward.geometry[2], self._out
        if self._forward.settings.groups > 1 or not len(across) == width.stride == width.taps > 1:
            return False
        in_order = all(each.positions.start == each.taps[0] for each in across)
        alike = in_order and all((each.dy.start, each.axis) == (across[0].dy.start, across[0].axis) for each in across)
        return alike and (in_scratch or out.strides[3] == out.shape[4] * out.dtype.itemsize)

    def _piece(
        self, samples: int, axes: Geometry, is_padded: bool, merged: int, phasing: tuple[Phasing, ...] = ()
    ) -> ConvProblem:
        forward, taps = self._forward, [each.taps for each in phasing or axes]
        x = Spec.dense((samples, *(axis.size for axis in axes), self._dy_channels), forward.dtype)
        channels = packing.padded(forward.group_filters, forward.dtype)
        w = Spec.dense((merged * self._out.shape[4], *taps, channels), forward.dtype)
        plain = forward.settings._replace(stride=1, padding=0, dilation=1, padding_mode=ZEROS, layout="NDHWC")
        bias, keeps_float32 = None if is_padded else self._problem.bias, is_padded and x.dtype is not dtypes.FLOAT32
        return ConvProblem(forward.device, x, w, None, bias, axes, plain, keeps_float32, phasing)


def _transposed(w: View, groups: int, stream: Queue, taps: tuple[range, ...], spreads_width: bool) -> View:
    """These taps of w, with its channels for filters. If it ``spreads_width``, each tap across has its own filters."""
    w = w[:, *(slice(each.start, None if each.stop < 0 else each.stop, each.step) for each in taps)]
    filters = w.shape[0] // groups
    by_group = w.strided((groups, filters, *w.shape[1:]), (filters * w.strides[0], *w.strides))
    source = by_group.transpose((4, 5, 2, 3, 0, 1) if spreads_width else (0, 5, 2, 3, 4, 1))
    copy = views.new(stream, (*source.shape[:5], packing.padded(filters, w.dtype)), w.dtype)
    if copy.shape[5] > filters:
        views.clear(copy, stream)
    staging.copied_in(stream, source, copy, "w is copied to exchange its filters and channels")
    return copy.reshape(math.prod(copy.shape[:2]), *copy.shape[2:])
