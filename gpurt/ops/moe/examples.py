"""Layers that reach each activation and each kernel."""

from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.examples import Example, Examples, normal, tolerance
from gpurt.dtypes import DType
from gpurt.operands import FLOATS, FactorSpec, Spec, Values
from gpurt.ops.moe.problem import MoeProblem, describe
from gpurt.ops.moe.reference import HostLayer
from gpurt.runtime import Device

_EXPERTS, _CHOICES = 6, 2
_ROUNDINGS = 4  # before and after the activation, of each expert's result, and of their sum


def _example(label: str, dtype: DType, activation: str, tokens: int, size: int, width: int) -> Example:
    def weights(inputs: int, outputs: int) -> Values:
        return np.asarray(normal(dtypes.FLOAT32, _EXPERTS, outputs, inputs) / inputs**0.5, dtype.numpy).mT

    arrays: dict[str, Any] = {
        "x": normal(dtype, tokens, size),
        "w_up": weights(size, 2 * width),
        "w_down": weights(width, size),
        "expert_ids": np.random.default_rng(0).integers(0, _EXPERTS + 1, (tokens, _CHOICES)),
        "weights": normal(dtype, tokens, _CHOICES),
    }
    if activation == "gpt_oss":
        arrays |= {"bias_up": normal(dtype, _EXPERTS, 2 * width), "bias_down": normal(dtype, _EXPERTS, size)}
    expected = np.empty((tokens, size))
    HostLayer(describe(**arrays, activation=activation)[1], activation, np.float64).forward(expected)
    flops, label = 6 * tokens * _CHOICES * size * width, f"{label}, {activation}, {dtype}"
    return Example(label, arrays, expected, _ROUNDINGS * tolerance(dtype), flops, {"activation": activation})


def _to_check(small: bool) -> list[Example]:
    scale = 1 if small else 12
    return [
        _example("prefill", dtypes.BFLOAT16, "swiglu", 100 * scale, 72 * scale, 72 * scale),
        _example("decode", dtypes.FLOAT16, "gpt_oss", 5, 72 * scale, 72 * scale),
    ]


def _typical(device: Device) -> dict[str, MoeProblem]:
    def problem(dtype: DType, side: int = 4096) -> MoeProblem:
        shapes = (side, side), (8, side, 2 * side), (8, side, side)
        x, w_up, w_down = (FactorSpec(Spec.dense(shape, dtype)) for shape in shapes)
        ids, weights = (Spec.dense((side, _CHOICES), each) for each in (dtypes.INT64, dtype))
        return MoeProblem(device, x, w_up, w_down, ids, weights, None, None, "swiglu", dtype)

    return {dtype.name: problem(dtype) for dtype in FLOATS}


EXAMPLES = Examples(_to_check, _typical)
