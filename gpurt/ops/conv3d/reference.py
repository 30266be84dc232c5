"""conv3d and its gradients in NumPy: the cpu device's implementation, and the ops' definitions."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from gpurt.families import host
from gpurt.layout import Ints
from gpurt.operands import Values
from gpurt.ops.conv3d.geometry import Axis, Geometry
from gpurt.ops.conv3d.gradient_problem import GradientProblem
from gpurt.ops.conv3d.problem import ConvProblem
from gpurt.runtime import View, copies, host_view

_Arrays: TypeAlias = dict[str, Values]  # the operands by name, with their channels last

_NUMPY_MODES: dict[str, Any] = {"zeros": "constant", "replicate": "edge", "reflect": "reflect"}


def prepare(problem: Any, operands: Any, out: View, acc: type = np.float32) -> host.Computation:
    """For any of the three ops, a function that computes ``out`` from the operands' values at the time."""
    compute = _forward
    if isinstance(problem, GradientProblem):
        problem, compute = problem.forward, _weight_gradient if problem.of_weights else _data_gradient
    given = operands.arrays()
    arrays = {name: host_view(each if name == "bias" else problem.view(each)) for name, each in given.items()}
    target = host_view(problem.view(out))
    return np.errstate(all="ignore")(lambda: compute(problem, arrays, target, acc))


def _forward(problem: ConvProblem, arrays: _Arrays, out: Values, acc: type) -> None:
    for sample, x in enumerate(arrays["x"]):
        for axis, factor in enumerate(problem.settings.upsample):
            x = x.repeat(factor, axis) if factor > 1 else x
        if "history" in arrays:
            x = np.concatenate([arrays["history"][sample], x])
        total = _convolve(problem, x.astype(acc), arrays["w"].astype(acc))
        if "bias" in arrays:
            total = total + arrays["bias"].astype(acc)
        if "residual" in arrays:
            total = total + arrays["residual"][sample].astype(acc)
        copies.assign(out[sample], host.activate(problem.settings.activation, total))


def _data_gradient(problem: ConvProblem, arrays: _Arrays, out: Values, acc: type) -> None:
    for sample, dy in enumerate(arrays["dy"]):
        total = _scatter(problem, dy.astype(acc), arrays["w"].astype(acc))
        copies.assign(out[sample], total + arrays["bias"].astype(acc) if "bias" in arrays else total)


def _weight_gradient(problem: ConvProblem, arrays: _Arrays, out: Values, acc: type) -> None:
    pixels, groups, channels = math.prod(problem.pixels[1:]), problem.settings.groups, problem.group_channels
    total: Values = np.zeros(out.shape, acc)
    for x, dy in zip(arrays["x"], arrays["dy"], strict=True):
        padded = _pad(problem, x.astype(acc))
        columns = dy.astype(acc).reshape(pixels, groups, problem.group_filters).transpose(1, 2, 0)
        for (z, y, across), window in _windows(problem.geometry):
            rows = padded[window].reshape(pixels, groups, channels).swapaxes(0, 1)
            total[:, z, y, across] += (columns @ rows).reshape(len(total), channels)
    copies.assign(out, total)


def _pad(problem: ConvProblem, sample: Values) -> Values:
    for index, axis in enumerate(problem.geometry):
        padding = [(axis.before, axis.after) if other == index else (0, 0) for other in range(4)]
        if axis.before or axis.after:
            sample = np.pad(sample, padding, _NUMPY_MODES[axis.mode if sample.size else "zeros"])
    return sample


def _windows(axes: Geometry) -> Iterator[tuple[Ints, tuple[slice, ...]]]:
    """Each tap, and the pixels of a padded sample that it reads."""

    def read(tap: int, axis: Axis) -> slice:
        return slice(tap * axis.dilation, tap * axis.dilation + axis.outputs * axis.stride, axis.stride)

    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        yield tap, tuple(map(read, tap, axes))


def _convolve(problem: ConvProblem, x: Values, w: Values) -> Values:
    """One sample, as a product for each tap."""
    groups, channels, padded = problem.settings.groups, problem.group_channels, _pad(problem, x)
    total = np.zeros((groups, math.prod(problem.pixels[1:]), len(w) // groups), x.dtype)
    for (z, y, across), window in _windows(problem.geometry):
        rows = padded[window].reshape(total.shape[1], groups, channels)
        total += rows.swapaxes(0, 1) @ w[:, z, y, across].reshape(groups, total.shape[2], channels).mT
    return total.swapaxes(0, 1).reshape(*problem.pixels[1:], len(w))


def _scatter(problem: ConvProblem, dy: Values, w: Values) -> Values:
    """One sample: each tap adds a product to the padded input."""
    groups, axes = problem.settings.groups, problem.geometry
    padded = np.zeros((*(axis.before + axis.size + axis.after for axis in axes), groups * w.shape[4]), dy.dtype)
    rows = dy.reshape(math.prod(dy.shape[:3]), groups, len(w) // groups).swapaxes(0, 1)
    for (z, y, across), window in _windows(axes):
        product = rows @ w[:, z, y, across].reshape(groups, len(w) // groups, w.shape[4])
        padded[window] += product.swapaxes(0, 1).reshape(padded[window].shape)
    for index, axis in enumerate(axes):
        before, inside, after = np.split(np.moveaxis(padded, index, 0), [axis.before, axis.before + axis.size])
        if axis.mode == "replicate":
            inside[0] += before.sum(0)
            inside[-1] += after.sum(0)
        elif axis.mode == "reflect":
            inside[1 : 1 + axis.before] += before[::-1]
            inside[::-1][1 : 1 + axis.after] += after
        padded = np.moveaxis(inside, 0, index)
    return padded


NUMPY = host.implementation("one NumPy product in float32 for each sample and tap", prepare)
