"""Multiplies codes by their scales, on the host or through kernels_src/fp8/rescale.cu."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.operands import mxfp4
from gpurt.operands.checks import Values
from gpurt.operands.factors import Factor
from gpurt.runtime import Queue, View, copies, elementwise, host_view, views
from gpurt.runtime.arrays.elementwise import Shape, Strided

Part: TypeAlias = Literal["rounded", "finite", "remainder"]


class RescaleArguments(NamedTuple):
    shape: Shape
    out: Strided
    x: Strided
    scale: Strided
    factor: float


def _product_type(to: DType) -> DType:
    return to if to is dtypes.FLOAT64 else dtypes.FLOAT32


def _variant(to: DType, source: DType, has_scale: bool, part: Part) -> Variant:
    types = {"to": to, "source": source, "product": _product_type(to)}
    return Variant("fp8/rescale.cu", "rescale", RescaleArguments).also(**types, has_scale=has_scale, part=part)


def default_variants() -> list[Variant]:
    fp8, fp4 = _variant(dtypes.BFLOAT16, dtypes.E4M3FN, True, "rounded"), mxfp4.dequantize_variant(dtypes.BFLOAT16)
    prepack = elementwise.specialisations(mxfp4.reorder_variant(prepacks=True), 1)[-1]
    return [*elementwise.specialisations(fp8, 2), elementwise.specialise(fp4, 4), prepack]


def launch(out: View, x: View, scales: View | None, stream: Queue, factor: float = 1, part: Part = "rounded") -> None:
    elementwise.launch(stream, _variant(out.dtype, x.dtype, scales is not None, part), [out, x, scales], factor)


def rescale(out: View, x: View, scales: View | None, stream: Queue, factor: float = 1) -> None:
    """out = x * scales * factor. On the host it needs no compiler."""
    if not stream.runs_python:
        launch(out, x, scales, stream, factor)
        return
    target, values, by = host_view(out), host_view(x), np.float32(1) if scales is None else host_view(scales)

    def compute() -> None:
        with np.errstate(all="ignore"):
            copies.assign(target, values.astype(_product_type(out.dtype).numpy) * by * factor)

    copies.run_on_host(stream, compute, [x] if scales is None else [x, scales], [out])


def dequantize(out: View, factor: Factor, stream: Queue) -> None:
    """For MXFP4, ``out`` must be laid out as ``dequantized`` does it."""
    if factor.data.dtype not in dtypes.MXFP4:
        for scales, codes, target in factor.with_float32_scales(stream).pieces(out):
            rescale(target, codes, scales, stream)
    elif stream.runs_python:
        assert factor.scales is not None
        into, read = host_view(out), np.errstate(all="ignore")(host_reader(factor, _product_type(out.dtype).numpy))
        copies.run_on_host(stream, lambda: copies.assign(into, read()), [factor.data, factor.scales], [out])
    else:
        mxfp4.launch_dequantize(out, factor, stream)


def dequantized(factor: Factor, dtype: DType, stream: Queue, purpose: str = "scratch") -> View:
    """The values in the codes' memory order, except that MXFP4's packed axis is always the fastest."""
    order = layout.memory_order(factor.data.strides)
    if factor.data.dtype in dtypes.MXFP4:
        order = sorted(order, key=mxfp4.packed_axis(factor).__eq__)
    dequantize(values := views.new(stream, factor.shape, dtype, order, purpose), factor, stream)
    return values


def readable(name: str, factor: Factor, product_type: DType, stream: Queue) -> Factor:
    """The factor for a product that reads neither MXFP4 nor scales other than float32."""
    if factor.data.dtype not in dtypes.MXFP4:
        return factor.with_float32_scales(stream)
    dtype = product_type if product_type is dtypes.BFLOAT16 else dtypes.FLOAT32
    stream.note(f"{name} is dequantized to {dtype}")
    return Factor(dequantized(factor, dtype, stream))


def host_reader(factor: Factor, dtype: np.dtype[Any]) -> Callable[..., Values]:
    """A function that gives the factor's values as they are when it is called, or those at one index."""
    is_packed = factor.data.dtype in dtypes.MXFP4
    data = host_view(factor.data.reinterpret(dtypes.UINT8) if is_packed else factor.data)
    scales = None if factor.scales is None else host_view(factor.scales)

    def read(*index: int) -> Values:
        codes = np.asarray(data[index])
        codes = mxfp4.unpack(codes, factor.data.dtype, mxfp4.packed_axis(factor) - len(index)) if is_packed else codes
        values = codes.astype(dtype, copy=False)
        if scales is None or not values.size:
            return values
        mine = np.asarray(scales[tuple(map(int.__floordiv__, index, factor.extents))], np.float32)
        axes = zip(values.shape, mine.shape, factor.extents[len(index) :], strict=True)
        blocks = [np.arange(size if count > 1 else 1) // extent for size, count, extent in axes]
        return np.asarray(values * mine[np.ix_(*blocks)])

    return read
