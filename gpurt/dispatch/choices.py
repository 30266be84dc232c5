"""Choice: the implementation and the runner that serve one problem."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from gpurt import settings, symbols
from gpurt.dispatch import ahead, calls, tuning, tuning_cache
from gpurt.dispatch.dry_runs import DryRun
from gpurt.dispatch.protocol import A, P
from gpurt.dispatch.tuning import Candidate
from gpurt.errors import OutOfMemoryError, UnsupportedError
from gpurt.operands import outputs

if TYPE_CHECKING:
    from gpurt.dispatch.op import Op


class Request(NamedTuple):
    """An implementation or an alias to try first. If it is strict, no other may serve."""

    name: str | None = None
    is_strict: bool = False


class Choice(Generic[P, A]):
    """The first runner of the first implementation that can serve, unless the autotuner has found a better one."""

    def __init__(self, op: Op[P, A], problem: P, request: Request) -> None:
        self.op, self.problem, self._asked = op, problem, request
        self.request = request if request.name and self._first in op.choices[request.name] else Request()
        self._tuning: list[str] | None = None  # what the autotuner has to say, once it has been here
        if not self._recall(from_disk=True):
            implementation = op.implementations[self._first]
            self._candidate = Candidate(implementation, next(iter(implementation.runners(problem))))

    @property
    def candidate(self) -> Candidate:
        if self._tuning is None:  # A similar problem may have been tuned since.
            self._recall(from_disk=False)
        return self._candidate

    def tune(self) -> None:
        if self.problem.device.internal.is_capturing():
            raise UnsupportedError("cannot autotune while a graph is being captured; call autotune() before it")
        if self._tuning is not None or ahead.is_compiling_ahead():
            return
        if outputs.is_empty(self.problem.output):
            self._tuning = []
            return
        if not self._recall(from_disk=True):
            eligible = sorted(self._eligible, key=lambda name: name != self._first)  # The default wins a near tie.
            self._candidate, self._tuning = tuning.tune(
                self.problem, self.op.implementations, eligible, self._unreserved
            )
            winner = tuning_cache.Winner(self._candidate.implementation.name, self._candidate.runner.name)
            tuning_cache.store(self.problem.device, self.op.name, repr(self._similarity()), winner)
        calls.forget_scripts()

    def tune_unasked(self) -> None:
        if self._tuning is None and not self.problem.device.internal.is_capturing():
            try:
                self.tune()
            except OutOfMemoryError as error:
                self._tuning = [f"not tuned: {error}"]
                settings.warn_once(f"{self.op.name}: there is not enough memory to autotune {self.problem}")

    def dry_run(self) -> DryRun:
        dry, (implementation, runner), output = DryRun(self.problem.device), self.candidate, self.problem.output
        if implementation.is_traceable and not outputs.is_empty(output):
            result = dry.result(output)
            runner(self.problem.operands(dry.placeholder), result, dry)
        return dry

    def explain(self) -> str:
        chosen, runner = self.candidate
        lines = [f"runs {chosen.name}: {'; '.join([runner.description, *self.dry_run().notes])}", *(self._tuning or ())]
        for name, each in self.op.implementations.items():
            if each is not chosen:
                lines.append(
                    f"{name} {each.reservation(self.problem) or each.refusal(self.problem) or self._passed_over(name)}"
                )
        return "\n  ".join([f"{self.op.name}: {self.problem}", *lines])

    @functools.cached_property
    def _first(self) -> str:
        """The default implementation. It is found only when needed, since that may build a library's plan."""
        op, request, refusals = self.op, self._asked, []
        asked = op.choices[request.name] if request.name else ()
        for name in dict.fromkeys(asked if request.is_strict else (*asked, *op.automatic)):
            each = op.implementations[name]
            # The reservation comes first, since a refusal may load a library.
            objection = name not in asked and (each.reservation(self.problem) or each.deferral(self.problem))
            if reason := objection or each.refusal(self.problem):
                refusals.append(f"{name} {reason}")
                continue
            if asked and name not in asked:
                reasons = "; ".join(refusals[: len(asked)])
                settings.warn_once(f"{op.name}: running {name}, not the preferred {request.name}: {reasons}")
            return name
        raise UnsupportedError(f"{op.name}: {'; '.join(refusals)}")

    def _passed_over(self, name: str) -> str:
        if self.request.name and name not in self.op.choices[self.request.name]:
            return f"could serve, but {self.request.name} was {'asked for' if self.request.is_strict else 'preferred'}"
        if name not in self.op.automatic:
            return "could serve, but runs only on request"
        chosen = self._candidate.implementation.name
        if self._tuning is None and (reason := self.op.implementations[name].deferral(self.problem)):
            return f"could serve, but {reason}"
        return f"could serve, but {chosen} {'comes first' if self._tuning is None else 'won the tuning'}"

    @functools.cached_property
    def _unreserved(self) -> tuple[str, ...]:
        return tuple(
            [name for name in self.op.automatic if not self.op.implementations[name].reservation(self.problem)]
        )

    @property
    def _eligible(self) -> tuple[str, ...]:
        if self.problem.device.internal.is_host:  # Kernels are only emulated there.
            return (self._first,)
        return self.op.choices[self.request.name] if self.request.name else self._unreserved

    def _similarity(self) -> tuple[Any, ...]:
        """Problems for which it prints the same share a winner."""
        return self._eligible, _as_tuples(self.problem.bucket())

    def _winner(self, from_disk: bool) -> tuning_cache.Winner | None:
        device, name, is_traced = self.problem.device, self.op.name, symbols.is_symbolic(self.problem)
        must_tune = is_traced and calls.tunes_unasked()
        if not tuning_cache.has_winners(device, name, from_disk) and not must_tune:  # Then a script need not look.
            return None
        # A script looks again at each new size. It is guarded on the answer, and so serves many buckets.
        look_up = functools.lru_cache(1024)(lambda similar: tuning_cache.load(device, name, repr(similar), from_disk))
        if not (winner := symbols.decide(look_up, self._similarity())) and must_tune:
            symbols.pin(self._similarity())  # This bucket could not be tuned, but another must be.
        return winner

    def _recall(self, from_disk: bool) -> bool:
        problem, winner = self.problem, self._winner(from_disk)
        implementation = self.op.implementations.get(winner.impl) if winner else None
        if not winner or not implementation or implementation.refusal(problem):
            return False
        runner: Any = next((each for each in implementation.runners(problem) if each.name == winner.name), None)
        if runner:
            self._candidate, self._tuning = Candidate(implementation, runner), ["tuned earlier, on a similar shape"]
        return runner is not None


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
