"""What every op's NumPy implementation shares."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gpurt.dispatch.protocol import A, Implementation, Problem
from gpurt.operands import Values
from gpurt.operands.activations import Activation
from gpurt.runtime import Queue, View, copies

Computation: TypeAlias = Callable[[], None]  # It reads the operands when it is called, not when it is made.


def implementation(description: str, prepare: Callable[[Any, A, Any], Computation]) -> Implementation[Any, A]:
    """It calls ``prepare(problem, operands, out)`` at once, and runs the computation in the stream's order."""

    class Runner:
        def __init__(self, problem: Problem) -> None:
            self._problem, self.name, self.description = problem, "", description

        def __call__(self, operands: A, out: Any, stream: Queue) -> None:
            results = [each for each in (out if isinstance(out, tuple) else [out]) if type(each) is View]
            copies.run_on_host(stream, prepare(self._problem, operands, out), [*operands.arrays().values()], results)

    return Implementation("numpy", lambda problem: [Runner(problem)], _refusal, is_traceable=False)


def _refusal(problem: Problem) -> str | None:
    return None if problem.device.internal.is_host else f"runs on cpu, and the operands are on {problem.device}"


def activate(activation: Activation, x: Values) -> Values:
    """Apply an activation, as gpurt/activations.cuh does."""
    if isinstance(activation, tuple):
        return np.where(x > 0, x, x * activation[1])
    if activation == "relu":
        return np.where(x < 0, 0, x)
    if activation == "gelu":
        return np.asarray(x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
    if activation == "silu":
        return np.asarray(x / (1 + np.exp(-x)))
    return x
