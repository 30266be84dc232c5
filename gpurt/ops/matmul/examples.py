"""Matmuls that reach each recipe."""

from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.examples import Example, Examples, normal, tolerance
from gpurt.dtypes import BFLOAT16, DType
from gpurt.layout import Ints
from gpurt.operands import FLOATS, FactorSpec, Spec
from gpurt.ops.matmul.problem import MatmulProblem
from gpurt.ops.quantize import quantize
from gpurt.runtime import Device


def _plain(label: str, dtype: DType, batch: Ints, m: int, k: int, n: int, fused: bool = False) -> Example:
    arrays: dict[str, Any] = {"a": normal(dtype, *batch, m, k), "b": normal(dtype, *batch, n, k).mT}
    expected = arrays["a"].astype(np.float64) @ arrays["b"].astype(np.float64)
    if fused:
        arrays["bias"] = normal(dtype, n)
        expected = np.maximum(expected + arrays["bias"].astype(np.float64), 0)
    options = {"activation": "relu"} if fused else {}
    return Example(f"{label}, {dtype}", arrays, expected, tolerance(dtype), 2 * expected.size * k, options)


def _scaled(label: str, dtype: DType, blocks: tuple[Ints, Ints] | tuple[None, None], m: int, k: int, n: int) -> Example:
    a, b = (quantize(normal(BFLOAT16, rows, k), dtype, block=block) for rows, block in zip((m, n), blocks, strict=True))
    expected = a.dequantize("float64").numpy() @ b.dequantize("float64").numpy().T
    return Example(f"{label}, {dtype}", {"a": a, "b": b.T}, expected, tolerance(BFLOAT16, True), 2 * m * k * n)


def _to_check(small: bool) -> list[Example]:
    m, k, n = (40, 144, 48) if small else (1024, 2048, 1536)
    return [
        *(_plain("plain", dtype, (), m, k, n) for dtype in (*FLOATS, dtypes.FLOAT64)),
        _plain("odd batch with bias and relu", BFLOAT16, (2,), m + 1, k - 1, n + 3, fused=True),
        *(_scaled("one scale", dtype, (None, None), m, k, n) for dtype in dtypes.FP8),
        _scaled("row scales", dtypes.E4M3FN, ((1, -1), (1, -1)), m, k, n + 1),
        _scaled("block scales", dtypes.E4M3FN, ((1, 128), (128, 128)), m, k, n),
    ]


def _typical(device: Device) -> dict[str, MatmulProblem]:
    def problem(dtype: DType, shape: Ints = (4096, 4096)) -> MatmulProblem:
        a, b = (FactorSpec(Spec.dense(shape, dtype, order)) for order in ((0, 1), (1, 0)))
        wide = BFLOAT16 if dtype in dtypes.FP8 else dtype
        return MatmulProblem(device, a, b, None, None, None, shape, wide, wide)

    return {dtype.name: problem(dtype) for dtype in (*FLOATS, dtypes.E4M3FN)}


EXAMPLES = Examples(_to_check, _typical)
