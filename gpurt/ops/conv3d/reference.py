"""conv3d in NumPy: the cpu device's implementation, and the op's definition."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from gpurt.families import host
from gpurt.families.host import Computation
from gpurt.layout import Ints
from gpurt.operands import Values
from gpurt.ops.conv3d.geometry import Axis, Geometry
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.runtime import View, copies, host_view

DESCRIPTION = "one NumPy product in float32 for each sample and tap"  # of the gradients too


def prepare(problem: ConvProblem, operands: ConvOperands, out: View, acc: type = np.float32) -> Computation:
    """A function that computes ``out`` from the operands' values at the time."""
    x, w, target = (host_view(problem.view(each)) for each in (operands.x, operands.w, out))
    bias = None if operands.bias is None else host_view(operands.bias)
    residual = None if operands.residual is None else host_view(problem.view(operands.residual))

    @np.errstate(all="ignore")
    def compute() -> None:
        for sample in range(len(x)):
            total = _convolve(problem, x[sample].astype(acc), w.astype(acc))
            if bias is not None:
                total = total + bias.astype(acc)
            if residual is not None:
                total = total + residual[sample].astype(acc)
            copies.assign(target[sample], host.activate(problem.settings.activation, total))

    return compute


def pad(problem: ConvProblem, sample: Values) -> Values:
    padding = [*((axis.before, axis.after) for axis in problem.geometry), (0, 0)]
    return np.pad(sample, padding, "edge") if problem.replicates and sample.size else np.pad(sample, padding)


def windows(axes: Geometry) -> Iterator[tuple[Ints, tuple[slice, ...]]]:
    """Each tap, and the pixels of a padded sample that it reads."""

    def read(tap: int, axis: Axis) -> slice:
        return slice(tap * axis.dilation, tap * axis.dilation + axis.outputs * axis.stride, axis.stride)

    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        yield tap, tuple(map(read, tap, axes))


def _convolve(problem: ConvProblem, x: Values, w: Values) -> Values:
    """One sample, as a product for each tap."""
    groups, channels, padded = problem.settings.groups, problem.group_channels, pad(problem, x)
    total = np.zeros((groups, math.prod(problem.pixels[1:]), len(w) // groups), x.dtype)
    for (z, y, across), window in windows(problem.geometry):
        rows = padded[window].reshape(total.shape[1], groups, channels)
        total += rows.swapaxes(0, 1) @ w[:, z, y, across].reshape(groups, total.shape[2], channels).mT
    return total.swapaxes(0, 1).reshape(*problem.pixels[1:], len(w))


NUMPY = host.implementation(DESCRIPTION, prepare)
