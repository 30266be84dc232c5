"""Ragged dots that reach each kernel variant and each kind of edge."""

from __future__ import annotations

import numpy as np

from gpurt.dtypes import DType
from gpurt.ops.example import Example, Examples, tolerance
from gpurt.ops.operands import FLOATS, Values
from gpurt.ops.ragged_dot import reference
from gpurt.ops.ragged_dot.problem import RaggedProblem
from gpurt.runtime.devices import Device


def _example(
    label: str, dtype: DType, sizes: list[int], m: int, k: int, n: int, *, k_major: bool, bias: bool
) -> Example:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Values:
        return rng.standard_normal(shape, np.float32).astype(dtype.numpy)

    groups = len(sizes)
    rhs = normal(groups, n, k).mT if k_major else normal(groups, k, n)
    arrays = {"lhs": normal(m, k), "rhs": rhs, "group_sizes": np.array(sizes, np.int32)}
    if bias:
        arrays["bias"] = normal(groups, n)
    expected = np.empty((m, n))
    reference.compute(expected, arrays["lhs"], rhs, arrays["group_sizes"], arrays.get("bias"), np.float64)
    return Example(f"{label}, {dtype}", dict(arrays), expected, tolerance(dtype), 2 * sum(sizes) * k * n)


def _to_check(small: bool) -> list[Example]:
    scale = 1 if small else 12
    prefill = [size * scale for size in (150, 0, 7, 99)]
    examples = []
    for dtype in FLOATS:
        examples += [
            _example("prefill", dtype, prefill, 260 * scale, 96 * scale, 136 * scale, k_major=True, bias=False),
            _example(
                "decode with bias", dtype, [3, 0, 1, 9, 0, 2], 15, 96 * scale, 136 * scale, k_major=False, bias=True
            ),
        ]
    return [*examples, _example("odd sizes", FLOATS[0], [33, 70], 107, 65, 43, k_major=True, bias=True)]


def _typical(device: Device) -> dict[str, RaggedProblem]:
    def problem(dtype: DType, side: int = 4096) -> RaggedProblem:
        strides = (side * side * dtype.itemsize, dtype.itemsize, side * dtype.itemsize)
        return RaggedProblem(device, 8, side, side, side, dtype, dtype, None, False, True, "k", True, strides)

    return {dtype.name: problem(dtype) for dtype in FLOATS}


EXAMPLES = Examples(_to_check, _typical)
