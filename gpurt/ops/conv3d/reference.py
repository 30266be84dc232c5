"""conv3d in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops import activations
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.operands import Values, refusal_off_host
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


def _convolve(problem: ConvProblem, x: Values, w: Values) -> Values:
    """One sample, as a product for each tap."""
    axes, groups, channels = problem.geometry, problem.settings.groups, problem.group_channels
    padding, pixels = [*((axis.before, axis.after) for axis in axes), (0, 0)], problem.pixels[1:]
    padded = (
        np.pad(x, padding, "edge") if problem.settings.padding_mode == "replicate" and x.size else np.pad(x, padding)
    )
    total = np.zeros((groups, int(np.prod(pixels)), len(w) // groups), x.dtype)
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        window = padded[tuple(slice(at * axis.dilation, None, axis.stride) for at, axis in zip(tap, axes, strict=True))]
        rows = window[tuple(map(slice, pixels))].reshape(total.shape[1], groups, channels)
        total += rows.swapaxes(0, 1) @ w[:, tap[0], tap[1], tap[2]].reshape(groups, total.shape[2], channels).mT
    return total.swapaxes(0, 1).reshape(*pixels, len(w))


def refusal(problem: ConvProblem) -> str | None:
    return refusal_off_host(problem.device)


def default_variants(target: Target) -> list[Variant]:
    return []


class _Runner:
    name = ""
    description = "one NumPy product in float32 for each sample and tap"
    workspace_bytes = 0

    def __init__(self, problem: ConvProblem) -> None:
        self._problem = problem

    def __call__(self, operands: ConvOperands, out: Array, stream: Stream) -> None:
        copies.run_on_host(stream, prepare(self._problem, operands, out), list(operands.arrays().values()), [out])


def runners(problem: ConvProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
