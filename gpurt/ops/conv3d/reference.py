"""conv3d in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Generic

import numpy as np

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.ops import activations
from gpurt.ops.conv3d.geometry import Axis, Geometry
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.operands import Values, refusal_off_host
from gpurt.ops.protocol import A, P
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view
from gpurt.runtime.streams import Stream

NAME = "numpy"


def prepare(problem: ConvProblem, operands: ConvOperands, out: Array, sums: type = np.float32) -> Callable[[], None]:
    """A function that computes ``out`` from the operands' values at the time."""
    x, w, target = (host_view(problem.view(each)) for each in (operands.x, operands.w, out))
    bias = None if operands.bias is None else host_view(operands.bias)
    residual = None if operands.residual is None else host_view(problem.view(operands.residual))

    @np.errstate(all="ignore")
    def compute() -> None:
        for sample in range(len(x)):
            addends: list[Values] = [
                each.astype(sums) for each in (bias, None if residual is None else residual[sample]) if each is not None
            ]
            total = functools.reduce(np.add, addends, _convolve(problem, x[sample].astype(sums), w.astype(sums)))
            copies.assign(target[sample], activations.apply(problem.settings.activation, total))

    return compute


def pad(problem: ConvProblem, sample: Values) -> Values:
    padding = [*((axis.before, axis.after) for axis in problem.geometry), (0, 0)]
    replicates = problem.settings.padding_mode == "replicate" and sample.size
    return np.pad(sample, padding, "edge") if replicates else np.pad(sample, padding)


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


def refusal(problem: ConvProblem) -> str | None:
    return refusal_off_host(problem.device)


def default_variants(target: Target) -> list[Variant]:
    return []


class Runner(Generic[P, A]):
    """For the gradients too."""

    name = ""
    description = "one NumPy product in float32 for each sample and tap"
    workspace_bytes = 0

    def __init__(self, prepare: Callable[[P, A, Array], Callable[[], None]], problem: P) -> None:
        self._prepare = functools.partial(prepare, problem)

    def __call__(self, operands: A, out: Array, stream: Stream) -> None:
        copies.run_on_host(stream, self._prepare(operands, out), list(operands.arrays().values()), [out])


def runners(problem: ConvProblem) -> Iterator[Runner[ConvProblem, ConvOperands]]:
    yield Runner(prepare, problem)
