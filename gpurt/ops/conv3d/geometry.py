"""Where a convolution's taps fall along each axis; see kernels_src/conv3d/geometry.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from gpurt import layout, settings, symbols
from gpurt.layout import Ints, ceil_div
from gpurt.operands import MAX_EXTENT

Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
PaddingMode: TypeAlias = str | Sequence[str]
Modes: TypeAlias = tuple[str, ...]  # how the depth, the height and the width are padded

ZEROS: Modes = ("zeros",) * 3

_MODES = ("zeros", "replicate", "reflect")
_NAMES = ("depth", "height", "width")


class Span(NamedTuple):
    start: int
    stop: int


class Axis(NamedTuple):
    size: int  # of the input
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    mode: str = "zeros"  # It is always zeros on an axis that the caller does not pad.

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    def part(self, outputs: Span) -> tuple[Span, Self]:
        """The inputs that these outputs read, which are at least one, and the axis that convolves only those."""
        low = outputs.start * self.stride - self.before
        high = (outputs.stop - 1) * self.stride - self.before + self.span
        start = symbols.minimum(low, self.size - 1) if low > 0 else 0
        stop = symbols.minimum(symbols.maximum(high, start + 1), self.size)
        if self.mode == "reflect":  # The padding may mirror inputs that lie under none of these windows.
            start = symbols.minimum(start, 2 * self.size - 1 - high)
            stop = symbols.maximum(stop, 1 - low)
        return Span(start, stop), self._replace(size=stop - start, before=start - low, after=high - stop)


class Phasing(NamedTuple):
    """An axis of a data gradient that computes all its phases at once; see kernels_src/conv3d/hopper/phases.cuh."""

    stride: int
    first_tap: int
    taps: int
    length: int


Geometry: TypeAlias = tuple[Axis, ...]


def modes_of(geometry: Geometry) -> Modes:
    return tuple([axis.mode for axis in geometry])


def padding_defines(modes: Modes) -> dict[str, str]:
    """For ``Variant.also``."""
    return {f"{name}_padding": mode for name, mode in zip(_NAMES, modes, strict=True)}


def checked_modes(given: Any) -> Modes:
    names = given if isinstance(given, tuple | list) else [given]
    if len(names) not in (1, 3):
        raise ValueError(f"conv3d: padding_mode is {given!r}; use one name or three")
    return tuple([settings.one_of(name, _MODES, "conv3d: padding_mode") for name in names]) * (3 // len(names))


def resolve(sizes: Ints, taps: Ints, stride: Any, padding: Padding, dilation: Any, modes: Modes = ZEROS) -> Geometry:
    strides, dilations = triple("stride", stride), triple("dilation", dilation)
    bare = [Axis(*each, 0, 0) for each in zip(sizes, taps, strides, dilations, strict=True)]
    geometry = tuple(
        axis._replace(before=before, after=after, mode=mode if mode == "zeros" or before + after > 0 else "zeros")
        for axis, (before, after), mode in zip(bare, _pairs(padding, bare), modes, strict=True)
    )
    for name, axis in zip(_NAMES, geometry, strict=True):
        padded = axis.before + axis.size + axis.after
        if not axis.size or not axis.taps:
            raise ValueError(
                f"conv3d: in {name}, x has {axis.size} elements and w {axis.taps}, but each needs at least 1"
            )
        if padded < axis.span or padded > MAX_EXTENT:
            sum_of = f"the padded input is {axis.before} + {axis.size} + {axis.after} = {padded}"
            spans = f"the filter spans {axis.dilation} * ({axis.taps} - 1) + 1 = {axis.span}"
            raise ValueError(
                f"conv3d: in {name}, {sum_of}, but {spans if padded < axis.span else f'the limit is {MAX_EXTENT:,}'}"
            )
        if axis.mode == "reflect" and symbols.maximum(axis.before, axis.after) >= axis.size:
            raise ValueError(
                f"conv3d: in {name}, the padding is ({axis.before}, {axis.after}), "
                f"but to reflect, each must be less than the input's {axis.size} element(s)"
            )
    return geometry


def triple(name: str, value: Any) -> Ints:
    values = layout.as_ints(value, f"conv3d: {name}")
    if len(values) not in (1, 3) or not all(0 < each <= MAX_EXTENT for each in values):
        raise ValueError(f"conv3d: {name} is {value}; use one or three integers from 1 to {MAX_EXTENT:,}")
    return values * (3 // len(values))


def _pairs(padding: Any, axes: Sequence[Axis]) -> list[Ints]:
    if isinstance(padding, str):
        if settings.one_of(padding, ("same", "valid"), "conv3d: padding") == "valid":
            return [(0, 0)] * 3
        return [(total // 2, total - total // 2) for total in map(_same_padding, axes)]
    given = [
        layout.as_ints(each, "conv3d: padding") for each in (padding if isinstance(padding, Sequence) else [padding])
    ]
    if len(given) not in (1, 3) or any(len(each) not in (1, 2) or min(each) < 0 for each in given):
        choices = 'an integer, three integers or (before, after) pairs, none negative, or "same" or "valid"'
        raise ValueError(f"conv3d: padding is {padding}; use {choices}")
    return [each * (2 // len(each)) for each in given] * (3 // len(given))


def _same_padding(axis: Axis) -> int:
    """The least that gives ``ceil(size / stride)`` outputs. At a stride of 1 it does not depend on the size."""
    if axis.stride == 1:
        return axis.span - 1
    return symbols.maximum((ceil_div(axis.size, axis.stride) - 1) * axis.stride + axis.span - axis.size, 0)
