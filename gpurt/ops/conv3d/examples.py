"""Convolutions that reach each kernel and each kind of edge, and their gradients."""

import math
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.examples import Example, Examples, normal, tolerance
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.operands import FLOATS, Spec, Values
from gpurt.ops.conv3d import gradient_problem, problem, reference
from gpurt.ops.conv3d.gradient_problem import GradientProblem
from gpurt.ops.conv3d.problem import ConvProblem, Settings, checked
from gpurt.runtime import Device, importing


def _solve(described: Any, operands: Any) -> Values:
    expected = np.empty(described.output.shape)
    reference.prepare(described, operands, importing.view(expected, "expected"), np.float64)()
    return expected


def _example(label: str, dtype: DType, x: Ints, w: Ints, history: Ints | None = None, /, **options: Any) -> Example:
    arrays: dict[str, Any] = {"x": normal(dtype, *x), "w": normal(dtype, *w), "bias": normal(dtype, w[0])}
    arrays |= {"history": normal(dtype, *history)} if history else {}
    expected = _solve(*problem.describe(**arrays, **options))
    flops, roundings = 2 * expected.size * math.prod(w[1:]), 2 if "upsample" in options else 1
    return Example(f"{label}, {dtype}", arrays, expected, roundings * tolerance(dtype), flops, options)


def _with_gradients(small: bool) -> list[Example]:
    side, video = 6 if small else 48, {"padding": [(2, 0), 1, 1], "padding_mode": "replicate", "activation": "silu"}
    stem = {"stride": (1, 2, 2), "padding": 2, "layout": "NCDHW"}
    mixed = {"padding": [(2, 0), 1, (2, 1)], "padding_mode": ("replicate", "zeros", "reflect")}
    return [
        _example("video", dtypes.BFLOAT16, (1, 4, side, side, 32), (96, 3, 3, 3, 32), **video),
        _example("NCDHW stem", dtypes.FLOAT16, (2, 3, 4, side, side), (24, 3, 3, 5, 5), **stem),
        _example("reflection", dtypes.BFLOAT16, (1, 3, side, side, 16), (16, 3, 3, 3, 16), **mixed),
    ]


def _to_check(small: bool) -> list[Example]:
    side, causal = 4 if small else 24, {"padding": (0, 1, 1), "activation": "leaky_relu"}
    x, w, history = (1, 3, side, side, 16), (16, 3, 3, 3, 16), (1, 2, 2 * side, 2 * side, 16)
    return [
        *_with_gradients(small),
        _example("folded upsample", dtypes.BFLOAT16, x, w, upsample=(1, 2, 2), **causal),
        _example("history and upsample", dtypes.BFLOAT16, x, w, history, upsample=2, **causal),
    ]


def _typical(device: Device) -> dict[str, ConvProblem]:
    x, w, given = (1, 64, 64, 64, 128), (128, 3, 3, 3, 128), Settings(padding=1)
    return {each.name: checked(device, given, Spec.dense(x, each), Spec.dense(w, each), None, None) for each in FLOATS}


EXAMPLES = Examples(_to_check, _typical)


def of_gradient(of_weights: bool) -> Examples:
    """The same convolutions for a gradient, less those with options that it lacks."""

    def differentiate(forward: Example) -> Example:
        x, w = (np.asarray(forward.arrays[name]) for name in "xw")
        arrays: dict[str, Any] = {"dy": forward.expected.astype(x.dtype), **({"x": x} if of_weights else {"w": w})}
        options = {name: value for name, value in forward.options.items() if name != "activation"}
        options |= {"w_shape": w.shape} if of_weights else {"x_shape": x.shape}
        describe = gradient_problem.describe_weight if of_weights else gradient_problem.describe_data
        expected = _solve(*describe(**arrays, **options))
        return forward._replace(arrays=arrays, expected=expected, options=options)

    def typical(device: Device) -> dict[str, GradientProblem]:
        return {
            label: GradientProblem(each, Spec.dense(each.output.shape, each.dtype), None, of_weights, each.dtype)
            for label, each in _typical(device).items()
        }

    return Examples(lambda small: list(map(differentiate, _with_gradients(small))), typical)
