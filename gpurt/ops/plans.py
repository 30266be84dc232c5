"""Plan: an op's implementation, chosen and prepared for one problem."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any, Generic, Self

from gpurt import settings
from gpurt.errors import OutOfMemoryError, UnsupportedError
from gpurt.ops import tuning, winners
from gpurt.ops.outputs import Output
from gpurt.ops.protocol import A, P
from gpurt.ops.repeats import Repeatable, Values
from gpurt.ops.tuning import Candidate
from gpurt.runtime import streams
from gpurt.runtime.streams import StreamLike

if TYPE_CHECKING:
    from gpurt.ops.dispatch import Op


class Plan(Repeatable, Generic[P, A]):
    """An op's implementation, chosen and prepared for operands of one shape, type and layout."""

    def __init__(self, op: Op[P, A], problem: P, impl: str, asked: str | None, strict: bool) -> None:
        self._op, self._problem, self._output = op, problem, problem.output
        self._asked, self._strict, self._preferences = asked, strict, op._preferences
        self._chosen = Candidate(impl, next(op.implementations[impl].runners(problem)))
        self._tuning: list[str] | None = None  # what the autotuner has to say, once it has been here
        self._recall()
        if settings.log().isEnabledFor(logging.DEBUG):
            settings.log().debug("%s", self.explain())

    @property
    def impl(self) -> str:
        return self._chosen.impl

    @property
    def workspace_bytes(self) -> int:
        return self._chosen.runner.workspace_bytes

    def explain(self) -> str:
        """What runs, and why each other implementation does not."""
        lines = [f"runs {self.impl}: {self._chosen.runner.description}", *(self._tuning or ())]
        for name, implementation in self._op.implementations.items():
            if name != self.impl:
                reason = self._op.reservation(name, self._problem) or implementation.refusal(self._problem)
                lines.append(f"{name} {reason or self._passed_over(name)}")
        return "\n  ".join([f"{self._op.name}: {self._problem}", *lines])

    def autotune(self) -> Self:
        """Time every candidate on random data, and from now on run the fastest that is right.

        The winner is stored on disk for similar shapes and later processes. If one is stored already,
        nothing is timed. It waits for the device.
        """
        if self._problem.device._is_capturing():
            raise UnsupportedError("cannot autotune while a graph is being captured; call autotune() before it")
        if self._tuning is None and not self._recall():
            self._tune()
        self._problem.device._forget_tapes()  # they hold the launches of the last choice
        return self

    def __call__(self, *operands: Any, out: Any = None, stream: StreamLike = None, **named: Any) -> Any:
        """Run it on array operands like those that it was planned for. Run-time sizes and strides may differ."""
        return self._call((operands, tuple(named.values()), out), tuple(named), stream)

    def _call_thoroughly(self, arrays: Values, options: Values, stream: StreamLike) -> tuple[Any, Output]:
        """``options`` are the names of the operands that were named."""
        (operands, named, out), fixed = arrays, self._problem.options()
        if repeated := fixed.keys() & options:
            raise TypeError(f"{self._op.name}: {min(repeated)} is fixed by the plan; pass it to gpurt.plan instead")
        problem, described = self._op.describe(*operands, **dict(zip(options, named, strict=True)), **fixed)
        plan = self if problem == self._problem else self._resized(problem)
        return plan._run(described, out, stream), plan._output

    def _resized(self, problem: P) -> Plan[P, A]:
        for (what, planned), given in zip(self._problem.fixed().items(), problem.fixed().values(), strict=True):
            if given != planned:
                raise ValueError(f"{self._op.name}: {what} is {given}, but this plan was made for {planned}")
        return self._op.choose(problem, self._asked, self._strict)

    def _run(self, operands: A, out: Any, stream: StreamLike) -> Any:
        device, output, inputs = self._problem.device, self._output, operands.arrays()
        given = [] if out is None else output.check(self._op.name, out, device, inputs)
        chosen = streams.resolve(stream, device, [array._buffer for array in (*inputs.values(), *given)])
        if self._tuning is None and tuning.is_automatic() and not chosen._is_capturing():
            self._tune_unasked()
        result = output.complete(given, chosen)
        if not output.is_empty:
            self._chosen.runner(operands, result, chosen)
        for array in given:
            array._buffer._note_write()
        return result

    def _passed_over(self, name: str) -> str:
        if self._asked and name not in self._op.choices[self._asked]:
            return f"could serve, but {self._asked} was {'asked for' if self._strict else 'preferred'}"
        if name not in self._op.automatic:
            return "could serve, but runs only on request"
        return f"could serve, but {self.impl} {'comes first' if self._tuning is None else 'won the tuning'}"

    def _eligible(self) -> tuple[str, ...]:
        if self._problem.device._is_host:  # where kernels are only emulated
            return (self.impl,)
        return self._op.choices[self._asked] if self._asked else self._unreserved()

    def _unreserved(self) -> tuple[str, ...]:
        return tuple([name for name in self._op.automatic if not self._op.reservation(name, self._problem)])

    def _key(self) -> str:
        return winners.key(self._problem.device, self._op.name, self._eligible(), self._problem.bucket())

    def _recall(self) -> bool:
        if not (winner := winners.load(self._key(), self._problem.device)):
            return False
        implementation = self._op.implementations.get(winner.impl)
        serves = implementation and not implementation.refusal(self._problem)
        runners = implementation.runners(self._problem) if implementation and serves else ()
        if runner := next((each for each in runners if each.name == winner.name), None):
            self._chosen, self._tuning = Candidate(winner.impl, runner), ["tuned earlier, on a similar shape"]
        return runner is not None

    def _tune(self) -> None:
        if self._output.is_empty:
            self._tuning = []
            return
        outcome = tuning.tune(self._problem, self._op.implementations, self._eligible(), self._unreserved())
        winners.store(
            self._key(), self._problem.device, winners.Winner(outcome.winner.impl, outcome.winner.runner.name)
        )
        self._chosen, self._tuning = outcome

    def _tune_unasked(self) -> None:
        if self._problem.device._is_capturing():
            return
        try:
            self.autotune()
        except OutOfMemoryError as error:
            self._tuning = [f"not tuned: {error}"]
            settings.warn_once(f"{self._op.name}: there is not enough memory to autotune {self._problem}")

    def __repr__(self) -> str:
        return f"Plan({self._op.name}, {self.impl}, {self._problem})"
