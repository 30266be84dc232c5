"""Ragged dot as ordinary matmuls, one for each group."""

import functools
from collections.abc import Callable

from gpurt import lazy
from gpurt.dispatch import Implementation
from gpurt.errors import UnsupportedError
from gpurt.operands import Factor, ScaledView
from gpurt.ops.ragged_dot import conversions
from gpurt.ops.ragged_dot.layouts import shares_scales, with_row_scales
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.ops.ragged_dot.sizes import clipped_groups
from gpurt.runtime import Queue, View, copies
from gpurt.runtime.core.stream_state import StreamState


class _Runner:
    name = ""
    description = (
        "one matmul for each group, with scratch of its own that workspace_bytes does not count; "
        "sizes on the device are first read back, which waits for it"
    )

    def __init__(self, problem: RaggedProblem) -> None:
        self._options, self._splits_k = problem.options(), problem.splits_k

    def __call__(self, operands: RaggedOperands, out: View, stream: Queue) -> None:
        assert isinstance(stream, StreamState)
        lhs, rhs, sizes, bias = operands
        if isinstance(sizes, View):
            if stream.is_capturing():
                raise UnsupportedError(
                    "ragged_dot: a graph cannot read sizes back for expand; pass a list, or use fused"
                )
            sizes = tuple(copies.to_numpy(sizes, stream).tolist())
        matmul = lazy.load("ops.matmul", "matmul")  # Most programs never need it for this.
        product: Callable[..., object] = functools.partial(matmul, stream=stream, **self._options)

        def by_rows(factor: Factor) -> Factor:
            return with_row_scales(factor, stream) if shares_scales(factor) else factor

        if self._splits_k:
            lhs, rhs = by_rows(lhs.mT), by_rows(rhs)
            for group, span in enumerate(clipped_groups(sizes, rhs.data.shape[0])):
                product(_as_operand(_rows(lhs, span).mT), _as_operand(_rows(rhs, span)), out=out[group])
            return
        lhs, covered = by_rows(lhs), 0
        for group, rows in enumerate(clipped_groups(sizes, out.shape[0])):
            if rows.stop > rows.start:
                addend = None if bias is None else bias[group]
                product(_as_operand(_rows(lhs, rows)), _as_operand(rhs.at(group)), bias=addend, out=out[rows])
            covered = rows.stop
        if covered < out.shape[0]:
            copies.assign_number(out[covered:], 0, stream)


def _rows(factor: Factor, rows: slice) -> Factor:
    scales = factor.scales[rows] if factor.scales and factor.varies_along(0) else factor.scales
    return Factor(factor.data[rows], scales, factor.extents)


def _as_operand(factor: Factor) -> View | ScaledView:
    return ScaledView(factor.data, factor.scales, factor.extents) if factor.scales and factor.data.size else factor.data


EXPAND = conversions.added_to(
    Implementation("expand", lambda problem: [_Runner(problem)], only_on_request=True, is_traceable=False)
)
