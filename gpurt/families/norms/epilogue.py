"""Prepares the weight, bias, scale and shift for kernels_src/norm/epilogue.cuh."""

from typing import Annotated, Any, NamedTuple, Self

from gpurt.families.norms.axes import Axes
from gpurt.families.norms.problem import NormOperands
from gpurt.families.norms.structs import Parameter
from gpurt.families.structs import Divisor
from gpurt.layout import TO_CHANNELS_FIRST, Ints
from gpurt.operands import staging
from gpurt.runtime import Queue, View, copies, views

# The defines when the scale and the shift are absent, or are folded into the weight and the bias.
FOLDED: dict[str, Any] = {"scale": "Folded", "shift": "Folded", "alike": False}

_PIXEL_AXES = 3
_ONE = Divisor.of(1)


class _Modulation(NamedTuple):
    values: Parameter = Parameter.of(None)
    sample_stride: int = 0
    pixel_strides: Annotated[Ints, _PIXEL_AXES] = (0,) * _PIXEL_AXES
    sample_repeats: int = 1
    repeats: Annotated[tuple[Divisor, ...], _PIXEL_AXES] = (_ONE,) * _PIXEL_AXES

    @classmethod
    def of(cls, grid: View | None, extents: Ints, is_read: bool) -> Self:
        if not grid:
            return cls()
        repeats = [want // have for have, want in zip(grid.shape, extents, strict=True)]
        folded = cls(Parameter.of(grid), grid.steps[0], sample_repeats=repeats[0])
        if not is_read:
            return folded
        return folded._replace(pixel_strides=grid.strides[1:-1], repeats=tuple(map(Divisor.of, repeats[1:-1])))


class Epilogue(NamedTuple):
    weight: Parameter
    bias: Parameter
    scale: _Modulation
    shift: _Modulation
    height: Divisor
    width: Divisor


class Prepared(NamedTuple):
    arguments: Epilogue
    defines: dict[str, Any]
    read: list[tuple[View, int]]  # what is read beside x, for ``longest_run``

    @property
    def itemsize(self) -> int:
        """The bytes that are read beside each element of x."""
        return sum(array.itemsize for array, _ in self.read)


def prepare(operands: NormOperands, axes: Axes, stream: Queue) -> Prepared:
    extents, scale, shift = _grids(operands, axes, stream)
    reads_scale = _varies(scale)
    reads_shift = _varies(shift) or (reads_scale and shift is not None)  # A shift is added after the scale.
    defines, modulations, read = dict(FOLDED), [], []
    for name, grid, is_read in (("scale", scale, reads_scale), ("shift", shift, reads_shift)):
        if grid and is_read:
            grid, along = _in_order(grid, extents, axes, name, stream)
            defines[name] = grid.dtype
            read.append(along)
        modulations.append(_Modulation.of(grid, extents, is_read))
    if len(read) == 2:
        (first, _), (second, _) = read
        defines["alike"] = first.shape == second.shape and modulations[0].pixel_strides == modulations[1].pixel_strides
    height, width = map(Divisor.of, extents[2:4]) if read else (_ONE, _ONE)
    weight, bias = Parameter.of(operands.weight), Parameter.of(operands.bias)
    return Prepared(Epilogue(weight, bias, modulations[0], modulations[1], height, width), defines, read)


def _varies(grid: View | None) -> bool:
    return grid is not None and any(grid.strides[1:-1])


def _grids(operands: NormOperands, axes: Axes, stream: Queue) -> tuple[Ints, View | None, View | None]:
    """x's extents, the scale and the shift, each as (sample, depth, height, width, channel)."""
    x, scale, shift = operands.x, operands.scale, operands.shift
    if not scale and not shift:
        return (), None, None
    samples, pixels = ([axis for axis in each if x.shape[axis] > 1] for each in axes[:2])
    if len(samples) > 1 or len(pixels) > _PIXEL_AXES:
        stream.note("the scale and the shift are enlarged first, for their many axes")
        scale, shift = (each and _enlarged(each, x.shape, axes, stream)[:, None, None] for each in (scale, shift))
        full = scale or shift
        assert full
        return full.shape, scale, shift

    chosen = *[None] * (1 - len(samples)), *samples, *[None] * (_PIXEL_AXES - len(pixels)), *pixels, axes.channel

    def as_grid(array: View) -> View:
        pairs = [
            (1, 0) if at is None or array.shape[at] == 1 else (array.shape[at], array.strides[at]) for at in chosen
        ]
        shape, strides = zip(*pairs, strict=True)
        return array.strided(shape, strides)

    return as_grid(x).shape, scale and as_grid(scale), shift and as_grid(shift)


def _enlarged(small: View, shape: Ints, axes: Axes, stream: Queue) -> View:
    """A flat copy at x's size. Each axis is split into the small array's places, and the repeats of each."""
    full = views.new(stream, shape, small.dtype, axes.order)
    extents: Ints = ()
    to: Ints = ()
    source: Ints = ()
    for have, want, step, small_step in zip(small.shape, shape, full.strides, small.strides, strict=True):
        extents += have, want // have
        to += want // have * step, step
        source += small_step, 0
    copies.copy(full.strided(extents, to), small.strided(extents, source), stream)
    return axes.readable(full, "it", stream)


def _in_order(grid: View, extents: Ints, axes: Axes, name: str, stream: Queue) -> tuple[View, tuple[View, int]]:
    """The grid in x's memory order, and the array and axis along which an access would read it."""
    axis, order = (4, None) if axes.channels_last else (3, TO_CHANNELS_FIRST)
    if grid.shape[axis] != extents[axis]:  # Its entries repeat along an access, so they are not adjacent.
        return grid, (grid.strided(grid.shape, (0,) * grid.ndim), axis)
    if grid.shape[axis] > 1 and grid.strides[axis] != grid.itemsize:
        scratch = views.new(stream, grid.shape, grid.dtype, order)
        grid = staging.copied_in(stream, grid, scratch, f"{name} is copied, for its strides").broadcast(grid.shape)
    return grid, (grid, axis)
