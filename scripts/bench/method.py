"""How contestants are timed, and the random data that they run on."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import gpurt as rt
from gpurt.runtime.kernels.timing import ROUNDS, orders

torch: Any = importlib.util.find_spec("torch") and importlib.import_module("torch")

PEAK_FLOPS = 800e12  # what an H100 or an H200 sustains in 16 bits
BURST, HOST_ROUNDS = 100, 10  # calls that are timed together, and such bursts for each round
_COPIED_BYTES = 2 << 30

_KERNELS = """
__device__ float uniform(unsigned long long x) {  // in (0, 1], from a hash of x
  x *= 0x9e3779b97f4a7c15ull;
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 29) * 0xd6e8feb86659fd93ull;
  return ((x >> 40) + 1) / 16777216.0f;
}

extern "C" __global__ void normal(float* out, long long count, unsigned long long seed, float sigma) {
  for (long long i = blockIdx.x * 256ll + threadIdx.x; i < count; i += gridDim.x * 256ll) {
    unsigned long long x = (seed << 44) + 2 * i;
    out[i] = sigma * sqrtf(-2 * logf(uniform(x))) * cosf(6.2831853f * uniform(x + 1));
  }
}
"""


class Contestant(NamedTuple):
    run: Callable[[], Any]
    error: Callable[[Any], float | dict[str, float]]  # of what it returns; errors with names become columns
    held_mebibytes: float = 0  # what it keeps between calls, if that counts towards its peak


class Suite(NamedTuple):
    title: str
    section: str  # of workloads.toml
    contestants: Callable[..., dict[str, Contestant]]  # given the track and a workload's fields
    ratios: Sequence[tuple[str, str]]  # how much faster the first is than the second
    derived: Callable[..., dict[str, float]] = lambda times, **shape: {}  # more columns, such as a floor
    worst_error: float = 4e-3  # rounding to bf16 alone gives 1.7e-3
    omits: Sequence[str] = ()  # workloads of its section
    clock: str = "device"  # or "host", "wall", or "both": the device's, with no head start for the host
    rounds: int = ROUNDS
    weighs: bool = False  # whether to report the most that a call takes from PyTorch's allocator
    outside_mean: Sequence[str] = ()  # workloads that the mean leaves out
    only_on_request: bool = False


def lattice(size: int, samples: int = 24) -> slice:
    """Some of an axis, its last element included."""
    return slice(None, None, -max(1, size // samples))


def exact(operand: rt.Array | rt.Scaled, *key: int | slice) -> Any:
    """Part of an operand's values, in float64."""
    if not isinstance(operand, rt.Scaled):
        return np.asarray(operand[key], np.float64)
    if not operand.block:
        return exact(operand.data, *key) * exact(operand.scale)
    parts = (*key, *[slice(None)] * 2)
    blocks = [
        np.arange(size)[part] // extent for size, part, extent in zip(operand.shape, parts, operand.block, strict=False)
    ]
    values = exact(operand.data, *key)
    return values * np.asarray(operand.scale)[np.ix_(*map(np.atleast_1d, blocks))].reshape(values.shape)


def distance(got: Any, expected: Any) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def peak_mebibytes(run: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@contextlib.contextmanager
def cudnn_settings_restored() -> Iterator[None]:
    """A suite may turn PyTorch's autotuning on, and importing vLLM turns cuDNN's attention off for the process."""
    with contextlib.ExitStack() as stack:
        if torch:
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        yield


def floor_ms(flops: float, nbytes: float) -> float:
    return 1e3 * max(flops / PEAK_FLOPS, nbytes / copy_bandwidth())


@functools.cache
def copy_bandwidth() -> float:
    """The bytes that a large copy reads and writes in a second, measured on the default device."""
    source, target = rt.zeros((_COPIED_BYTES // 4,), "float32"), rt.empty((_COPIED_BYTES // 4,), "float32")
    return 2e3 * _COPIED_BYTES / rt.benchmark(lambda: target.copy_from(source), rounds=2)[0].min_ms


class Track:
    """A device, ready for races. Contestants must run on ``stream``."""

    def __init__(self, device: rt.Device) -> None:
        self.device, self.stream = device, device.stream()
        self._kernels = rt.compile(_KERNELS, device=device)
        self._blocks = 16 * device.info.multiprocessors
        self._seeds = itertools.count(1)

    def normal(self, shape: tuple[int, ...], dtype: str, sigma: float = 1) -> rt.Array:
        values = rt.empty(shape, "float32", self.device)
        self._kernels["normal"].launch(self._blocks, 256, values, values.size, next(self._seeds), sigma)
        return values.astype(dtype)

    def race(self, contestants: Mapping[str, Callable[[], object]], rounds: int, counts_host: bool) -> dict[str, float]:
        """Each one's median in milliseconds."""
        timings = rt.benchmark(*contestants.values(), stream=self.stream, rounds=rounds, include_host=counts_host)
        return {name: timing.median_ms for name, timing in zip(contestants, timings, strict=True)}

    def race_on_host(self, contestants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
        """Each one's median in microseconds, over bursts that are too short to fill the launch queue."""
        times: dict[str, list[float]] = {name: [] for name in contestants}
        for name in _turns(list(contestants), HOST_ROUNDS * rounds):
            self.device.synchronize()
            times[name].append(1e6 * timeit.timeit(contestants[name], number=BURST) / BURST)
        return {name: statistics.median(samples) for name, samples in times.items()}

    def race_by_wall_clock(self, contestants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
        """Each one's median in milliseconds, from an idle device to an idle device."""
        times: dict[str, list[float]] = {name: [] for name in contestants}
        self.device.synchronize()
        for name in _turns(list(contestants), rounds):
            began = time.perf_counter()
            contestants[name]()
            self.device.synchronize()
            times[name].append(1e3 * (time.perf_counter() - began))
        return {name: statistics.median(samples) for name, samples in times.items()}


def _turns(names: list[str], rounds: int) -> Iterator[str]:
    return (names[index] for order in itertools.islice(orders(len(names)), rounds) for index in order)
