"""The data gradient in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from gpurt.ops import on_host
from gpurt.ops.conv3d import reference
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.problem import ConvProblem
from gpurt.ops.on_host import Computation
from gpurt.ops.operands import Values
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view

NAME = on_host.NAME
refusal = on_host.refusal
default_variants = on_host.default_variants


def prepare(problem: GradientProblem, operands: GradientOperands, out: Array, sums: type = np.float32) -> Computation:
    """A function that computes ``out`` from the operands' values at the time."""
    dy, w, target = (host_view(problem.forward.view(each)) for each in (operands.dy, operands.factor, out))
    bias = None if operands.bias is None else host_view(operands.bias)

    @np.errstate(all="ignore")
    def compute() -> None:
        for sample in range(len(dy)):
            total = _scatter(problem.forward, dy[sample].astype(sums), w.astype(sums))
            copies.assign(target[sample], total if bias is None else total + bias.astype(sums))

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
        if forward.settings.padding_mode == "replicate":
            inside[0] += before.sum(0)
            inside[-1] += after.sum(0)
        padded = np.moveaxis(inside, 0, index)
    return padded


def runners(problem: GradientProblem) -> Iterator[on_host.Runner[GradientOperands]]:
    yield on_host.Runner(reference.DESCRIPTION, functools.partial(prepare, problem))
