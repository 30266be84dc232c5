"""Ragged dot in NumPy: the cpu device's implementation, and the op's definition."""

import numpy as np

from gpurt.families import host
from gpurt.operands import rescaling
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.ragged_dot.sizes import clipped_groups
from gpurt.runtime import View, copies, host_view


def prepare(problem: RaggedProblem, operands: RaggedOperands, out: View, acc: type = np.float32) -> host.Computation:
    """A function that computes ``out`` from the operands' values at the time."""
    target = host_view(out)
    sizes = host_view(operands.sizes) if isinstance(operands.sizes, View) else operands.sizes
    bias = None if operands.bias is None else host_view(operands.bias)
    read_lhs, read_rhs = (rescaling.host_reader(factor, np.dtype(acc)) for factor in operands[:2])

    def split_m() -> None:
        lhs, covered = read_lhs(), 0
        for group, rows in enumerate(clipped_groups(sizes, len(lhs))):
            if rows.stop > rows.start:
                product = lhs[rows] @ read_rhs(group)
                copies.assign(target[rows], product if bias is None else product + bias[group].astype(acc))
            covered = rows.stop
        target[covered:] = 0

    def split_k() -> None:
        lhs, rhs = read_lhs(), read_rhs()
        for group, span in enumerate(clipped_groups(sizes, len(rhs))):
            copies.assign(target[group], lhs[:, span] @ rhs[span])

    return np.errstate(all="ignore")(split_k if problem.splits_k else split_m)


NUMPY = host.implementation("one NumPy product in float32 for each group", prepare)
