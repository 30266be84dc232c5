"""Top-k in NumPy: the cpu device's implementation, and the op's definition."""

import numpy as np

from gpurt.families import host
from gpurt.operands import Values
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem
from gpurt.runtime import View, host_view


def _first_indices(x: Values, k: int, axis: int, largest: bool) -> Values:
    rows = np.moveaxis(x, axis, -1)
    if rows.dtype.kind not in "iu" and rows.itemsize < 4:  # ml_dtypes does not sort NaN last.
        with np.errstate(invalid="ignore"):
            rows = rows.astype(np.float32)
    if largest:  # Reversing both the rows and their order keeps ties in place.
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1][..., :k]
    else:
        order = np.argsort(rows, kind="stable")[..., :k]
    indices: Values = np.moveaxis(order, -1, axis)
    return indices


def _prepare(problem: TopKProblem, operands: TopKOperands, out: tuple[View, View]) -> host.Computation:
    x, values, indices = map(host_view, (operands.x, *out))

    def compute() -> None:
        indices[...] = _first_indices(x, **problem.options())
        values[...] = np.take_along_axis(x, indices, problem.axis)

    return compute


NUMPY = host.implementation("NumPy's stable sort", _prepare)
