"""The autotuner: it throws out the candidates that are wrong, and times the rest."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from gpurt import settings
from gpurt.errors import CompileError, DeviceError, RedzoneError, UnsupportedError
from gpurt.ops import trials
from gpurt.ops.outputs import arrays_of
from gpurt.ops.protocol import Implementation, Problem, Runner
from gpurt.runtime import buffers, redzones
from gpurt.runtime.arrays import Array

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_ROUNDS = 7
_HOPELESS = 1.5  # times the best, after one round
_NOISE = 1.01  # the default stays unless another beats it by more
_FLUSH_BYTES = 128 << 20

_tuning: ContextVar[bool] = ContextVar("gpurt_tuning", default=False)


class Candidate(NamedTuple):
    impl: str
    runner: Runner[Any]

    def __str__(self) -> str:
        return f"{self.impl} {self.runner.name}".rstrip()


class Outcome(NamedTuple):
    winner: Candidate
    notes: list[str]


def is_automatic() -> bool:
    value = settings.read("GPURT_AUTOTUNE")
    return bool(value and _SWITCH[settings.one_of(value, _SWITCH, "GPURT_AUTOTUNE")] and not _tuning.get())


def tune(
    problem: Problem,
    implementations: Mapping[str, Implementation[Any, Any]],
    eligible: Sequence[str],
    referees: Collection[str],
) -> Outcome:
    """``referees`` are asked only if the eligible implementations' candidates do not all agree."""

    def serving(names: Collection[str]) -> list[str]:
        return [name for name in names if not implementations[name].refusal(problem)]

    candidates = [
        Candidate(name, each) for name in serving(eligible) for each in implementations[name].runners(problem)
    ]
    if problem.device._is_host and len(candidates) == 1:  # trials would need a compiler, which NumPy does not
        return Outcome(candidates[0], ["tuned: it is the only candidate"])
    with _undisturbed():
        contest = _Contest(problem)
        for candidate in candidates:
            contest.vet(candidate)
        if len(contest.camps) != 1:
            for name in serving([name for name in referees if name not in eligible]):
                contest.vet(Candidate(name, next(implementations[name].runners(problem))))
        if not contest.camps and (unjudged := [each for each in contest.not_finite if each in candidates]):
            return Outcome(unjudged[0], ["not tuned: no implementation gives a finite result for random operands"])
        sound = [candidate for candidate in contest.majority() if candidate in candidates]
        for rejection in contest.rejections:
            settings.log().warning("autotuning %s: %s", problem, rejection)
        if not sound:
            raise DeviceError(f"no candidate for {problem} is right: {'; '.join(contest.rejections)}")
        times = contest.race(sound)
    winner = min(times, key=lambda candidate: times[candidate] * (1 if candidate is sound[0] else _NOISE))
    summary = f"tuned: {times[winner]:.4f} ms, the best of {len(sound)}; the first took {times[sound[0]]:.4f} ms"
    return Outcome(winner, [summary, *contest.rejections])


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    token = _tuning.set(True)
    try:
        with buffers.allocating_with(None), redzones.unguarded():
            yield
    finally:
        _tuning.reset(token)


class _Contest:
    def __init__(self, problem: Problem) -> None:
        self._output, self._stream = problem.output, problem.device.stream()
        self._operands = problem.operands(functools.partial(trials.random_array, stream=self._stream))
        self.camps: list[tuple[list[Array], list[Candidate]]] = []  # a result, and all who agree with it
        self.not_finite: list[Candidate] = []
        self.rejections: list[str] = []

    def vet(self, candidate: Candidate) -> None:
        try:
            with redzones.redzones():
                result = self._output.complete([], self._stream)
                trials.poison(arrays_of(result), self._stream)
                candidate.runner(self._operands, result, self._stream)
        except (RedzoneError, CompileError, UnsupportedError) as error:
            self.rejections.append(f"rejected {candidate}: {str(error).splitlines()[0]}")
            return
        mine = arrays_of(result)
        if not trials.agree(mine, mine, self._stream):
            self.not_finite.append(candidate)
            self.rejections.append(f"rejected {candidate}: its result is incomplete or not finite")
        elif camp := next((camp for theirs, camp in self.camps if trials.agree(theirs, mine, self._stream)), None):
            camp.append(candidate)
        else:
            self.camps.append((mine, [candidate]))

    def majority(self) -> list[Candidate]:
        """One implementation's candidates can share a fault, so independent ones count for more."""
        camps = [camp for _, camp in self.camps]
        largest = max(camps, key=lambda camp: (len({each.impl for each in camp}), len(camp)), default=[])
        outvoted = (each for camp in camps if camp is not largest for each in camp)
        self.rejections += [f"rejected {each}: its result disagrees with the others'" for each in outvoted]
        self.camps = []
        return largest

    def race(self, candidates: list[Candidate]) -> dict[Candidate, float]:
        """Median milliseconds, from a cold cache. The order rotates, since a card slows as it heats."""
        small, result = self._stream.device._is_small, self._output.complete([], self._stream)
        filler = buffers.allocate(self._stream, 0 if small else _FLUSH_BYTES)
        times: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
        for turn in range(1 if small else _ROUNDS):
            first = turn % len(candidates)
            for candidate in candidates[first:] + candidates[:first]:
                times[candidate].append(self._time(candidate, result, filler))
            best = min(map(min, times.values()))
            candidates = [each for each in candidates if min(times[each]) <= _HOPELESS * best or not turn] or candidates
        return {candidate: statistics.median(samples) for candidate, samples in times.items()}

    def _time(self, candidate: Candidate, result: Any, filler: buffers.Buffer) -> float:
        stream = self._stream
        for _ in range(8 if filler.nbytes else 0):  # long enough for the host to get ahead
            buffers.fill(stream, filler, filler.ptr, filler.nbytes)
        start = stream.record()
        candidate.runner(self._operands, result, stream)
        return stream.record().elapsed_ms(start)
