"""Ragged dot in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view
from gpurt.runtime.streams import Stream

NAME = "numpy"

Values: TypeAlias = np.ndarray[Any, Any]


def compute(out: Values, lhs: Values, rhs: Values, sizes: Values, bias: Values | None, sums: type = np.float32) -> None:
    start = 0
    for group, size in enumerate(sizes.tolist()):
        end = min(start + max(size, 0), len(lhs))
        if end > start:
            with np.errstate(all="ignore"):
                product: Values = lhs[start:end].astype(sums, copy=False) @ rhs[group].astype(sums, copy=False)
                if bias is not None:
                    product += bias[group].astype(sums)
            copies.assign(out[start:end], product)
        start = end
    out[start:] = 0


def refusal(problem: RaggedProblem) -> str | None:
    return None if problem.device._is_host else f"runs on cpu, and the operands are on {problem.device}"


def default_variants(target: Target) -> list[Variant]:
    return []


class _Runner:
    description = "one NumPy product in float32 for each group"
    workspace_bytes = 0

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        views: list[Any] = [host_view(each) if isinstance(each, Array) else each for each in (out, *operands)]
        copies.run_on_host(stream, lambda: compute(*views), list(operands.arrays().values()), [out])


def prepare(problem: RaggedProblem) -> _Runner:
    return _Runner()
