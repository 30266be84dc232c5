"""What a slab reads, in terms that cuDNN takes: one dense array, padded with zeros by less than the filter's span."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gpurt.dtypes import DType
from gpurt.families import cudnn
from gpurt.layout import ceil_div
from gpurt.operands import staging
from gpurt.ops.conv3d import slabs
from gpurt.ops.conv3d.geometry import Axis, Geometry, Span
from gpurt.ops.conv3d.slabs import Box
from gpurt.runtime import Queue, View, copies, views


def _is_plain(axis: Axis) -> bool:
    return axis.mode == "zeros" and 0 <= axis.before < axis.span and 0 <= axis.after < axis.span


def inputs_of(axis: Axis, outputs: Span) -> tuple[Span, Axis]:
    """What these outputs read, and the axis that convolves it. The span takes in any padding that cuDNN cannot add."""
    if outputs == (0, axis.outputs) and _is_plain(axis):
        return Span(0, axis.size), axis
    low, high = outputs.start * axis.stride - axis.before, (outputs.stop - 1) * axis.stride - axis.before + axis.span
    start, stop = max(low, 0), min(high, axis.size)
    if _is_plain(inner := axis._replace(size=stop - start, before=start - low, after=high - stop)):
        return Span(start, stop), inner
    return Span(low, high), axis._replace(size=high - low, before=0, after=0, mode="zeros")


def outputs_of(axis: Axis, inputs: Span) -> tuple[Span, Axis]:
    """The outputs that read these inputs, which may lie in the padding, and the axis that convolves only those."""
    if inputs == (0, axis.size) and _is_plain(axis):
        return Span(0, axis.outputs), axis
    start, stop = inputs.start + axis.before, inputs.stop + axis.before
    # Between two windows, the earlier one is taken too, since cuDNN's padding cannot be negative.
    first = min(max(ceil_div(start - axis.span + 1, axis.stride), 0), start // axis.stride, axis.outputs - 1)
    last = min((stop - 1) // axis.stride, axis.outputs - 1)
    before, after = start - first * axis.stride, max(last * axis.stride + axis.span - stop, 0)
    return Span(first, last + 1), axis._replace(size=stop - start, before=before, after=after, mode="zeros")


def dense(array: View, dtype: DType, name: str, stream: Queue) -> View:
    if cudnn.is_dense(array, dtype):
        return array
    why = "make it dense, with its channels last" if array.dtype is dtype else f"widen it to {dtype}"
    return staging.copied_in(stream, array, views.new(stream, array.shape, dtype), f"{name} is copied to {why}")


class _Run(NamedTuple):
    """Along one axis, ``count`` positions from ``start`` copy those of an array from ``source`` on, ``step`` apart."""

    start: int
    count: int  # type: ignore[assignment]
    source: int
    step: int


def _runs(axis: Axis, wanted: Span, held: Span) -> Iterator[_Run]:
    """Those that fill the ``wanted`` part of the padded axis from an array that has the ``held`` part of the input."""
    last = axis.size - 1
    regions = [(0, axis.size, 0, 1)]  # In each, the position p copies the input at offset + step * p.
    if axis.mode == "replicate":
        regions += [(wanted.start, 0, 0, 0), (axis.size, wanted.stop, last, 0)]
    elif axis.mode == "reflect":
        regions += [(wanted.start, 0, 0, -1), (axis.size, wanted.stop, 2 * last, -1)]
    for start, stop, offset, step in regions:
        if step:
            ends = step * (held.start - offset), step * (held.stop - 1 - offset)
            start, stop = max(start, min(ends)), min(stop, max(ends) + 1)
        start, stop = max(start, wanted.start), min(stop, wanted.stop)
        if start < stop and held.start <= (source := offset + step * start) < held.stop:
            yield _Run(start - wanted.start, stop - start, source - held.start, step)


class Input:
    """The history, if there is one, and then x, with the padding around both."""

    def __init__(self, geometry: Geometry, x: View, history: View | None = None) -> None:
        self._geometry, frames = geometry, history.shape[1] if history else 0
        self.channels = x.shape[4]
        plane = slabs.whole(x.shape[2:4])
        self._parts = [(x, (Span(frames, frames + x.shape[1]), *plane))]
        if history and frames:
            self._parts.append((history, (Span(0, frames), *plane)))

    def window(self, outputs: Box) -> tuple[Box, Geometry]:
        spans, axes = zip(*map(inputs_of, self._geometry, outputs[1:]), strict=True)
        return (outputs[0], *spans), axes

    def in_place(self, box: Box) -> View | None:
        """None unless one array has all of the box."""
        for array, held in self._parts:
            pairs = list(zip(box[1:], held, strict=True))
            if all(has.start <= span.start and span.stop <= has.stop for span, has in pairs):
                return slabs.part(array, (box[0], *(Span(a - has.start, b - has.start) for (a, b), has in pairs)))
        return None

    def read(self, box: Box, dtype: DType, stream: Queue) -> View:
        if part := self.in_place(box):
            return dense(part, dtype, "x", stream)
        stream.note("x is copied to join it to its history or its padding")
        joined = views.new(stream, (*slabs.extents(box), self.channels), dtype)
        pairs = zip(self._geometry, box[1:], strict=True)
        if any(axis.mode == "zeros" and (span.start < 0 or span.stop > axis.size) for axis, span in pairs):
            views.clear(joined, stream)
        for array, held in self._parts:
            for runs in itertools.product(*map(_runs, self._geometry, box[1:], held)):
                target = joined[:, *(slice(run.start, run.start + run.count) for run in runs)]
                first = array[box[0].start :, *(slice(run.source, None) for run in runs)]
                steps = (run.step * stride for run, stride in zip(runs, array.strides[1:4], strict=True))
                copies.copy(target, first.strided(target.shape, (array.strides[0], *steps, array.strides[4])), stream)
        return joined
