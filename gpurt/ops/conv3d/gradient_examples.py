"""Gradients of the convolutions in examples.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt.ops.conv3d import examples, gradients
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.example import Example, Examples
from gpurt.ops.specs import Spec
from gpurt.runtime import importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device

Prepare = Callable[[GradientProblem, GradientOperands, Array, type], Callable[[], None]]


def of(prepare: Prepare, of_weights: bool) -> Examples:
    """``prepare`` is the reference's."""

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
            for label, each in examples.EXAMPLES.typical(device).items()
        }

    return Examples(lambda small: list(map(differentiate, examples.EXAMPLES.to_check(small))), typical)
