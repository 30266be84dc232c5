"""Convolutions that reach each kernel and each kind of edge."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.ops.conv3d import geometry, reference
from gpurt.ops.conv3d.problem import ConvProblem, Settings, describe
from gpurt.ops.example import Example, Examples, normal, tolerance
from gpurt.ops.operands import FLOATS
from gpurt.ops.specs import Spec
from gpurt.runtime import importing
from gpurt.runtime.devices import Device


def _example(label: str, dtype: DType, x: Ints, w: Ints, **options: Any) -> Example:
    arrays: dict[str, Any] = {"x": normal(dtype, *x), "w": normal(dtype, *w), "bias": normal(dtype, w[0])}
    problem, operands = describe(**arrays, **options)
    expected = np.empty(problem.output.shape)
    reference.prepare(problem, operands, importing.view(expected, "expected"), np.float64)()
    return Example(
        f"{label}, {dtype}", arrays, expected, tolerance(dtype), 2 * expected.size * math.prod(w[1:]), options
    )


def _to_check(small: bool) -> list[Example]:
    side, video = 6 if small else 48, {"padding": [(2, 0), 1, 1], "padding_mode": "replicate", "activation": "silu"}
    return [
        _example("video", dtypes.BFLOAT16, (1, 4, side, side, 32), (96, 3, 3, 3, 32), **video),
        _example(
            "NCDHW stem",
            dtypes.FLOAT16,
            (2, 3, 4, side, side),
            (24, 3, 3, 5, 5),
            stride=(1, 2, 2),
            padding=2,
            layout="NCDHW",
        ),
    ]


def _typical(device: Device) -> dict[str, ConvProblem]:
    def problem(dtype: DType) -> ConvProblem:
        x, w = Spec.dense((1, 64, 64, 64, 128), dtype), Spec.dense((128, 3, 3, 3, 128), dtype)
        axes = geometry.resolve(x.shape[1:4], w.shape[1:4], 1, 1, 1)
        return ConvProblem(device, x, w, None, None, axes, Settings(1, 1, 1, 1, "zeros", "NDHWC", None, "highest"))

    return {dtype.name: problem(dtype) for dtype in FLOATS}


EXAMPLES = Examples(_to_check, _typical)
