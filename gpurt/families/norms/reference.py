"""The norms and their gradients in NumPy: the cpu device's implementation, and the ops' definition."""

import math
from typing import Any

import numpy as np

from gpurt.families import host
from gpurt.families.norms.problem import NormOperands, NormProblem
from gpurt.operands import Values
from gpurt.operands.activations import Activation
from gpurt.runtime import View, copies, host_view


class _Normalised:
    """x after the normalisation, the weight and the bias. Every array here has x's shape or broadcasts to it."""

    def __init__(self, problem: NormProblem, x: Values, weight: Values | None, bias: Values | None) -> None:
        self._problem = problem
        self.mean = self.average(x) if problem.groups else np.zeros(())
        self.rstd = 1 / np.sqrt(self.average((x - self.mean) ** 2) + problem.eps)
        self.values = (x - self.mean) * self.rstd
        self.others = tuple(axis for axis in range(x.ndim) if axis != problem.axis)
        self.weight = 1 if weight is None else np.expand_dims(weight, self.others)
        self.z = self.values * self.weight + (0 if bias is None else np.expand_dims(bias, self.others))

    def average(self, values: Values) -> Values:
        """Take the mean of each set of elements that is normalised together."""
        axis, groups = self._problem.axis, self._problem.groups
        if not groups:
            return np.asarray(values.mean(axis, keepdims=True))
        by_channel = values.mean(tuple({*range(1, values.ndim)} - {axis}), keepdims=True)
        by_group = by_channel.reshape(len(values), groups, -1).mean(2)
        return np.repeat(by_group, values.shape[axis] // groups, 1).reshape(by_channel.shape)

    def statistics(self) -> Values:
        if not (groups := self._problem.groups):
            return self.rstd
        return np.stack([each.reshape(len(each), groups, -1)[..., 0] for each in (self.mean, self.rstd)], -1)


def _enlarged(small: Values, shape: tuple[int, ...]) -> Values:
    for axis, (have, want) in enumerate(zip(small.shape, shape, strict=True)):
        small = small if have in (1, want) else np.repeat(small, want // have, axis)
    return small


def forward(problem: NormProblem, x: Values, weight: Any, bias: Any, scale: Any, shift: Any) -> list[Values]:
    """The result and the statistics, in the operands' type."""
    normalised = _Normalised(problem, x, weight, bias)
    z = normalised.z if scale is None else normalised.z * _enlarged(scale, x.shape)
    z = z if shift is None else z + _enlarged(shift, x.shape)
    return [host.activate(problem.activation, z), normalised.statistics()]


def _backward(problem: NormProblem, x: Values, weight: Any, bias: Any, dy: Values) -> list[Values]:
    normalised = _Normalised(problem, x, weight, bias)
    dz = _before_activation(problem.activation, normalised.z, dy)
    g = dz * normalised.weight
    along = normalised.values * normalised.average(g * normalised.values)
    dx = normalised.rstd * (g - along - (normalised.average(g) if problem.groups else 0))
    terms = [each for each, given in ((dz * normalised.values, weight), (dz, bias)) if given is not None]
    return [dx, *(each.sum(normalised.others) for each in terms)]


def _before_activation(activation: Activation, z: Values, dy: Values) -> Values:
    if isinstance(activation, tuple):
        return np.where(z > 0, dy, dy * activation[1])
    if activation in (None, "relu"):
        return np.where(z <= 0, 0, dy) if activation else dy
    linear = 2 * math.sqrt(2 / math.pi) if activation == "gelu" else 1
    cubic = 0.044715 * linear if activation == "gelu" else 0
    gate = 1 / (1 + np.exp(-linear * z - cubic * z**3))
    return np.asarray(dy * gate * (1 + (linear * z + 3 * cubic * z**3) * (1 - gate)))


def _prepare(problem: NormProblem, operands: NormOperands, out: View | tuple[View, ...]) -> host.Computation:
    given = [host_view(each) if each else None for each in operands]
    results = [host_view(each) for each in (out if isinstance(out, tuple) else [out])]

    def compute() -> None:
        wide: list[Any] = [None if each is None else each.astype(np.float64) for each in given]
        x, weight, bias, scale, shift, dy, _ = wide
        with np.errstate(all="ignore"):
            if not x.size:
                found = [np.zeros(())] * len(results)
            elif dy is None:
                found = forward(problem, x, weight, bias, scale, shift)
            else:
                found = _backward(problem, x, weight, bias, dy)
        for result, values in zip(results, found, strict=False):
            copies.assign(result, values)

    return compute


NUMPY = host.implementation("NumPy, in float64", _prepare)
