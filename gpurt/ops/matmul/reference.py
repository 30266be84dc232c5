"""Matmul in NumPy: the cpu device's implementation, and the op's definition."""

import numpy as np

from gpurt.families import host
from gpurt.libraries.gemm import accumulator_type
from gpurt.operands import ScaledView, rescaling
from gpurt.ops.matmul.problem import MatmulOperands, MatmulProblem
from gpurt.ops.quantize import reference as quantization
from gpurt.runtime import View, copies, host_view


def _prepare(problem: MatmulProblem, operands: MatmulOperands, out: View | ScaledView) -> host.Computation:
    wide = accumulator_type(problem.dtype).numpy
    a, b = rescaling.host_reader(operands.a, wide), rescaling.host_reader(operands.b, wide)
    bias, c = (host_view(each) if each else None for each in (operands.bias, operands.c))
    given_scale = host_view(operands.out_scale) if isinstance(operands.out_scale, View) else operands.out_scale
    target, *scale = map(host_view, [out] if isinstance(out, View) else [out.data, out.scale])

    def compute() -> None:
        with np.errstate(all="ignore"):
            result = problem.alpha * (a() @ b())
            for factor, addend in ((problem.beta, c), (1, bias)):
                if addend is not None:
                    result = result + factor * addend.astype(wide)
            result = np.asarray(host.activate(problem.activation, result))
        if not scale:
            copies.assign(target, result)
            return
        scale[0][...] = 1 if given_scale is None else given_scale
        if result.size:
            quantization.compute(scale[0].reshape([1] * result.ndim), target, result, given_scale is None)

    return compute


NUMPY = host.implementation("NumPy's product, in float32 or better", _prepare)
