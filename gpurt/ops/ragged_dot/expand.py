"""Ragged dot as ordinary matmuls, one for each group."""

from __future__ import annotations

from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.errors import UnsupportedError
from gpurt.jit.build import Variant
from gpurt.ops.matmul import matmul
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem, clipped_groups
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
    description = "one matmul for each group; sizes on the device are first read back, which waits for it"
    workspace_bytes = 0

    def __init__(self, problem: RaggedProblem) -> None:
        self._options = problem.options()

    def __call__(self, operands: RaggedOperands, out: Array, stream: Stream) -> None:
        lhs, rhs, sizes, bias = operands
        if isinstance(sizes, Array):
            if stream._is_capturing():
                raise UnsupportedError(
                    "ragged_dot: a graph cannot read sizes back for expand; pass a list, or use fused"
                )
            with stream:
                sizes = sizes.numpy()
        covered = 0
        for group, rows in enumerate(clipped_groups(sizes, len(lhs))):
            if rows.stop > rows.start:
                addend = None if bias is None else bias[group]
                matmul(lhs[rows], rhs[group], bias=addend, out=out[rows], stream=stream, **self._options)
            covered = rows.stop
        if covered < len(out):
            copies.assign_number(out[covered:], 0, stream)


def runners(problem: RaggedProblem) -> Iterator[_Runner]:
    yield _Runner(problem)
