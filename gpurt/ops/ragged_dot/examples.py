"""Ragged dots that reach each kernel variant and each kind of edge."""

from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.examples import Example, Examples, normal, tolerance
from gpurt.dtypes import DType
from gpurt.operands import FLOATS, FactorSpec, Scaled, Spec
from gpurt.ops.quantize import quantize
from gpurt.ops.ragged_dot import reference
from gpurt.ops.ragged_dot.problem import RaggedProblem, describe
from gpurt.runtime import Device, importing

_BF16 = dtypes.BFLOAT16


def _example(label: str, lhs: Any, rhs: Any, sizes: list[int], **bias: Any) -> Example:
    arrays = {"lhs": lhs, "rhs": rhs, "group_sizes": np.array(sizes, np.int32), **bias}
    problem, operands = describe(**arrays)
    expected = np.empty(problem.output.shape)
    reference.prepare(problem, operands, importing.view(expected, "expected"), np.float64)()
    flops = 2 * sum(sizes) * problem.n * (problem.m if problem.splits_k else problem.k)
    allowed = tolerance(problem.out_type, fp8_sums=isinstance(lhs, Scaled))
    return Example(f"{label}, {problem.rhs.data.dtype}", arrays, expected, allowed, flops)


def _to_check(small: bool) -> list[Example]:
    scale = 1 if small else 12
    prefill, decode = [size * scale for size in (150, 0, 7, 99)], [3, 0, 1, 9, 0, 2]
    m, k, n = 260 * scale, 144 * scale, 136 * scale
    examples = []
    for dtype in FLOATS:
        bias = normal(dtype, 6, n)
        examples += [
            _example("prefill", normal(dtype, m, k), normal(dtype, 4, n, k).mT, prefill),
            _example("decode with bias", normal(dtype, 15, k), normal(dtype, 6, k, n), decode, bias=bias),
            _example("weight gradient", normal(dtype, m, k).T, normal(dtype, m, n), prefill),
        ]
    for fp8 in (dtypes.E4M3FN, dtypes.E4M3FNUZ):
        weights = quantize(normal(_BF16, 4, n, k), fp8, block=(1, 128, 128)).mT
        examples.append(_example("block scales", quantize(normal(_BF16, m, k), fp8, block=(1, 128)), weights, prefill))
    odd = normal(_BF16, 107, 65), normal(_BF16, 2, 43, 65).mT, [33, 70]
    return [*examples, _example("odd sizes", *odd, bias=normal(_BF16, 2, 43))]


def _typical(device: Device) -> dict[str, RaggedProblem]:
    def problem(dtype: DType, side: int = 4096) -> RaggedProblem:
        lhs, rhs = Spec.dense((side, side), dtype), Spec.dense((8, side, side), dtype).mT
        wide = dtype if dtype in FLOATS else _BF16
        return RaggedProblem(device, FactorSpec(lhs), FactorSpec(rhs), None, 8, wide, wide)

    return {dtype.name: problem(dtype) for dtype in (*FLOATS, dtypes.E4M3FN)}


EXAMPLES = Examples(_to_check, _typical)
