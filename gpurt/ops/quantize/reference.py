"""Quantization in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.operands import Values, refusal_off_host
from gpurt.ops.quantize.problem import QuantizeOperands, QuantizeProblem
from gpurt.ops.scaled import Scaled
from gpurt.runtime import copies
from gpurt.runtime.exporting import host_view
from gpurt.runtime.streams import Stream

NAME = "numpy"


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


def refusal(problem: QuantizeProblem) -> str | None:
    return refusal_off_host(problem.device)


def default_variants(target: Target) -> list[Variant]:
    return []


class _Runner:
    name, description, workspace_bytes = "", "NumPy, in float32", 0

    def __call__(self, operands: QuantizeOperands, out: Scaled, stream: Stream) -> None:
        scale, given = host_view(out.scale), None if operands.scale is None else host_view(operands.scale)
        pieces = [[host_view(array) for array in piece] for piece in out._factor.pieces(operands.x)]

        def work() -> None:
            scale[...] = 1 if given is None else given
            for scales, codes, x in pieces:
                compute(scales, codes, x, given is None)

        copies.run_on_host(stream, work, list(operands.arrays().values()), [out.data, out.scale])


def runners(problem: QuantizeProblem) -> Iterator[_Runner]:
    yield _Runner()
