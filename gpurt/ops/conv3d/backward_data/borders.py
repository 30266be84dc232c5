"""Padding that replicates or reflects has a gradient of its own, which belongs to the pixels that it copies."""

from collections.abc import Iterator

from gpurt import symbols
from gpurt.layout import Ints
from gpurt.ops.conv3d import partials, slabs
from gpurt.ops.conv3d.geometry import Axis, Geometry, Span
from gpurt.ops.conv3d.slabs import Box
from gpurt.runtime import Queue, View


def regions(shape: Ints, geometry: Geometry) -> Iterator[Box]:
    """The borders that the padding copies, and then what they enclose."""
    inner = list(slabs.whole(shape))
    for index, axis in enumerate(geometry, 1):
        if axis.mode != "zeros":
            low = _thickness(axis, axis.before)
            high = symbols.maximum(axis.size - _thickness(axis, axis.after), low)
            yield from ((*inner[:index], each, *inner[index + 1 :]) for each in (Span(0, low), Span(high, axis.size)))
            inner[index] = Span(low, high)
    yield tuple(inner)


def _thickness(axis: Axis, padding: int) -> int:
    """How far from the edge the copied pixels reach."""
    return 0 if not padding else 1 if axis.mode == "replicate" else 1 + padding


def widened(axis: Axis, span: Span) -> Span:
    """The least span that holds this one and the padding that copies it."""
    start, stop = span
    if axis.mode == "replicate":
        return Span(start or -axis.before, stop + axis.after if stop == axis.size else stop)
    if axis.mode == "reflect":
        for pixels, edge in _mirrors(axis, span):
            start = symbols.minimum(start, 2 * edge - (pixels.stop - 1))
            stop = symbols.maximum(stop, 2 * edge - pixels.start + 1)
    return Span(start, stop)


def _mirrors(axis: Axis, span: Span) -> Iterator[tuple[Span, int]]:
    """Each run of the span's pixels that the padding reflects, with the pixel that it is reflected about."""
    last = axis.size - 1
    for (start, stop), edge in ((Span(1, 1 + axis.before), 0), (Span(last - axis.after, last), last)):
        pixels = Span(symbols.maximum(start, span.start), symbols.minimum(stop, span.stop))
        if pixels.start < pixels.stop:
            yield pixels, edge


def folded(acc: View, geometry: Geometry, box: Box, padded: Box, stream: Queue) -> View:
    """``acc`` is the gradient of ``padded``. Add the padding's to the box's, in place, and return the box's."""
    for index, axis in enumerate(geometry, 1):
        along, origin = acc.transpose((index, *(other for other in range(5) if other != index))), padded[index].start
        first, last = box[index].start - origin, box[index].stop - 1 - origin
        if axis.mode == "replicate":
            for edge, replicas in ((first, along[: first + 1]), (last, along[last:])):
                if replicas.shape[0] > 1:
                    partials.reduce(along[edge], replicas, None, stream)
        elif axis.mode == "reflect":
            for pixels, edge in _mirrors(axis, box[index]):
                own, step = along[pixels.start - origin : pixels.stop - origin], along.strides[0]
                image = along.strided(own.shape, (-step, *own.strides[1:]), (2 * edge - pixels.start - origin) * step)
                partials.reduce(own, image[None], own, stream)
        acc = acc[(*[slice(None)] * index, slice(first, last + 1))]
    return acc
