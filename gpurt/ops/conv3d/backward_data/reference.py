"""The data gradient in NumPy: the cpu device's implementation, and the op's definition."""

import math

import numpy as np

from gpurt.families import host
from gpurt.families.host import Computation
from gpurt.operands import Values
from gpurt.ops.conv3d import reference
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.problem import ConvProblem
from gpurt.runtime import View, copies, host_view


def prepare(problem: GradientProblem, operands: GradientOperands, out: View, acc: type = np.float32) -> Computation:
    """A function that computes ``out`` from the operands' values at the time."""
    dy, w, target = (host_view(problem.forward.view(each)) for each in (operands.dy, operands.factor, out))
    bias = None if operands.bias is None else host_view(operands.bias)

    @np.errstate(all="ignore")
    def compute() -> None:
        for sample in range(len(dy)):
            total = _scatter(problem.forward, dy[sample].astype(acc), w.astype(acc))
            copies.assign(target[sample], total if bias is None else total + bias.astype(acc))

    return compute


def _scatter(forward: ConvProblem, dy: Values, w: Values) -> Values:
    """One sample: each tap adds a product to the padded input."""
    groups, axes = forward.settings.groups, forward.geometry
    padded = np.zeros((*(axis.before + axis.size + axis.after for axis in axes), groups * w.shape[4]), dy.dtype)
    rows = dy.reshape(math.prod(dy.shape[:3]), groups, len(w) // groups).swapaxes(0, 1)
    for (z, y, across), window in reference.windows(axes):
        product = rows @ w[:, z, y, across].reshape(groups, len(w) // groups, w.shape[4])
        padded[window] += product.swapaxes(0, 1).reshape(padded[window].shape)
    for index, axis in enumerate(axes):
        before, inside, after = np.split(np.moveaxis(padded, index, 0), [axis.before, axis.before + axis.size])
        if forward.replicates:
            inside[0] += before.sum(0)
            inside[-1] += after.sum(0)
        padded = np.moveaxis(inside, 0, index)
    return padded


NUMPY = host.implementation(reference.DESCRIPTION, prepare)
