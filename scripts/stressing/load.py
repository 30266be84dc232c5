"""Threads on their own streams that share operands, drop them at once, and pass each other work."""

import collections
import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import gpurt as rt
from stressing import cases

THREADS = 8
_SAMPLES = 3  # of each shape, so that a stale result is a wrong one
_UNCHECKED = 12  # a check waits for the stream, so results gather first
_STALL_STEPS = 100_000

_STALL = """
extern "C" __global__ void stall(int steps) {
  for (volatile int step = 0; step < steps; step = step + 1) {}
}
"""


class Sample(NamedTuple):
    case: cases.Case
    on_host: list
    shared: list  # on the device, and only ever read
    expected: list

    @classmethod
    def of(cls, case, rng, device):
        operands = case.operands(rng)
        return cls(case, operands, cases.upload(operands, device), case.expected(operands))


class Worker:
    def __init__(self, device, samples, stall, seed):
        self._device, self._samples, self._stall, self._random = device, samples, stall, random.Random(seed)
        self._unchecked = []
        self.jobs, self.results = collections.deque(), collections.deque()  # from other workers
        self.calls, self.checked, self.failures = 0, 0, []

    def run(self, workers, calls, deadline):
        while self.calls < calls and time.monotonic() < deadline:
            # A stream is now and then replaced while it still has work, and while its results are in use.
            with contextlib.closing(self._device.stream()) as stream, stream:
                until = min(calls, self.calls + self._random.randrange(20, 2000))
                while self.calls < until and time.monotonic() < deadline:
                    self._step(workers)

    def finish(self):
        with self._device.stream():
            self._collect([self])
            self._check()

    def _step(self, workers):
        choice, samples = self._random.choice, self._random.choice(self._samples)
        if self._random.random() < 0.3:  # or the GPU would keep up with the host, and hide a missing wait
            self._stall.launch(1, 1, _STALL_STEPS)
        for _ in range(
            self._random.randint(1, 5)
        ):  # The first call of a shape may be traced, and later ones run its script.
            sample, owner = choice(samples), choice([self, self, choice(workers)])
            owner.jobs.append((sample, [self._operand(*each) for each in zip(*sample[1:3], strict=True)]))
        self._collect(workers)
        if len(self._unchecked) >= _UNCHECKED:
            self._check()

    def _operand(self, on_host, shared):
        draw = self._random.random()
        if draw < 0.05:
            return rt.asarray(on_host.copy(), device=self._device)
        return shared if draw < 0.5 else shared.astype(shared.dtype)

    def _collect(self, workers):
        for _ in range(len(self.jobs)):
            sample, arrays = self.jobs.popleft()
            self._random.choice([self, self._random.choice(workers)]).results.append((sample, sample.case.run(arrays)))
            self.calls += 1
            self._drop(arrays)
        for _ in range(len(self.results)):
            sample, arrays = self.results.popleft()
            self._unchecked.append((sample, [each.astype(each.dtype) for each in arrays]))
            self._drop(arrays)

    def _drop(self, arrays):
        """Memory that is freed too early is likely to be what these zeros overwrite."""
        sizes = [each.nbytes for each in arrays]
        arrays.clear()
        for nbytes in sizes:
            rt.zeros(nbytes, "uint8", self._device)

    def _check(self):
        while self._unchecked:
            sample, results = self._unchecked.pop()
            for index, (result, expected) in enumerate(zip(results, sample.expected, strict=True)):
                if not sample.case.is_right(result.numpy(), expected):
                    self.failures.append(f"result {index} of {sample.case} is wrong")
            self.checked += 1


def run(device, drawn, seed, calls, seconds):
    """Returns the failures. The seed fixes the data and each thread's random numbers, but not how threads mix."""
    started, rng = time.monotonic(), np.random.default_rng(seed)
    cases.compile_all(device, drawn)
    samples = [[Sample.of(case, rng, device) for _ in range(_SAMPLES)] for case in drawn]
    stall = rt.compile(_STALL, device=device)["stall"]
    workers = [Worker(device, samples, stall, seed * THREADS + index) for index in range(THREADS)]
    ready = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda worker: worker.run(workers, calls / THREADS, ready + seconds), workers))
        list(pool.map(Worker.finish, workers))
    made, checked = (sum(getattr(worker, count) for worker in workers) for count in ("calls", "checked"))
    times = f"{time.monotonic() - ready:.1f} s, after {ready - started:.1f} s to prepare"
    print(f"{THREADS} threads made {made:,} calls and checked {checked:,} in {times}")
    unchecked = [f"{made - checked} results were never checked"] * (made != checked)
    return [failure for worker in workers for failure in worker.failures] + unchecked
