"""Ragged dot in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.operands import Values, refusal_off_host
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, clipped_groups
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view
from gpurt.runtime.streams import Stream

NAME = "numpy"


def compute(out: Values, lhs: Values, rhs: Values, sizes: Values, bias: Values | None, sums: type = np.float32) -> None:
    covered = 0
    for group, rows in enumerate(clipped_groups(sizes, len(lhs))):
        if rows.stop > rows.start:
            with np.errstate(all="ignore"):
                product: Values = lhs[rows].astype(sums, copy=False) @ rhs[group].astype(sums, copy=False)
                if bias is not None:
                    product += bias[group].astype(sums)
            copies.assign(out[rows], product)
        covered = rows.stop
    out[covered:] = 0


def refusal(problem: RaggedProblem) -> str | None:
    return refusal_off_host(problem.device)


def default_variants(target: Target) -> list[Variant]:
    return []


class _Runner:
    name = ""
    description = "one NumPy product in float32 for each group"
    workspace_bytes = 0

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        views: list[Any] = [host_view(each) if isinstance(each, Array) else each for each in (out, *operands)]
        copies.run_on_host(stream, lambda: compute(*views), list(operands.arrays().values()), [out])


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    yield _Runner()
