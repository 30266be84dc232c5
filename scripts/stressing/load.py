"""Threads on their own streams that share operands, drop them at once, and pass each other work."""

import collections
import contextlib
import functools
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

import gpurt as rt
from stressing import cases
from stressing.references import Values

THREADS, STALL_STEPS = 8, 100_000
_SAMPLES = 3  # of each shape, so that a stale result is a wrong one
_UNCHECKED = 12  # a check waits for the stream, so results gather first

_STALL = """
extern "C" __global__ void stall(int steps) {
  for (volatile int step = 0; step < steps; step = step + 1) {}
}
"""


class Sample(NamedTuple):
    case: cases.Case
    on_host: list[Values]
    shared: list[rt.Array]  # on the device, and only ever read
    expected: list[Values]

    @classmethod
    def of(cls, case: cases.Case, rng: np.random.Generator, device: rt.Device) -> Self:
        operands = case.operands(rng)
        return cls(case, operands, cases.upload(operands, device), case.expected(operands))


class Worker:
    def __init__(self, device: rt.Device, samples: list[list[Sample]], stall: Callable[[], None], seed: int) -> None:
        self._device, self._samples, self._stall, self._random = device, samples, stall, random.Random(seed)
        self._unchecked: list[tuple[Sample, list[rt.Array]]] = []
        # Other workers add to these two.
        self.jobs: collections.deque[tuple[Sample, list[rt.Array]]] = collections.deque()
        self.results: collections.deque[tuple[Sample, list[rt.Array]]] = collections.deque()
        self.calls, self.checked = 0, 0
        self.failures: list[str] = []

    def run(self, workers: Sequence[Self], calls: float, deadline: float) -> None:
        while self.calls < calls and time.monotonic() < deadline:
            # A stream is now and then replaced while it still has work, and while its results are in use.
            with contextlib.closing(self._device.stream()) as stream, stream:
                until = min(calls, self.calls + self._random.randrange(20, 2000))
                while self.calls < until and time.monotonic() < deadline:
                    self._step(workers)

    def finish(self) -> None:
        with self._device.stream():
            self._collect([self])
            self._check()

    def _step(self, workers: Sequence[Self]) -> None:
        choice, samples = self._random.choice, self._random.choice(self._samples)
        if self._random.random() < 0.3:  # or the GPU would keep up with the host, and hide a missing wait
            self._stall()
        # The first call of a shape may be traced, and later ones run its script.
        for _ in range(self._random.randint(1, 5)):
            sample, owner = choice(samples), choice([self, self, choice(workers)])
            owner.jobs.append((sample, [self._operand(*each) for each in zip(*sample[1:3], strict=True)]))
        self._collect(workers)
        if len(self._unchecked) >= _UNCHECKED:
            self._check()

    def _operand(self, on_host: Values, shared: rt.Array) -> rt.Array:
        draw = self._random.random()
        if draw < 0.05:
            return rt.asarray(on_host.copy(), device=self._device)
        return shared if draw < 0.5 else shared.astype(shared.dtype)

    def _collect(self, workers: Sequence[Self]) -> None:
        for _ in range(len(self.jobs)):
            sample, arrays = self.jobs.popleft()
            self._random.choice([self, self._random.choice(workers)]).results.append((sample, sample.case.run(arrays)))
            self.calls += 1
            self._drop(arrays)
        for _ in range(len(self.results)):
            sample, arrays = self.results.popleft()
            self._unchecked.append((sample, [each.astype(each.dtype) for each in arrays]))
            self._drop(arrays)

    def _drop(self, arrays: list[rt.Array]) -> None:
        """Memory that is freed too early is likely to be what these zeros overwrite."""
        sizes = [each.nbytes for each in arrays]
        arrays.clear()
        for nbytes in sizes:
            rt.zeros(nbytes, "uint8", self._device)

    def _check(self) -> None:
        while self._unchecked:
            sample, results = self._unchecked.pop()
            self.failures += sample.case.mistakes(results, sample.expected)
            self.checked += 1


def run(
    device: rt.Device, drawn: Sequence[cases.Case], seed: int, calls: float, seconds: float, stall_steps: int
) -> list[str]:
    """Returns the failures. The seed fixes the data and each thread's random numbers, but not how threads mix."""
    rng = np.random.default_rng(seed)
    samples = [[Sample.of(case, rng, device) for _ in range(_SAMPLES)] for case in drawn]
    stall = functools.partial(rt.compile(_STALL, device=device)["stall"].launch, 1, 1, stall_steps)
    workers = [Worker(device, samples, stall, seed * THREADS + index) for index in range(THREADS)]
    ready = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda worker: worker.run(workers, calls / THREADS, ready + seconds), workers))
        list(pool.map(Worker.finish, workers))
    made, checked = (sum(getattr(worker, count) for worker in workers) for count in ("calls", "checked"))
    print(f"{THREADS} threads made {made:,} calls and checked {checked:,} in {time.monotonic() - ready:.1f} s")
    unchecked = [f"{made - checked} results were never checked"] * (made != checked)
    return [failure for worker in workers for failure in worker.failures] + unchecked
