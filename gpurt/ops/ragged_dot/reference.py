"""Ragged dot in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops import rescaling
from gpurt.ops.operands import Values, refusal_off_host
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.ragged_dot.sizes import clipped_groups
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view
from gpurt.runtime.streams import Stream

NAME = "numpy"


def prepare(out: Values, operands: RaggedOperands, sums: type = np.float32) -> Callable[[], None]:
    """A function that computes ``out`` from the operands' values at the time."""
    sizes = host_view(operands.sizes) if isinstance(operands.sizes, Array) else operands.sizes
    bias = None if operands.bias is None else host_view(operands.bias)
    read_lhs, read_rhs = (rescaling.host_reader(factor, np.dtype(sums)) for factor in operands[:2])

    def split_m() -> None:
        lhs, covered = read_lhs(), 0
        for group, rows in enumerate(clipped_groups(sizes, len(lhs))):
            if rows.stop > rows.start:
                product = lhs[rows] @ read_rhs(group)
                copies.assign(out[rows], product if bias is None else product + bias[group].astype(sums))
            covered = rows.stop
        out[covered:] = 0

    def split_k() -> None:
        lhs, rhs = read_lhs(), read_rhs()
        for group, span in enumerate(clipped_groups(sizes, len(rhs))):
            copies.assign(out[group], lhs[:, span] @ rhs[span])

    return np.errstate(all="ignore")(split_k if out.ndim == 3 else split_m)


def refusal(problem: RaggedProblem) -> str | None:
    return refusal_off_host(problem.device)


def default_variants(target: Target) -> list[Variant]:
    return []


class _Runner:
    name = ""
    description = "one NumPy product in float32 for each group"
    workspace_bytes = 0

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        copies.run_on_host(stream, prepare(host_view(out), operands), list(operands.arrays().values()), [out])


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    yield _Runner()
