"""Along an axis, inputs that lie a stride apart meet the same taps. Their gradient is a plain convolution of dy."""

import math
from typing import NamedTuple

from gpurt import symbols
from gpurt.layout import ceil_div
from gpurt.ops.conv3d.geometry import Axis, Phasing, Span


class Phase(NamedTuple):
    positions: slice  # within the span
    taps: range  # of the filter, last first
    dy: Span
    axis: Axis  # convolves that part of dy into those positions


def phases(axis: Axis, span: Span) -> list[Phase]:
    """The phases of the inputs in ``span``, which may reach into the padding. One that meets no tap is left out."""
    common, found = math.gcd(axis.stride, axis.dilation), []
    period = axis.stride // common
    for first in range(min(period, axis.taps)):
        taps = range(first, axis.taps, period)[::-1]
        offset = (first * axis.dilation - axis.before - span.start) % axis.stride
        if (count := ceil_div(span.stop - span.start - offset, axis.stride)) > 0:
            start = (span.start + offset + axis.before - taps[0] * axis.dilation) // axis.stride
            plain = Axis(axis.outputs, len(taps), 1, axis.dilation // common if len(taps) > 1 else 1, -start, 0)
            found.append(Phase(slice(offset, None, axis.stride), taps, *plain.part(Span(0, count))))
    return found


def together(axis: Axis, span: Span, dy: Span) -> tuple[Axis, Phasing]:
    """The window of ``dy`` that all the phases of ``span`` share. The filter must not be dilated."""
    first, length = span.start + axis.before, span.stop - span.start
    start = ceil_div(first - axis.taps + 1, axis.stride)
    taps, size = (first + axis.stride - 1) // axis.stride - start + 1, dy.stop - dy.start
    after = ceil_div(length, axis.stride) + taps - 1 - (dy.stop - start)
    window = Axis(size, taps, 1, 1, dy.start - start, after)
    return window, Phasing(axis.stride, first - axis.stride * start, axis.taps, length)


def dy_span(axis: Axis, span: Span) -> Span:
    """All of dy that the phases of ``span`` read."""
    starts, stops = zip(*[phase.dy for phase in phases(axis, span)] or [Span(0, 1)], strict=True)
    return Span(symbols.minimum(*starts), symbols.maximum(*stops))
