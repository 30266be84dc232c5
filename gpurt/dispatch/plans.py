"""Plan, the public face of a Choice."""

import functools
from typing import Any, Generic, Self

from gpurt.bounded import Bounded
from gpurt.dispatch.choices import Choice, Request
from gpurt.dispatch.protocol import A, P
from gpurt.dispatch.reading import Constant
from gpurt.runtime import StreamLike


class Terms(Constant):
    """What every call of a Plan shares. Plans with equal terms have the same object, and so share their scripts."""

    def __init__(self, options: dict[str, Any], fixed: dict[str, Any], request: Request) -> None:
        self.options, self.fixed, self.request = options, fixed, request


_terms: Bounded[str, Terms] = Bounded(1024)


class Plan(Generic[P, A]):
    """An op's implementation, chosen for operands of one shape, type and layout. ``gpurt.plan`` makes it."""

    def __init__(self, choice: Choice[P, A]) -> None:
        self.internal = choice

    @property
    def impl(self) -> str:
        """The name of the implementation that runs."""
        return self.internal.candidate.implementation.name

    @property
    def workspace_bytes(self) -> int:
        """The bytes of scratch memory that a call takes, beside its result."""
        return self.internal.dry_run().workspace_bytes

    def explain(self) -> str:
        """Return a text that says which implementation runs, and why each other one does not."""
        return self.internal.explain()

    def autotune(self) -> Self:
        """Time every candidate on random data, run the fastest correct one from now on, and return this plan.

        The winner is stored on disk for similar shapes and later processes. If one is stored already, nothing is timed.
        It waits for the device. It raises UnsupportedError during a graph capture, and DeviceError if no candidate is
        correct.
        """
        self.internal.tune()
        return self

    def __call__(self, *operands: Any, out: Any = None, stream: StreamLike = None, **named: Any) -> Any:
        """Run the op on array operands like those that it was planned for, and return the op's result.

        Sizes such as the row count, and strides, may differ. It raises ValueError if the device, a type or a fixed
        extent differs, and TypeError for an option that the plan has fixed.
        """
        return self.internal.op.call_planned(
            (operands, tuple(named.values()), out), (self._terms, tuple(named)), stream
        )

    @functools.cached_property
    def _terms(self) -> Terms:
        problem = self.internal.problem
        terms = Terms(problem.options(), problem.fixed(), self.internal.request)
        if not (known := _terms.get(key := repr((problem.device, vars(terms))))) or known.fixed != terms.fixed:
            _terms[key] = known = terms
        return known

    def __repr__(self) -> str:
        return f"Plan({self.internal.op.name}, {self.impl}, {self.internal.problem})"
