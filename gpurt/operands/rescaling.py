"""Multiplies an array by its scales, through kernels_src/fp8/rescale.cu."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.operands.checks import Values
from gpurt.operands.factors import Factor
from gpurt.runtime import Queue, View, copies, elementwise, host_view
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
    return elementwise.specialisations(_variant(dtypes.BFLOAT16, dtypes.E4M3FN, True, "rounded"), 2)  # dequantize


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


def host_reader(factor: Factor, dtype: np.dtype[Any]) -> Callable[..., Values]:
    """A function that gives the factor's values as they are when it is called, or those at one index."""
    data, scales = host_view(factor.data), None if factor.scales is None else host_view(factor.scales)

    def read(*index: int) -> Values:
        values = np.asarray(data[index]).astype(dtype, copy=False)
        if scales is None or not values.size:
            return values
        mine = np.asarray(scales[tuple(map(int.__floordiv__, index, factor.extents))])
        axes = zip(values.shape, mine.shape, factor.extents[len(index) :], strict=True)
        blocks = [np.arange(size if count > 1 else 1) // extent for size, count, extent in axes]
        return np.asarray(values * mine[np.ix_(*blocks)])

    return read
