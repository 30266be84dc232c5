"""Scaled: fp8 data together with the scales that give it its meaning."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpurt import dtypes, layout
from gpurt.dtypes import DTypeLike
from gpurt.layout import Ints, ceil_div
from gpurt.ops import rescaling
from gpurt.ops.factors import Factor
from gpurt.ops.operands import FLOATS, MAX_EXTENT, Operand, check_type, common_device
from gpurt.runtime import arrays, copies, importing, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device
from gpurt.runtime.streams import StreamLike

# The other vendor's type, and the factor that carries the values into it.
_TWINS = {
    dtypes.E4M3FN: (dtypes.E4M3FNUZ, 0.5),
    dtypes.E4M3FNUZ: (dtypes.E4M3FN, 1.0),
    dtypes.E5M2: (dtypes.E5M2FNUZ, 1.0),
    dtypes.E5M2FNUZ: (dtypes.E5M2, 1.0),
}


class Scaled:
    """fp8 ``data`` and float32 ``scale``: each value is its code times the scale of its block.

    With ``block=None`` the scale broadcasts against the data. Otherwise ``block`` has one extent for each
    axis, -1 meaning the whole of it, and ``scale`` has one entry for each block. Edge blocks may be partial.
    """

    __slots__ = ("_block", "_factor", "_scale")

    def __init__(self, data: Operand, scale: Operand | float, block: Sequence[int] | None = None) -> None:
        data = importing.view(data, "Scaled: data")
        check_type("Scaled: data", data._type, dtypes.FP8)
        self._scale = as_scale("Scaled: scale", scale, data)
        common_device("Scaled", {"data": data, "scale": self._scale})
        self._block = as_block("Scaled", block, data.shape)
        check_scale_shape("Scaled", data.shape, self._scale.shape, self._block)
        self._factor = _with_scale(data, self._scale, self._block)

    @classmethod
    def _unchecked(cls, data: Array, scale: Array, block: Ints | None) -> Scaled:
        made = cls.__new__(cls)
        made._scale, made._block, made._factor = scale, block, _with_scale(data, scale, block)
        return made

    @property
    def data(self) -> Array:
        return self._factor.data

    @property
    def scale(self) -> Array:
        return self._scale

    @property
    def block(self) -> Ints | None:
        return self._block

    @property
    def shape(self) -> Ints:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def device(self) -> Device:
        return self.data.device

    @property
    def T(self) -> Scaled:  # noqa: N802
        return self._permuted(self.data.T, range(self.data.ndim)[::-1])

    @property
    def mT(self) -> Scaled:  # noqa: N802
        """The view with the last two axes swapped."""
        return self._permuted(self.data.mT, [*range(self.data.ndim - 2), -1, -2])

    def dequantize(self, dtype: DTypeLike = "float32", *, stream: StreamLike = None) -> Array:
        """The values, each rounded to float32 and then to ``dtype``, or exact in float64."""
        wanted = check_type("dequantize: dtype", dtype, (*FLOATS, dtypes.FLOAT64))
        chosen = self._stream(stream)
        values = arrays.new(chosen, self.shape, wanted, layout.memory_order(self.data.strides))
        for scales, codes, target in self._factor.pieces(values):
            rescaling.rescale(target, codes, scales, chosen)
        return values

    def to(self, dtype: DTypeLike, *, stream: StreamLike = None) -> Scaled:
        """The same tensor in the other vendor's type: e4m3fn and e4m3fnuz, or e5m2 and e5m2fnuz.

        To fnuz is exact for finite values. From fnuz, the very smallest lose their last bit.
        """
        twin, factor = _TWINS[self.data._type]
        if check_type("Scaled.to: dtype", dtype, (self.data._type, twin)) is not twin:
            return self
        chosen, scale = self._stream(stream), self._scale
        data = arrays.new(chosen, self.shape, twin, layout.memory_order(self.data.strides))
        rescaling.rescale(data, self.data, None, chosen, factor)
        if factor != 1:
            scale = arrays.new(chosen, scale.shape, scale._type, layout.memory_order(scale.strides))
            rescaling.rescale(scale, self._scale, None, chosen, 1 / factor)
        return Scaled(data, scale, self._block)

    def _permuted(self, data: Array, axes: Sequence[int]) -> Scaled:
        assert self._factor.scales is not None
        scale = self._factor.scales.transpose(axes) if self._scale.ndim else self._scale
        return Scaled(data, scale, self._block and [self._block[axis] for axis in axes])

    def _stream(self, stream: StreamLike) -> streams.Stream:
        return streams.resolve(stream, self.device, [self.data._buffer, self._scale._buffer])

    def __repr__(self) -> str:
        return f"Scaled({self.shape}, {self.data._type}, scale {self._scale.shape}, block {self._block}, {self.device})"


def as_factor(operand: Operand | Scaled, what: str) -> Factor:
    if not isinstance(operand, Scaled):
        return Factor(importing.view(operand, what))
    for array in (operand.data, operand.scale):
        array._buffer._check_open()
    return operand._factor


def as_scale(what: str, scale: Operand | float, beside: Array) -> Array:
    """A number goes to the device of ``beside``."""
    if isinstance(scale, numbers.Real):
        return copies.upload_number(layout.as_float(scale, what, itemsize=4), beside.device)
    array = importing.view(scale, what)
    check_type(what, array._type, [dtypes.FLOAT32])
    return array


def as_block(op: str, block: Sequence[int] | None, shape: Ints) -> Ints | None:
    if block is None:
        return None
    extents = layout.as_ints(block, f"{op}: block")
    if len(extents) != len(shape) or any(extent < 1 and extent != -1 for extent in extents):
        raise ValueError(f"{op}: block is {extents}, but shape {shape} needs {len(shape)} extents, each positive or -1")
    whole = [max(size, 1) for size in shape]
    return tuple(
        [
            size if extent == -1 else min(extent, max(size, MAX_EXTENT))
            for extent, size in zip(extents, whole, strict=True)
        ]
    )


def grid_of(shape: Ints, block: Ints) -> Ints:
    return tuple(map(ceil_div, shape, block))


def check_scale_shape(op: str, shape: Ints, scale: Ints, block: Ints | None) -> None:
    if block is None:
        if layout.broadcast_strides(scale, scale, shape) is None:
            raise ValueError(f"{op}: scale {scale} does not broadcast to {shape}; for block scales pass block=")
    elif scale != (grid := grid_of(shape, block)):
        raise ValueError(f"{op}: scale has shape {scale}, but {shape} in blocks of {block} needs {grid}")


def _with_scale(data: Array, scale: Array, block: Ints | None) -> Factor:
    if block is not None:
        return Factor(data, scale, block)
    added = len(data.shape) - len(scale.shape)
    scales = scale._view((1,) * added + scale.shape, (0,) * added + scale.strides)
    extents = [size or 1 if count == 1 else 1 for size, count in zip(data.shape, scales.shape, strict=True)]
    return Factor(data, scales, tuple(extents))
