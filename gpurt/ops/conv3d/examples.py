"""Convolutions that reach each kernel and each kind of edge, and their gradients."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.examples import Example, Examples, normal, tolerance
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.operands import FLOATS, Spec
from gpurt.ops.conv3d import geometry, gradients, reference
from gpurt.ops.conv3d.gradients import GradientProblem
from gpurt.ops.conv3d.problem import ConvProblem, Settings, describe
from gpurt.runtime import Device, importing


def _example(label: str, dtype: DType, x: Ints, w: Ints, **options: Any) -> Example:
    arrays: dict[str, Any] = {"x": normal(dtype, *x), "w": normal(dtype, *w), "bias": normal(dtype, w[0])}
    problem, operands = describe(**arrays, **options)
    expected = np.empty(problem.output.shape)
    reference.prepare(problem, operands, importing.view(expected, "expected"), np.float64)()
    flops = 2 * expected.size * math.prod(w[1:])
    return Example(f"{label}, {dtype}", arrays, expected, tolerance(dtype), flops, options)


def _to_check(small: bool) -> list[Example]:
    side, video = 6 if small else 48, {"padding": [(2, 0), 1, 1], "padding_mode": "replicate", "activation": "silu"}
    stem = {"stride": (1, 2, 2), "padding": 2, "layout": "NCDHW"}
    return [
        _example("video", dtypes.BFLOAT16, (1, 4, side, side, 32), (96, 3, 3, 3, 32), **video),
        _example("NCDHW stem", dtypes.FLOAT16, (2, 3, 4, side, side), (24, 3, 3, 5, 5), **stem),
    ]


def _typical(device: Device) -> dict[str, ConvProblem]:
    def problem(dtype: DType) -> ConvProblem:
        x, w = Spec.dense((1, 64, 64, 64, 128), dtype), Spec.dense((128, 3, 3, 3, 128), dtype)
        axes = geometry.resolve(x.shape[1:4], w.shape[1:4], 1, 1, 1)
        return ConvProblem(device, x, w, None, None, axes, Settings(1, 1, 1, 1, "zeros", "NDHWC", None, "highest"))

    return {dtype.name: problem(dtype) for dtype in FLOATS}


EXAMPLES = Examples(_to_check, _typical)


def of_gradient(prepare: Callable[..., Callable[[], None]], of_weights: bool) -> Examples:
    """The same convolutions, for a gradient. ``prepare`` is that of its NumPy implementation."""

    def differentiate(forward: Example) -> Example:
        x, w = (np.asarray(forward.arrays[name]) for name in "xw")
        arrays: dict[str, Any] = {"dy": forward.expected.astype(x.dtype), **({"x": x} if of_weights else {"w": w})}
        options = {name: value for name, value in forward.options.items() if name != "activation"}
        options |= {"w_shape": w.shape} if of_weights else {"x_shape": x.shape}
        problem, operands = (gradients.describe_weight if of_weights else gradients.describe_data)(**arrays, **options)
        expected = np.empty(problem.output.shape)
        prepare(problem, operands, importing.view(expected, "expected"), np.float64)()
        return forward._replace(arrays=arrays, expected=expected, options=options)

    def typical(device: Device) -> dict[str, GradientProblem]:
        return {
            label: GradientProblem(each, Spec.dense(each.output.shape, each.dtype), None, of_weights, each.dtype)
            for label, each in _typical(device).items()
        }

    return Examples(lambda small: list(map(differentiate, _to_check(small))), typical)
