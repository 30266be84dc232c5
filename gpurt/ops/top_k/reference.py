"""Top-k in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from gpurt.ops import on_host
from gpurt.ops.on_host import Computation
from gpurt.ops.operands import Values
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view

NAME = on_host.NAME
refusal = on_host.refusal
default_variants = on_host.default_variants


def first_indices(x: Values, k: int, axis: int, largest: bool) -> Values:
    rows = np.moveaxis(x, axis, -1)
    if rows.dtype.kind not in "iu" and rows.itemsize < 4:  # ml_dtypes does not sort NaN last
        with np.errstate(invalid="ignore"):
            rows = rows.astype(np.float32)
    if largest:  # read backwards twice, ties keep their order
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1][..., :k]
    else:
        order = np.argsort(rows, kind="stable")[..., :k]
    indices: Values = np.moveaxis(order, -1, axis)
    return indices


def _prepare(problem: TopKProblem, operands: TopKOperands, out: tuple[Array, Array]) -> Computation:
    x, values, indices = map(host_view, (operands.x, *out))

    def compute() -> None:
        indices[...] = first_indices(x, **problem.options())
        values[...] = np.take_along_axis(x, indices, problem.axis)

    return compute


def runners(problem: TopKProblem) -> Iterator[on_host.Runner[TopKOperands]]:
    yield on_host.Runner("NumPy's stable sort", functools.partial(_prepare, problem))
