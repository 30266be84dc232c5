"""Matmul in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.libraries.gemm import sum_type
from gpurt.ops import activations
from gpurt.ops.matmul.problem import MatmulOperands, MatmulProblem
from gpurt.ops.operands import refusal_off_host
from gpurt.ops.outputs import arrays_of
from gpurt.ops.quantize import reference as quantization
from gpurt.ops.rescaling import host_reader
from gpurt.ops.scaled import Scaled
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view
from gpurt.runtime.streams import Stream

NAME = "numpy"


def refusal(problem: MatmulProblem) -> str | None:
    return refusal_off_host(problem.device)


def default_variants(target: Target) -> list[Variant]:
    return []


class _Runner:
    name, workspace_bytes = "", 0

    def __init__(self, problem: MatmulProblem) -> None:
        self._problem, self._sums = problem, sum_type(problem.dtype)
        self.description = f"NumPy's product in {self._sums}"

    def __call__(self, operands: MatmulOperands, out: Array | Scaled, stream: Stream) -> None:
        problem, sums = self._problem, self._sums.numpy
        a, b = host_reader(operands.a, sums), host_reader(operands.b, sums)
        bias, c, given_scale = (None if array is None else host_view(array) for array in operands[2:])
        target, *scale = map(host_view, arrays_of(out))

        def work() -> None:
            with np.errstate(all="ignore"):
                result = problem.alpha * (a() @ b())
                for factor, addend in ((problem.beta, c), (1, bias)):
                    if addend is not None:
                        result = result + factor * addend.astype(sums)
                result = np.asarray(activations.apply(problem.activation, result))
            if not scale:
                copies.assign(target, result)
                return
            scale[0][...] = 1 if given_scale is None else given_scale
            if result.size:
                quantization.compute(scale[0].reshape([1] * result.ndim), target, result, given_scale is None)

        copies.run_on_host(stream, work, list(operands.arrays().values()), arrays_of(out))


def runners(problem: MatmulProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
