"""Scaled: fp8 or MXFP4 codes, together with the scales that give it its meaning."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes, layout, symbols
from gpurt.dtypes import DTypeLike
from gpurt.layout import Ints, ceil_div
from gpurt.operands import mxfp4, rescaling
from gpurt.operands.checks import FLOATS, Operand, check_type, common_device
from gpurt.operands.factors import Factor
from gpurt.operands.limits import MAX_EXTENT
from gpurt.operands.specs import Spec
from gpurt.runtime import Array, Device, Queue, StreamLike, View, copies, importing, views
from gpurt.runtime.core import current

_SCALE_TYPES = (*FLOATS, dtypes.E8M0)
# The other vendor's type, and the factor that carries the values into it.
_TWINS = {
    dtypes.E4M3FN: (dtypes.E4M3FNUZ, 0.5),
    dtypes.E4M3FNUZ: (dtypes.E4M3FN, 1.0),
    dtypes.E5M2: (dtypes.E5M2FNUZ, 1.0),
    dtypes.E5M2FNUZ: (dtypes.E5M2, 1.0),
}


class ScaledView(NamedTuple):
    """A Scaled as gpurt's own code sees it. Data in uint8 or int8 is MXFP4."""

    data: View
    scale: View
    block: Ints | None

    @property
    def factor(self) -> Factor:
        data, scale, block = self
        if block is not None and data.dtype in mxfp4.CODES:
            return Factor(data.reinterpret(mxfp4.CODES[data.dtype]), scale.reinterpret(dtypes.E8M0), block)
        if block is not None:
            return Factor(data, scale, block)
        added = data.ndim - scale.ndim
        scales = scale.strided((1,) * added + scale.shape, (0,) * added + scale.strides)
        extents = [size or 1 if count == 1 else 1 for size, count in zip(data.shape, scales.shape, strict=True)]
        return Factor(data, scales, tuple(extents))


class ScaledParts(NamedTuple):
    """What gpurt.torch passes in place of a Scaled. It costs a call nothing, since it is checked only when traced.

    For MXFP4 as it is stored, [..., n, k], ``block`` is "mxfp4" to mean [..., k, n], or "mxfp4.mT" for [..., n, k].
    Prepacked data has ``mxfp4.PREPACKED_NAME`` in place of "mxfp4".
    """

    data: Operand
    scale: Operand
    block: Sequence[int] | str | None

    def checked(self, what: str) -> ScaledView:
        data, scale = importing.view(self.data, what), importing.view(self.scale, f"{what}'s scale")
        name = self.block.removesuffix(".mT") if isinstance(self.block, str) else ""
        if name not in mxfp4.BYTE_TYPES:
            return _checked_fp8(what, data, scale, self.block)  # type: ignore[arg-type]
        packed, block = mxfp4.packed_bytes(what, data, scale, mxfp4.BYTE_TYPES[name]), mxfp4.block(scale.ndim)
        if self.block != name:
            return ScaledView(packed, scale, block)
        return ScaledView(packed.mT, scale.mT, (*block[:-2], mxfp4.BLOCK, 1))


class Scaled:
    """A quantized tensor, in which each value is its code times the scale of its block.

    ``data`` holds the codes, in an fp8 type, and is not copied; for MXFP4, use ``Scaled.mxfp4``. ``scale`` is a number,
    or an array on the same device in float32, bfloat16, float16 or float8_e8m0fnu.

    With ``block=None`` the scale broadcasts against the data. Otherwise ``block`` has one extent for each axis, where
    -1 means the whole axis, and ``scale`` has one entry for each block. Blocks at the edges may be partial.

    It raises TypeError for other types, and ValueError if the shapes or the devices do not match.
    """

    __slots__ = ("_block", "_data", "_scale")

    def __init__(self, data: Operand, scale: Operand | float, block: Sequence[int] | None = None) -> None:
        codes, scales = importing.view(data, "Scaled: data"), as_scale("Scaled: scale", scale)
        scales = scales if isinstance(scales, View) else copies.upload_number(scales, codes)
        self._block = _checked_fp8("Scaled", codes, scales, block).block
        self._data = data if isinstance(data, Array) else Array(codes)
        self._scale = scale if isinstance(scale, Array) else Array(scales)

    @staticmethod
    def mxfp4(blocks: Operand, scales: Operand) -> Scaled:
        """Wrap MXFP4 as checkpoints store it, without a copy. The result is [..., n, k]; pass its ``mT`` as weights.

        ``blocks`` is uint8 [..., n, k/2] or [..., n, k/32, 16], and holds e2m1 codes, the low nibble first. ``scales``
        is uint8 or float8_e8m0fnu [..., n, k/32], where s means 2^(s - 127) and 255 means NaN. It raises TypeError for
        other types, and ValueError if the shapes do not match.
        """
        data, scale, block = ScaledParts(blocks, scales, "mxfp4.mT").checked("Scaled.mxfp4")
        return Assembler(block)([Array(data), Array(scale)])

    @property
    def data(self) -> Array:
        """The fp8 codes, or MXFP4's bytes with two codes in each. Bytes that ``prepack`` has reordered are int8."""
        return self._data

    @property
    def scale(self) -> Array:
        """The scales, in the type that they were given in. A number becomes a float32 array with no axes."""
        return self._scale

    @property
    def block(self) -> Ints | None:
        """The extents of the block that shares a scale, or None if the scale broadcasts."""
        return self._block

    @property
    def shape(self) -> Ints:
        """The shape of the values."""
        return self._view.factor.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the codes."""
        return self._view.factor.data.dtype.numpy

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
        """Return the values as an Array in ``dtype``: bfloat16, float16, float32 or float64.

        Each is rounded to float32 and then to ``dtype``, or is exact in float64. Any other type raises TypeError.
        """
        wanted = check_type("dequantize: dtype", dtype, (*FLOATS, dtypes.FLOAT64))
        factor, chosen = as_factor(self, "dequantize"), self._stream(stream)
        return Array(rescaling.dequantized(factor, wanted, chosen, "an array"))

    def prepack(self, *, stream: StreamLike = None) -> Scaled:
        """Return the same values in the layout that this device reads fastest, or this object if it has that layout.

        fp8 gets its scales in float32. MXFP4 becomes contiguous along k, and on Hopper its bits are reordered, so never
        save the result's ``data``. Once this object is dropped, MXFP4 takes no more memory than it did.
        """
        factor, chosen = as_factor(self, "prepack"), self._stream(stream)
        if factor.data.dtype not in dtypes.MXFP4:
            is_ready = self._scale.internal.dtype is dtypes.FLOAT32
            return self if is_ready else Scaled(self._data, self._scale.astype("float32", stream=stream), self._block)
        axis, (data, scale, _) = mxfp4.packed_axis(factor), self._view
        wanted = dtypes.INT8 if mxfp4.prepacks_on(self.device) else data.dtype
        if wanted is not data.dtype or not Spec.of(data).is_chunked(axis):
            data = mxfp4.dense_copy(data, axis, wanted, chosen, "an array")
        if scale.strides[axis] != 1 and factor.varies_along(axis):
            scale = mxfp4.dense_copy(scale, axis, scale.dtype, chosen, "an array")
        return self if (data, scale) == self._view[:2] else Assembler(self._block)([Array(data), Array(scale)])

    def to(self, dtype: DTypeLike, *, stream: StreamLike = None) -> Scaled:
        """Return the same values in the other vendor's fp8 type: e4m3fn and e4m3fnuz, or e5m2 and e5m2fnuz.

        Converting to fnuz is exact for finite values. Converting from it, the very smallest lose their last bit. It
        raises TypeError for MXFP4, and for any ``dtype`` but this one's or its counterpart.
        """
        codes, scale = (importing.view(each, "Scaled.to") for each in (self._data, self._scale))
        twin, factor = _TWINS[check_type("Scaled.to: data", self._view.factor.data.dtype, _TWINS)]
        if check_type("Scaled.to: dtype", dtype, (codes.dtype, twin)) is not twin:
            return self
        chosen = self._stream(stream)
        rescaling.rescale(data := _like(codes, twin, chosen), codes, None, chosen, factor)
        if factor == 1:
            return Scaled(data, self._scale, self._block)
        rescaling.rescale(larger := _like(scale, dtypes.FLOAT32, chosen), scale, None, chosen, 1 / factor)
        return Scaled(data, larger, self._block)

    @property
    def _view(self) -> ScaledView:
        return ScaledView(self._data.internal, self._scale.internal, self._block)

    def _permuted(self, data: Array, axes: Sequence[int]) -> Scaled:
        scales, scale = as_factor(self, "Scaled").scales, self._scale
        if scales and scale.ndim:
            scale = Array(scales.transpose(axes).reinterpret(scale.internal.dtype))
        return Assembler(self._block and tuple([self._block[axis] for axis in axes]))([data, scale])

    def _stream(self, stream: StreamLike) -> Queue:
        return current.resolve(stream, self.device, [self._data.internal.memory, self._scale.internal.memory])

    def __repr__(self) -> str:
        return f"Scaled({self.shape}, {self.dtype}, scale {self._scale.shape}, block {self._block}, {self.device})"


class Assembler(NamedTuple):
    """Makes a Scaled of data and scales that need no checks, such as an op's results."""

    block: Ints | None

    def __call__(self, parts: Sequence[Array]) -> Scaled:
        made = Scaled.__new__(Scaled)
        (made._data, made._scale), made._block = parts, self.block
        return made


def _like(array: View, dtype: dtypes.DType, stream: Queue) -> View:
    return views.new(stream, array.shape, dtype, layout.memory_order(array.strides), "an array")


def _checked_fp8(op: str, codes: View, scales: View, block: Sequence[int] | None) -> ScaledView:
    check_type(f"{op}: data", codes.dtype, dtypes.FP8)
    check_type(f"{op}: scale", scales.dtype, _SCALE_TYPES)
    common_device(op, {"data": codes, "scale": scales})
    check_scale_shape(op, codes.shape, scales.shape, extents := as_block(op, block, codes.shape))
    return ScaledView(codes, scales, extents)


def as_factor(operand: Operand | Scaled | ScaledView | ScaledParts, what: str) -> Factor:
    if isinstance(operand, ScaledParts):
        return operand.checked(what).factor
    if not isinstance(operand, Scaled | ScaledView):
        return Factor(importing.view(operand, what))
    return ScaledView(importing.view(operand.data, what), importing.view(operand.scale, what), operand.block).factor


def as_scale(what: str, scale: Operand | float) -> View | float:
    """A number stays on the host."""
    if isinstance(symbols.example(scale), numbers.Real):
        return layout.as_float(scale, what, 4)
    array = importing.view(scale, what)
    check_type(what, array.dtype, _SCALE_TYPES)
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
