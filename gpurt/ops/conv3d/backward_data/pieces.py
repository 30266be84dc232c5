"""Works the data gradient out as a script of forward convolutions, one for each phase of each slab."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from gpurt import dtypes
from gpurt.layout import Ints
from gpurt.ops.conv3d import packing, shares, slabs, staging
from gpurt.ops.conv3d.backward_data import phases
from gpurt.ops.conv3d.backward_data.phases import Phase
from gpurt.ops.conv3d.geometry import Geometry, Phasing
from gpurt.ops.conv3d.gradients import GradientProblem
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.slabs import Box
from gpurt.ops.protocol import Runner
from gpurt.ops.script import Script
from gpurt.ops.specs import Spec
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream


def _regions(shape: Ints, geometry: Geometry, replicates: bool) -> Iterator[Box]:
    """The faces that replicated padding copies, and then what they enclose."""
    inner = list(slabs.whole(shape))
    for index, axis in enumerate(geometry if replicates else (), 1):
        low = int(axis.before > 0)
        high = max(axis.size - (axis.after > 0), low)
        yield from ((*inner[:index], face, *inner[index + 1 :]) for face in (slice(0, low), slice(high, axis.size)))
        inner[index] = slice(low, high)
    yield tuple(inner)


class Pieces:
    """``script`` takes dy, w, any bias and the result. ``runners`` must first hold one for each of ``problems``."""

    def __init__(self, problem: GradientProblem, out: Spec, at_once: bool) -> None:
        """``at_once`` puts all the phases of a slab in one problem."""
        self.script = script = Script(problem.device)
        self._at_once = at_once
        self.problems: dict[ConvProblem, Spec] = {}  # with the layout of each one's result
        self.launches: list[ConvProblem] = []
        self.runners: dict[ConvProblem, Runner[ConvOperands]] = {}
        self._forward = forward = problem.forward
        given = [script.placeholder(each) for each in (problem.dy, forward.w, problem.bias, out) if each]
        script.take(given)
        self._dy, self._w, self._out = (forward.view(given[index]) for index in (0, 1, -1))
        self._bias = given[2] if problem.bias else None

        self._groups, self._replicates = forward.settings.groups, forward.settings.padding_mode == "replicate"
        self._group_filters = forward.filters // self._groups
        self._padded_filters = staging.padded(self._group_filters, forward.dtype)
        self._packs_dy = not staging.is_packed(Spec.of(self._dy), self._groups)
        self._stages_out = not staging.has_rows(Spec.of(self._out), evenly=False)
        self._filters: dict[tuple[tuple[range, ...], bool], Array] = {}

        regions = filter(slabs.pixels, _regions(self._out.shape[:4], forward.geometry, self._replicates))
        count = math.prod(
            min(each.taps, each.stride // math.gcd(each.stride, each.dilation)) for each in forward.geometry
        )
        boxes = [box for region in regions for box in slabs.cut(region, self._scratch_bytes, count)]
        for box in boxes if self._out.size else ():
            self._slab(box)
        copied = {"w": True, "dy": self._packs_dy, "the result": self._stages_out}
        self.notes = staging.notes(copied, len(boxes))

    def _with_padding(self, box: Box) -> Box:
        """The box, and the padding that replicates it."""
        if not self._replicates:
            return box
        spans = (
            slice(span.start or -axis.before, span.stop + axis.after * (span.stop == axis.size))
            for axis, span in zip(self._forward.geometry, box[1:], strict=True)
        )
        return box[0], *spans

    def _reach(self, box: Box) -> Box:
        return box[0], *map(phases.reach, self._forward.geometry, box[1:])

    def _scratch_bytes(self, box: Box) -> int:
        padded, size = self._with_padding(box), self._forward.dtype.itemsize
        dy = slabs.pixels(self._reach(padded)) * self._groups * self._padded_filters * size * self._packs_dy
        return dy + slabs.pixels(padded) * self._out.shape[4] * (4 if padded != box else size * self._stages_out)

    def _slab(self, box: Box) -> None:
        script, padded, target = self.script, self._with_padding(box), self._out[box]
        shape = (*slabs.extents(padded), target.shape[4])
        if padded != box:
            sums = script.reused("result", shape, dtypes.FLOAT32)
            self._convolve(padded, sums, None)
            script.do(shares.add, target, self._folded(sums, box, padded)[None], self._bias)
        elif self._stages_out:
            landing = script.reused("result", shape, target._type)
            self._convolve(box, landing, self._bias)
            script.do(copies.copy, target, landing)
        else:
            self._convolve(box, target, self._bias)

    def _folded(self, sums: Array, box: Box, padded: Box) -> Array:
        """Adds the padding's gradient, in place, to the pixels that it replicates."""
        for axis in (1, 2, 3):
            along = sums.transpose((axis, *(other for other in range(5) if other != axis)))
            first, last = (end - padded[axis].start for end in (box[axis].start, box[axis].stop - 1))
            for edge, replicas in ((first, along[: first + 1]), (last, along[last:])):
                if len(replicas) > 1:
                    self.script.do(shares.add, along[edge], replicas, None)
            sums = sums[(*[slice(None)] * axis, slice(first, last + 1))]
        return sums

    def _convolve(self, box: Box, out: Array, bias: Array | None) -> None:
        reach = self._reach(box)
        dy = self._dy[reach]
        if self._packs_dy:
            packed = self.script.reused("dy", (*dy.shape[:4], self._groups * self._padded_filters), dy._type)
            self.script.do(functools.partial(packing.pack_into, groups=self._groups), packed, dy)
            dy = packed
        if self._at_once:
            axes, phasing = zip(*map(phases.together, self._forward.geometry, box[1:], reach[1:]), strict=True)
            self._piece(dy, self._filters_of(tuple(map(range, self._w.shape[1:4])), False), bias, out, axes, phasing)
        else:
            self._phase_by_phase(box, reach, dy, bias, out)

    def _phase_by_phase(self, box: Box, reach: Box, dy: Array, bias: Array | None, out: Array) -> None:
        by_axis = list(map(phases.phases, self._forward.geometry, box[1:]))
        if not all(map(phases.cover, by_axis, box[1:])):  # no tap reaches some pixels
            if bias is None:
                self.script.fill(out, 0)
            else:
                self.script.do(copies.copy, out, bias)
        copies_across = 1
        if self._has_adjacent_phases(by_axis[2], out):
            # Then they differ only in their weights, and are one convolution with more filters.
            copies_across, first = len(by_axis[2]), by_axis[2][0]
            by_axis[2] = [first._replace(positions=slice(None), taps=range(copies_across))]
            out = out.reshape(*out.shape[:3], first.axis.outputs, copies_across * out.shape[4])
            bias = None if bias is None else self._repeated(bias, copies_across)
        for phase in itertools.product(*by_axis):
            parts = (
                slice(each.dy.start - span.start, each.dy.stop - span.start)
                for each, span in zip(phase, reach[1:], strict=True)
            )
            filters = self._filters_of(tuple(each.taps for each in phase), copies_across > 1)
            positions, _, _, axes = zip(*phase, strict=True)
            self._piece(dy[:, *parts], filters, bias, out[:, *positions], axes)

    def _has_adjacent_phases(self, across: Sequence[Phase], out: Array) -> bool:
        """Whether each pixel of dy alone makes a run of the result's pixels, as when the filter equals the stride."""
        width = self._forward.geometry[2]
        alike = (
            len(across) == width.stride == width.taps > 1 and len({(each.dy.start, each.axis) for each in across}) == 1
        )
        in_order = all(each.positions.start == each.taps[0] for each in across)
        return alike and in_order and self._groups == 1 and out.strides[3] == out.shape[4] * out.itemsize

    def _repeated(self, bias: Array, times: int) -> Array:
        repeated = self.script.scratch((times, len(bias)), bias._type)
        self.script.do(copies.copy, repeated, bias)
        return repeated.reshape(repeated.size)

    def _filters_of(self, taps: tuple[range, ...], spreads_width: bool) -> Array:
        """These taps of w, with its channels for filters. If it ``spreads_width``, each tap across has its own."""
        if (key := (taps, spreads_width)) not in self._filters:
            w = self._w[:, *(slice(each.start, None if each.stop < 0 else each.stop, each.step) for each in taps)]
            by_group = w._view(
                (self._groups, self._group_filters, *w.shape[1:]), (self._group_filters * w.strides[0], *w.strides)
            )
            source = by_group.transpose((4, 5, 2, 3, 0, 1) if spreads_width else (0, 5, 2, 3, 4, 1))
            is_padded = self._padded_filters > self._group_filters
            copy = self.script.scratch((*source.shape[:5], self._padded_filters), w._type, zeroed=is_padded)
            self.script.do(copies.copy, copy[..., : self._group_filters], source)
            self._filters[key] = copy.reshape(math.prod(copy.shape[:2]), *copy.shape[2:])
        return self._filters[key]

    def _piece(
        self,
        dy: Array,
        filters: Array,
        bias: Array | None,
        out: Array,
        axes: Geometry,
        phasing: tuple[Phasing, ...] = (),
    ) -> None:
        plain = self._forward.settings._replace(stride=1, padding=0, dilation=1, padding_mode="zeros", layout="NDHWC")
        specs = Spec.of(dy), Spec.of(filters), None, None if bias is None else Spec.of(bias)
        problem = ConvProblem(dy.device, *specs, axes, plain, keeps_sums=out._type is not dy._type, phasing=phasing)
        self.launches.append(problem)
        self.problems[problem] = Spec.of(out)
        runners = self.runners

        def run(out: Array, x: Array, w: Array, bias: Array | None, stream: Stream) -> None:
            runners[problem](ConvOperands(x, w, bias, None), out, stream)

        self.script.do(run, out, dy, filters, bias)
