"""What every op's NumPy implementation shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeAlias

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.outputs import arrays_of
from gpurt.ops.protocol import A, Problem
from gpurt.runtime import copies
from gpurt.runtime.streams import Stream

NAME = "numpy"

Computation: TypeAlias = Callable[[], None]  # it reads the operands when it is called, not when it is made


def refusal(problem: Problem) -> str | None:
    return None if problem.device._is_host else f"runs on cpu, and the operands are on {problem.device}"


def default_variants(target: Target) -> list[Variant]:
    return []


class Runner(Generic[A]):
    """Runs ``prepare(operands, out)`` at once, and the computation that it returns in the stream's order."""

    name = ""
    workspace_bytes = 0

    def __init__(self, description: str, prepare: Callable[[A, Any], Computation]) -> None:
        self.description, self._prepare = description, prepare

    def __call__(self, operands: A, out: Any, stream: Stream) -> None:
        copies.run_on_host(stream, self._prepare(operands, out), list(operands.arrays().values()), arrays_of(out))
