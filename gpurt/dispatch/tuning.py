"""The autotuner: it throws out the candidates that are wrong, and times the rest."""

import contextlib
import functools
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from gpurt import settings
from gpurt.dispatch import ahead, tuning_data
from gpurt.dispatch.calls import Arguments, CallPath
from gpurt.dispatch.protocol import Implementation, Problem, Runner
from gpurt.dispatch.scripts import Call, Work
from gpurt.errors import CompileError, DeviceError, RedzoneError, UnsupportedError
from gpurt.operands import outputs
from gpurt.operands.outputs import Output
from gpurt.runtime import Device, View
from gpurt.runtime.arrays import redzones
from gpurt.runtime.core import allocation
from gpurt.runtime.kernels.timing import Timer

_ROUNDS = 7
_HOPELESS = 1.5  # times the best, after two rounds
_NOISE = 1.01  # the default stays unless another beats it by more
_HEAD_START_MS = 1.0  # The host's time would otherwise decide between small kernels.

_tuning: ContextVar[bool] = ContextVar("gpurt_tuning", default=False)


class Candidate(NamedTuple):
    implementation: Implementation[Any, Any]
    runner: Runner[Any]

    def __str__(self) -> str:
        return f"{self.implementation.name} {self.runner.name}".rstrip()


class Outcome(NamedTuple):
    winner: Candidate
    notes: list[str]


def is_under_way() -> bool:
    """The parts of a candidate, such as a layer's products, must not start a tuning of their own."""
    return _tuning.get()


def tune(
    problem: Problem,
    implementations: Mapping[str, Implementation[Any, Any]],
    eligible: Sequence[str],
    references: Collection[str],
) -> Outcome:
    """``references`` are asked only if the eligible implementations' candidates do not all agree."""

    def serving(names: Collection[str]) -> list[Implementation[Any, Any]]:
        return [implementations[name] for name in names if not implementations[name].refusal(problem)]

    candidates = [Candidate(each, runner) for each in serving(eligible) for runner in each.runners(problem)]
    if problem.device.internal.is_host and len(candidates) == 1:  # Tuning data would need a compiler.
        return Outcome(candidates[0], ["tuned: it is the only candidate"])
    with _undisturbed():
        tuner = _Tuner(problem)
        tuner.compile(candidates)
        for candidate in candidates:
            tuner.verify(candidate)
        if len(tuner.groups) != 1:
            for reference in serving([name for name in references if name not in eligible]):
                tuner.verify(Candidate(reference, next(iter(reference.runners(problem)))))
        if not tuner.groups and (unverified := [each for each in tuner.not_finite if each in candidates]):
            return Outcome(unverified[0], ["not tuned: no implementation gives a finite result for random operands"])
        correct = [candidate for candidate in tuner.majority() if candidate in candidates]
        for rejection in tuner.rejections:
            settings.log().warning("autotuning %s: %s", problem, rejection)
        if not correct:
            raise DeviceError(f"no candidate for {problem} is right: {'; '.join(tuner.rejections)}")
        times = tuner.time_all(correct)
    winner = min(times, key=lambda candidate: times[candidate] * (1 if candidate is correct[0] else _NOISE))
    summary = f"tuned: {times[winner]:.4f} ms, the best of {len(correct)}; the first took {times[correct[0]]:.4f} ms"
    return Outcome(winner, [summary, *tuner.rejections])


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    token = _tuning.set(True)
    try:
        with allocation.intercepted(None, None):
            yield
    finally:
        _tuning.reset(token)


class _Tuner:
    def __init__(self, problem: Problem) -> None:
        self._output, self._stream = problem.output, problem.device.internal.create_stream()
        self._operands = problem.operands(functools.partial(tuning_data.random_array, stream=self._stream))
        self._paths: dict[Candidate, CallPath] = {}
        self.groups: list[tuple[list[View], list[Candidate]]] = []  # a result, and the candidates that agree with it
        self.not_finite: list[Candidate] = []
        self.rejections: list[str] = []

    def compile(self, candidates: list[Candidate]) -> None:
        result = outputs.allocated(self._output, self._stream)
        with ahead.compiling_ahead():
            for candidate in candidates:
                with contextlib.suppress(CompileError, UnsupportedError):  # Verifying reports it.
                    self._run(candidate, result)

    def verify(self, candidate: Candidate) -> None:
        try:
            with redzones.redzones():
                mine = outputs.allocated(self._output, self._stream)
                tuning_data.poison(mine, self._stream)
                self._run(candidate, mine)
        except (RedzoneError, CompileError, UnsupportedError) as error:
            self.rejections.append(f"rejected {candidate}: {str(error).splitlines()[0]}")
            return
        if not tuning_data.agree(mine, mine, self._stream):
            self.not_finite.append(candidate)
            self.rejections.append(f"rejected {candidate}: its result is incomplete or not finite")
            return
        for theirs, group in self.groups:
            if tuning_data.agree(theirs, mine, self._stream):
                group.append(candidate)
                return
        self.groups.append((mine, [candidate]))

    def majority(self) -> list[Candidate]:
        """The candidates that most implementations agree with. One implementation's candidates can share a fault."""
        groups = [group for _, group in self.groups]
        largest = max(groups, key=lambda group: (len({each.implementation for each in group}), len(group)), default=[])
        outvoted = (each for group in groups if group is not largest for each in group)
        self.rejections += [f"rejected {each}: its result disagrees with the others'" for each in outvoted]
        self.groups = []
        return largest

    def time_all(self, candidates: list[Candidate]) -> dict[Candidate, float]:
        """Median milliseconds, from a cold cache. The order rotates, since a card slows as it heats."""
        small, result = self._stream.device.internal.is_small, outputs.allocated(self._output, self._stream)
        timer = Timer(self._stream)
        for candidate in candidates:  # A first call is traced, which takes longer than the head start.
            self._run(candidate, result)
        times: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
        for turn in range(1 if small else _ROUNDS):
            first = turn % len(candidates)
            for candidate in candidates[first:] + candidates[:first]:
                times[candidate].append(self._time(candidate, result, timer))
            best = min(map(min, times.values()))
            candidates = [each for each in candidates if min(times[each]) <= _HOPELESS * best or not turn] or candidates
        return {candidate: statistics.median(samples) for candidate, samples in times.items()}

    def _time(self, candidate: Candidate, result: list[View], timer: Timer) -> float:
        return timer.time(lambda: self._run(candidate, result), 1, _HEAD_START_MS)[0]

    def _run(self, candidate: Candidate, result: list[View]) -> None:
        """Through a script, as a real call would, so that planning is not timed."""
        if candidate not in self._paths:
            self._paths[candidate] = CallPath(functools.partial(_prepare, candidate, self._stream.device, self._output))
        self._paths[candidate].call((), (self._operands, self._output.join(result)), self._stream)


def _prepare(candidate: Candidate, device: Device, output: Output, varying: Arguments, fixed: Arguments) -> Call:
    operands, out = fixed
    work = Work(functools.partial(candidate.runner, operands), candidate.implementation.is_traceable)
    return Call(str(candidate), device, operands.arrays(), output, out, lambda stream: work)
