"""Ragged dot as ordinary matmuls, one for each group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from gpurt.backends.protocol import Target
from gpurt.errors import UnsupportedError
from gpurt.jit.build import Variant
from gpurt.ops.factors import Factor
from gpurt.ops.matmul import matmul
from gpurt.ops.ragged_dot.intake import shares_scales, with_row_scales
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.ragged_dot.sizes import clipped_groups
from gpurt.ops.scaled import Scaled
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

NAME = "expand"


def refusal(problem: RaggedProblem) -> str | None:
    return None


def default_variants(target: Target) -> list[Variant]:
    return []


class _Runner:
    name = ""
    description = (
        "one matmul for each group, with scratch of its own that workspace_bytes does not count; "
        "sizes on the device are first read back, which waits for it"
    )
    workspace_bytes = 0

    def __init__(self, problem: RaggedProblem) -> None:
        self._options, self._splits_k = problem.options(), problem.splits_k

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        lhs, rhs, sizes, bias = operands
        if isinstance(sizes, Array):
            if stream._is_capturing():
                raise UnsupportedError(
                    "ragged_dot: a graph cannot read sizes back for expand; pass a list, or use fused"
                )
            with stream:
                sizes = sizes.numpy()
        product: Callable[..., object] = functools.partial(matmul, stream=stream, **self._options)

        def by_rows(factor: Factor) -> Factor:
            return with_row_scales(factor, stream) if shares_scales(factor) else factor

        if self._splits_k:
            lhs, rhs = by_rows(lhs.mT), by_rows(rhs)
            for group, span in enumerate(clipped_groups(sizes, len(rhs.data))):
                product(_as_operand(lhs, span).mT, _as_operand(rhs, span), out=out[group])
            return
        lhs, covered = by_rows(lhs), 0
        for group, rows in enumerate(clipped_groups(sizes, len(out))):
            if rows.stop > rows.start:
                addend = None if bias is None else bias[group]
                product(_as_operand(lhs, rows), _as_operand(rhs.at(group)), bias=addend, out=out[rows])
            covered = rows.stop
        if covered < len(out):
            copies.assign_number(out[covered:], 0, stream)


def _as_operand(factor: Factor, rows: slice = slice(None)) -> Array | Scaled:
    data = factor.data[rows]
    if factor.scales is None or not data.size:
        return data
    return Scaled(data, factor.scales[rows] if factor.varies_along(0) else factor.scales, factor.extents)


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
