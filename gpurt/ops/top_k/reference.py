"""Top-k in NumPy: the cpu device's implementation, and the op's definition."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.operands import Values, refusal_off_host
from gpurt.ops.top_k.problem import TopKOperands, TopKProblem
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.exporting import host_view
from gpurt.runtime.streams import Stream

NAME = "numpy"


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


def refusal(problem: TopKProblem) -> str | None:
    return refusal_off_host(problem.device)


def default_variants(target: Target) -> list[Variant]:
    return []


class _Runner:
    name, description, workspace_bytes = "", "NumPy's stable sort", 0

    def __init__(self, problem: TopKProblem) -> None:
        self._problem = problem

    def __call__(self, operands: TopKOperands, out: tuple[Array, Array], stream: Stream) -> None:
        x, values, indices = map(host_view, (operands.x, *out))

        def work() -> None:
            indices[...] = first_indices(x, **self._problem.options())
            values[...] = np.take_along_axis(x, indices, self._problem.axis)

        copies.run_on_host(stream, work, [operands.x], list(out))


def runners(problem: TopKProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
