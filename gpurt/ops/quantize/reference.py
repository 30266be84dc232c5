"""Quantization in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpurt import dtypes
from gpurt.ops import on_host
from gpurt.ops.on_host import Computation
from gpurt.ops.operands import Values
from gpurt.ops.quantize.problem import QuantizeOperands, QuantizeProblem
from gpurt.ops.scaled import Scaled
from gpurt.runtime import copies
from gpurt.runtime.exporting import host_view

NAME = on_host.NAME
refusal = on_host.refusal
default_variants = on_host.default_variants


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


def _prepare(operands: QuantizeOperands, out: Scaled) -> Computation:
    scale = host_view(out.scale)
    given = None if operands.scale is None else host_view(operands.scale)
    pieces = [[host_view(array) for array in piece] for piece in out._factor.pieces(operands.x)]

    def compute_pieces() -> None:
        scale[...] = 1 if given is None else given
        for scales, codes, x in pieces:
            compute(scales, codes, x, given is None)

    return compute_pieces


def runners(problem: QuantizeProblem) -> Iterator[on_host.Runner[QuantizeOperands]]:
    yield on_host.Runner("NumPy, in float32", _prepare)
