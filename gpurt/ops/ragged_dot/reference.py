"""Ragged dot in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpurt.ops import on_host, rescaling
from gpurt.ops.on_host import Computation
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.ragged_dot.sizes import clipped_groups
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view

NAME = on_host.NAME
refusal = on_host.refusal
default_variants = on_host.default_variants


def prepare(operands: RaggedOperands, out: Array, sums: type = np.float32) -> Computation:
    """A function that computes ``out`` from the operands' values at the time."""
    target = host_view(out)
    sizes = host_view(operands.sizes) if isinstance(operands.sizes, Array) else operands.sizes
    bias = None if operands.bias is None else host_view(operands.bias)
    read_lhs, read_rhs = (rescaling.host_reader(factor, np.dtype(sums)) for factor in operands[:2])

    def split_m() -> None:
        lhs, covered = read_lhs(), 0
        for group, rows in enumerate(clipped_groups(sizes, len(lhs))):
            if rows.stop > rows.start:
                product = lhs[rows] @ read_rhs(group)
                copies.assign(target[rows], product if bias is None else product + bias[group].astype(sums))
            covered = rows.stop
        target[covered:] = 0

    def split_k() -> None:
        lhs, rhs = read_lhs(), read_rhs()
        for group, span in enumerate(clipped_groups(sizes, len(rhs))):
            copies.assign(target[group], lhs[:, span] @ rhs[span])

    return np.errstate(all="ignore")(split_k if out.ndim == 3 else split_m)


def runners(problem: RaggedProblem) -> Iterator[on_host.Runner[RaggedOperands]]:
    yield on_host.Runner("one NumPy product in float32 for each group", prepare)
