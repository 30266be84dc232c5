"""Attention that reaches each kernel and each kind of edge."""

import math
from functools import partial
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.examples import Example, Examples, normal, tolerance
from gpurt.dtypes import DType
from gpurt.operands import FLOATS, Spec, Values
from gpurt.ops.attention import reference
from gpurt.ops.attention.problem import AttentionProblem, Options, describe, describe_backward
from gpurt.runtime import Device, importing


def _solve(described: Any) -> list[Values]:
    problem, operands = described
    results = [np.empty(part.shape) for part in problem.output.parts]
    reference.prepare(problem, operands, tuple(importing.view(each, "expected") for each in results), np.float64)()
    return results


def _example(label: str, backward: bool, dtype: DType, queries: int, keys: int, **options: Any) -> Example:
    k = normal(dtype, 1, 2, keys, 64)
    arrays: dict[str, Any] = {"q": normal(dtype, 1, 4, queries, 64), "k": k, "v": k[:, ::-1].copy()}
    expected, stats = _solve(describe(**arrays, **options, return_stats=True))
    if backward:
        dout = arrays["q"][..., ::-1].copy()
        arrays |= {"dout": dout, "output": expected.astype(k.dtype), "stats": stats.astype(np.float32)}
        expected, _, _ = _solve(describe_backward(**arrays, **options))
    flops = (10 if backward else 4) * math.prod(expected.shape) * keys
    allowed = 3 * tolerance(dtype)  # The weights are rounded too.
    return Example(f"{label}, {dtype}", arrays, expected, allowed, flops, options)


def _to_check(small: bool, backward: bool) -> list[Example]:
    length = 40 if small else 1000
    return [
        _example("causal", backward, dtypes.BFLOAT16, length, length, causal=True),
        _example("decoding", backward, dtypes.FLOAT16, 1, 8 * length),
    ]


def _typical(device: Device, backward: bool) -> dict[str, AttentionProblem]:
    def problem(dtype: DType) -> AttentionProblem:
        x, stats = Spec.dense((1, 8, 1024, 128), dtype), Spec.dense((1, 8, 1024), dtypes.FLOAT32)
        forward = AttentionProblem(device, x, x, x, None, None, None, None, False, Options(True, 0.1, None, 0.0), False)
        return forward._replace(dout=x, result=x, stats=stats) if backward else forward

    return {dtype.name: problem(dtype) for dtype in FLOATS}


FORWARD_EXAMPLES = Examples(partial(_to_check, backward=False), partial(_typical, backward=False))
BACKWARD_EXAMPLES = Examples(partial(_to_check, backward=True), partial(_typical, backward=True))
