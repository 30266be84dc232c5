"""Scaled: fp8 data together with the scales that give it its meaning."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes, layout, symbols
from gpurt.dtypes import DTypeLike
from gpurt.layout import Ints, ceil_div
from gpurt.operands import rescaling
from gpurt.operands.checks import FLOATS, Operand, check_type, common_device
from gpurt.operands.factors import Factor
from gpurt.operands.limits import MAX_EXTENT
from gpurt.runtime import Array, Device, Queue, StreamLike, View, copies, importing, views
from gpurt.runtime.core import current

# The other vendor's type, and the factor that carries the values into it.
_TWINS = {
    dtypes.E4M3FN: (dtypes.E4M3FNUZ, 0.5),
    dtypes.E4M3FNUZ: (dtypes.E4M3FN, 1.0),
    dtypes.E5M2: (dtypes.E5M2FNUZ, 1.0),
    dtypes.E5M2FNUZ: (dtypes.E5M2, 1.0),
}


class ScaledView(NamedTuple):
    """A Scaled as gpurt's own code sees it."""

    data: View
    scale: View
    block: Ints | None

    @property
    def factor(self) -> Factor:
        data, scale, block = self
        if block is not None:
            return Factor(data, scale, block)
        added = data.ndim - scale.ndim
        scales = scale.strided((1,) * added + scale.shape, (0,) * added + scale.strides)
        extents = [size or 1 if count == 1 else 1 for size, count in zip(data.shape, scales.shape, strict=True)]
        return Factor(data, scales, tuple(extents))


class Scaled:
    """fp8 ``data`` and float32 ``scale``: each value is its code times the scale of its block.

    With ``block=None`` the scale broadcasts against the data. Otherwise ``block`` has one extent for each
    axis, -1 meaning the whole of it, and ``scale`` has one entry for each block. Edge blocks may be partial.
    """

    __slots__ = ("_block", "_data", "_scale")

    def __init__(self, data: Operand, scale: Operand | float, block: Sequence[int] | None = None) -> None:
        codes = importing.view(data, "Scaled: data")
        check_type("Scaled: data", codes.dtype, dtypes.FP8)
        scales = as_scale("Scaled: scale", scale)
        scales = scales if isinstance(scales, View) else copies.upload_number(scales, codes)
        common_device("Scaled", {"data": codes, "scale": scales})
        self._block = as_block("Scaled", block, codes.shape)
        check_scale_shape("Scaled", codes.shape, scales.shape, self._block)
        self._data = data if isinstance(data, Array) else Array(codes)
        self._scale = scale if isinstance(scale, Array) else Array(scales)

    @property
    def data(self) -> Array:
        """The fp8 codes."""
        return self._data

    @property
    def scale(self) -> Array:
        """The scales, as they were given."""
        return self._scale

    @property
    def block(self) -> Ints | None:
        """The extents that share a scale, or None if the scale broadcasts."""
        return self._block

    @property
    def shape(self) -> Ints:
        """The shape of the values."""
        return self.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the codes."""
        return self.data.dtype

    @property
    def device(self) -> Device:
        """The device that holds the codes and the scales."""
        return self.data.device

    @property
    def T(self) -> Scaled:  # noqa: N802
        """The view with the axes reversed."""
        return self._permuted(self.data.T, range(self.data.ndim)[::-1])

    @property
    def mT(self) -> Scaled:  # noqa: N802
        """The view with the last two axes swapped."""
        return self._permuted(self.data.mT, [*range(self.data.ndim - 2), -1, -2])

    def dequantize(self, dtype: DTypeLike = "float32", *, stream: StreamLike = None) -> Array:
        """The values, each rounded to float32 and then to ``dtype``, or exact in float64."""
        wanted = check_type("dequantize: dtype", dtype, (*FLOATS, dtypes.FLOAT64))
        factor, chosen = as_factor(self, "dequantize"), self._stream(stream)
        values = _like(factor.data, wanted, chosen)
        for scales, codes, target in factor.pieces(values):
            rescaling.rescale(target, codes, scales, chosen)
        return Array(values)

    def to(self, dtype: DTypeLike, *, stream: StreamLike = None) -> Scaled:
        """The same tensor in the other vendor's type: e4m3fn and e4m3fnuz, or e5m2 and e5m2fnuz.

        To fnuz is exact for finite values. From fnuz, the very smallest lose their last bit.
        """
        codes, scale = (importing.view(each, "Scaled.to") for each in (self._data, self._scale))
        twin, factor = _TWINS[codes.dtype]
        if check_type("Scaled.to: dtype", dtype, (codes.dtype, twin)) is not twin:
            return self
        chosen = self._stream(stream)
        rescaling.rescale(data := _like(codes, twin, chosen), codes, None, chosen, factor)
        if factor == 1:
            return Scaled(data, self._scale, self._block)
        rescaling.rescale(larger := _like(scale, scale.dtype, chosen), scale, None, chosen, 1 / factor)
        return Scaled(data, larger, self._block)

    def _permuted(self, data: Array, axes: Sequence[int]) -> Scaled:
        scales = as_factor(self, "Scaled").scales
        scale = scales.transpose(axes) if scales and self._scale.ndim else self._scale
        return Scaled(data, scale, self._block and [self._block[axis] for axis in axes])

    def _stream(self, stream: StreamLike) -> Queue:
        return current.resolve(stream, self.device, [self._data.internal.memory, self._scale.internal.memory])

    def __repr__(self) -> str:
        return f"Scaled({self.shape}, {self.dtype}, scale {self._scale.shape}, block {self._block}, {self.device})"


class Assembler(NamedTuple):
    """Makes a Scaled of an op's results, which need no checks."""

    block: Ints | None

    def __call__(self, parts: Sequence[Array]) -> Scaled:
        made = Scaled.__new__(Scaled)
        (made._data, made._scale), made._block = parts, self.block
        return made


def _like(array: View, dtype: dtypes.DType, stream: Queue) -> View:
    return views.new(stream, array.shape, dtype, layout.memory_order(array.strides), "an array")


def as_factor(operand: Operand | Scaled | ScaledView, what: str) -> Factor:
    if not isinstance(operand, Scaled | ScaledView):
        return Factor(importing.view(operand, what))
    return ScaledView(importing.view(operand.data, what), importing.view(operand.scale, what), operand.block).factor


def as_scale(what: str, scale: Operand | float) -> View | float:
    """A number stays on the host."""
    if isinstance(symbols.example(scale), numbers.Real):
        return symbols.apply(layout.as_float, scale, what, 4)
    array = importing.view(scale, what)
    check_type(what, array.dtype, [dtypes.FLOAT32])
    return array


def as_block(op: str, block: Sequence[int] | None, shape: Ints) -> Ints | None:
    if block is None:
        return None
    extents = layout.as_ints(block, f"{op}: block")
    if len(extents) != len(shape) or any(extent < 1 and extent != -1 for extent in extents):
        raise ValueError(f"{op}: block is {extents}, but shape {shape} needs {len(shape)} extents, each positive or -1")
    pairs = zip(extents, [size or 1 for size in shape], strict=True)
    return tuple([size if extent == -1 else min(extent, max(size, MAX_EXTENT)) for extent, size in pairs])


def check_scale_shape(op: str, shape: Ints, scale: Ints, block: Ints | None) -> None:
    if block is None:
        if layout.broadcast_strides(scale, scale, shape) is None:
            raise ValueError(f"{op}: scale {scale} does not broadcast to {shape}; for block scales pass block=")
    elif scale != (grid := tuple(map(ceil_div, shape, block))):
        raise ValueError(f"{op}: scale has shape {scale}, but {shape} in blocks of {block} needs {grid}")
