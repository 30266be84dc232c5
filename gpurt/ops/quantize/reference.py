"""Quantization in NumPy: the cpu device's implementation, and the op's definition."""

import functools

import numpy as np

from gpurt import dtypes
from gpurt.families import host
from gpurt.operands import ScaledView, Values, mxfp4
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


@np.errstate(all="ignore")
def _compute_mxfp4(packed: Values, scales: Values, x: Values) -> None:
    """Quantize to MXFP4, as kernels_src/mxfp4/quantize.cu does."""
    blocks = x.astype(np.float32).reshape(*scales.shape, mxfp4.BLOCK)
    exponents = (np.abs(blocks).view(np.uint32).max(-1, keepdims=True) >> 23).astype(np.int32)
    is_finite, biased = exponents < 255, np.maximum(exponents - 2, 0)
    quotients = np.clip(np.ldexp(blocks, 127 - biased), -max(mxfp4.MAGNITUDES), max(mxfp4.MAGNITUDES))
    codes = np.where(is_finite, quotients, 0).astype(dtypes.FP4.numpy).view(np.uint8).reshape(x.shape)
    packed[...], scales[...] = codes[..., ::2] | codes[..., 1::2] << 4, np.where(is_finite, biased, 255)[..., 0]


def prepare(problem: QuantizeProblem, operands: QuantizeOperands, out: ScaledView) -> host.Computation:
    if problem.dtype is dtypes.FP4:
        return functools.partial(_compute_mxfp4, *map(host_view, (out.data, out.scale, operands.x)))
    scale = host_view(out.scale)
    given = host_view(operands.scale) if isinstance(operands.scale, View) else operands.scale
    pieces = [[host_view(array) for array in piece] for piece in out.factor.pieces(operands.x)]

    def compute_pieces() -> None:
        scale[...] = 1 if given is None else given
        for scales, codes, x in pieces:
            compute(scales, codes, x, given is None)

    return compute_pieces


NUMPY = host.implementation("NumPy, in float32", prepare)
