"""The weight gradient in NumPy: the cpu device's implementation, and the op's definition."""

import math

import numpy as np

from gpurt.families import host
from gpurt.families.host import Computation
from gpurt.ops.conv3d import reference
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.runtime import View, copies, host_view


def prepare(problem: GradientProblem, operands: GradientOperands, out: View, acc: type = np.float32) -> Computation:
    """A function that computes ``out`` from the operands' values at the time."""
    forward, groups = problem.forward, problem.forward.settings.groups
    dy, x, target = (host_view(forward.view(each)) for each in (operands.dy, operands.factor, out))
    pixels, channels = math.prod(dy.shape[1:4]), forward.group_channels

    @np.errstate(all="ignore")
    def compute() -> None:
        total: np.ndarray = np.zeros(target.shape, acc)
        for sample in range(len(x)):
            padded = reference.pad(forward, x[sample].astype(acc))
            columns = dy[sample].astype(acc).reshape(pixels, groups, len(total) // groups).transpose(1, 2, 0)
            for (z, y, across), window in reference.windows(forward.geometry):
                rows = padded[window].reshape(pixels, groups, channels).swapaxes(0, 1)
                total[:, z, y, across] += (columns @ rows).reshape(len(total), channels)
        copies.assign(target, total)

    return compute


NUMPY = host.implementation(reference.DESCRIPTION, prepare)
