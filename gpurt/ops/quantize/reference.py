"""Quantization in NumPy: the cpu device's implementation, and the op's definition."""

import numpy as np

from gpurt import dtypes
from gpurt.families import host
from gpurt.operands import ScaledView, Values
from gpurt.ops.quantize.problem import QuantizeOperands, QuantizeProblem
from gpurt.runtime import View, copies, host_view


def compute(scales: Values, codes: Values, x: Values, finds_scales: bool) -> None:
    """``scales`` broadcasts against the others."""
    largest = np.float32(dtypes.FP8[dtypes.resolve(codes.dtype)])
    with np.errstate(all="ignore"):
        values = x.astype(np.float32)
        if finds_scales:
            within = tuple(axis for axis, count in enumerate(scales.shape) if count == 1)
            found = np.abs(values).max(within, keepdims=True) / largest
            scales[...] = np.where(found == 0, 1, found)
        copies.assign(codes, np.asarray(np.clip(values / scales, -largest, largest)))


def prepare(problem: QuantizeProblem, operands: QuantizeOperands, out: ScaledView) -> host.Computation:
    scale = host_view(out.scale)
    given = host_view(operands.scale) if isinstance(operands.scale, View) else operands.scale
    pieces = [[host_view(array) for array in piece] for piece in out.factor.pieces(operands.x)]

    def compute_pieces() -> None:
        scale[...] = 1 if given is None else given
        for scales, codes, x in pieces:
            compute(scales, codes, x, given is None)

    return compute_pieces


NUMPY = host.implementation("NumPy, in float32", prepare)
