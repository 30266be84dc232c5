"""Matmul in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from gpurt.libraries.gemm import sum_type
from gpurt.ops import activations, on_host
from gpurt.ops.matmul.problem import MatmulOperands, MatmulProblem
from gpurt.ops.on_host import Computation
from gpurt.ops.outputs import arrays_of
from gpurt.ops.quantize import reference as quantization
from gpurt.ops.rescaling import host_reader
from gpurt.ops.scaled import Scaled
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view

NAME = on_host.NAME
refusal = on_host.refusal
default_variants = on_host.default_variants


def _prepare(problem: MatmulProblem, operands: MatmulOperands, out: Array | Scaled) -> Computation:
    sums = sum_type(problem.dtype).numpy
    a, b = host_reader(operands.a, sums), host_reader(operands.b, sums)
    bias, c, given_scale = (None if array is None else host_view(array) for array in operands[2:])
    target, *scale = map(host_view, arrays_of(out))

    def compute() -> None:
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

    return compute


def runners(problem: MatmulProblem) -> Iterator[on_host.Runner[MatmulOperands]]:
    yield on_host.Runner(f"NumPy's product in {sum_type(problem.dtype)}", functools.partial(_prepare, problem))
