"""Along an axis, inputs that lie a stride apart meet the same taps. Their gradient is a plain convolution of dy."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpurt.layout import ceil_div
from gpurt.ops.conv3d.geometry import Axis, Phasing


class Phase(NamedTuple):
    positions: slice  # among those asked for
    taps: range  # of the filter, last first
    dy: slice
    axis: Axis  # from those of dy to those positions


def phases(axis: Axis, span: slice) -> list[Phase]:
    """Those of the inputs in ``span``, which may reach into the padding. One that meets no tap is left out."""
    common, found = math.gcd(axis.stride, axis.dilation), []
    period = axis.stride // common
    for first in range(min(period, axis.taps)):
        taps = range(first, axis.taps, period)[::-1]
        offset = (first * axis.dilation - axis.before - span.start) % axis.stride
        if (count := ceil_div(span.stop - span.start - offset, axis.stride)) > 0:
            start = (span.start + offset + axis.before - taps[0] * axis.dilation) // axis.stride
            plain = Axis(axis.outputs, len(taps), 1, axis.dilation // common if len(taps) > 1 else 1, -start, 0)
            found.append(Phase(slice(offset, None, axis.stride), taps, *plain.part(slice(0, count))))
    return found


def together(axis: Axis, span: slice, dy: slice) -> tuple[Axis, Phasing]:
    """The window of ``dy`` that all the phases of ``span`` share. The filter must not be dilated."""
    first, length = span.start + axis.before, span.stop - span.start
    start = ceil_div(first - axis.taps + 1, axis.stride)
    taps, size = (first + axis.stride - 1) // axis.stride - start + 1, dy.stop - dy.start
    after = ceil_div(length, axis.stride) + taps - 1 - (dy.stop - start)
    window = Axis(size, taps, 1, 1, dy.start - start, after)
    return window, Phasing(axis.stride, first - axis.stride * start, axis.taps, length)


def cover(found: list[Phase], span: slice) -> bool:
    return bool(sum(phase.axis.outputs for phase in found) == span.stop - span.start)


def reach(axis: Axis, span: slice) -> slice:
    """All of dy that the phases of ``span`` read."""
    parts = [phase.dy for phase in phases(axis, span)] or [slice(0, 1)]
    return slice(min(part.start for part in parts), max(part.stop for part in parts))
