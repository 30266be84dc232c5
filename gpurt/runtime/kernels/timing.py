"""Times calls on the device, against each other."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gpurt import dtypes, layout
from gpurt.errors import UnsupportedError
from gpurt.jit.build import Variant
from gpurt.runtime.arrays import views
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core import allocation, current, devices, streams
from gpurt.runtime.core.current import ENTERED, StreamLike
from gpurt.runtime.core.devices import DeviceLike
from gpurt.runtime.core.events import Event
from gpurt.runtime.core.stream_state import StreamState
from gpurt.runtime.launch.launching import launch

Call: TypeAlias = Callable[[], object]

ROUNDS = 12
_ROUND_MS, _MOST_CALLS = 12.0, 40  # for each contestant in a round
_CYCLES_PER_MS, _RESOLUTION_MS = 2e6, 1e-3
_EVICTING_BYTES = 256 << 20  # several times any L2 cache
_THREADS, _BLOCKS_PER_MULTIPROCESSOR = 256, 16


class EvictArguments(NamedTuple):
    chunks: View
    count_: int


class StallArguments(NamedTuple):
    cycles: int


EVICT, STALL = Variant("timing/evict.cu", "evict", EvictArguments), Variant("timing/stall.cu", "stall", StallArguments)


class Timing(NamedTuple):
    """The time of one call in milliseconds, from ``benchmark``: its ``median_ms`` and its ``min_ms``."""

    median_ms: float
    min_ms: float


def benchmark(
    *calls: Call, device: DeviceLike = None, stream: StreamLike = None, rounds: int = ROUNDS, include_host: bool = False
) -> list[Timing]:
    """Time functions that take no arguments, and return a Timing for each. Each function is called many times.

    They must put their work on ``stream``, by default the current stream of ``device``. They take turns for ``rounds``
    rounds, and on a GPU each call starts with a cold L2 cache. The time that the device would wait for the host counts
    only with ``include_host``.

    It raises TypeError unless ``calls`` are one or more functions, and UnsupportedError during a graph capture.
    """
    if not calls or not all(map(callable, calls)):
        raise TypeError("benchmark takes one or more functions, such as lambda: gpurt.matmul(a, b)")
    if (rounds := layout.as_int(rounds, "rounds")) < 1:
        raise ValueError(f"rounds must be at least 1, not {rounds}")
    if device is None and (known := stream if isinstance(stream, streams.Stream) else next(iter(ENTERED.get()), None)):
        device = known.device
    chosen = current.resolve(stream, devices.device(device))
    if chosen.is_capturing():
        raise UnsupportedError("cannot time calls while a graph is being captured")
    with streams.public(chosen):
        timer = Timer(chosen)
        paces = [timer.pace(call) for call in calls]
        samples: list[list[float]] = [[] for _ in calls]
        for order in itertools.islice(orders(len(calls)), rounds):
            for index in order:
                count, head_start_ms = paces[index]
                samples[index] += timer.time(calls[index], count, 0 if include_host else head_start_ms)
    return [Timing(statistics.median(each), min(each)) for each in samples]


def orders(count: int) -> Iterator[list[int]]:
    """Orders in which each contestant takes every place, and follows every other, equally often.

    A GPU throttles on power, so whoever follows a frugal contestant gains up to a tenth.
    """
    zigzag = [(i + 1) // 2 * (1 if i % 2 else -1) for i in range(count)]
    for shift in itertools.count():
        order = [(shift + place) % count for place in zigzag]
        yield order
        yield order[::-1]


class Timer:
    """Times calls on one stream by the device's clock, each from a cold cache."""

    def __init__(self, stream: StreamState) -> None:
        self._stream, self._filler = stream, None
        if not stream.device.internal.is_small:  # The cpu device has no cache of its own, and no queue.
            with allocation.intercepted(None, None):
                self._filler = views.new(stream, (_EVICTING_BYTES,), dtypes.UINT8)

    def pace(self, call: Call) -> tuple[int, float]:
        """Warm the call up. Return the calls in a round, and the head start that keeps the host's time out of each."""
        device_ms = min(self.time(call, 3, head_start_ms=1)) or _RESOLUTION_MS
        began = time.perf_counter()
        spans = self._submit(call, 4)
        host_ms = (time.perf_counter() - began) * 1e3 / len(spans)
        return min(max(2, round(_ROUND_MS / device_ms)), _MOST_CALLS), max(0, 1.5 * host_ms - device_ms)

    def time(self, call: Call, count: int, head_start_ms: float) -> list[float]:
        if self._filler:
            launch(self._stream, STALL, 1, 1, StallArguments(int(count * head_start_ms * _CYCLES_PER_MS)))
        return [end.elapsed_ms(start) for start, end in self._submit(call, count)]

    def _submit(self, call: Call, count: int) -> list[tuple[Event, Event]]:
        stream, spans = self._stream, []
        blocks = _BLOCKS_PER_MULTIPROCESSOR * stream.device.info.multiprocessors
        for _ in range(count):
            if self._filler:
                launch(stream, EVICT, blocks, _THREADS, EvictArguments(self._filler, _EVICTING_BYTES // 16))
            start = Event(stream, timed=True)
            call()
            spans.append((start, Event(stream, timed=True)))
        return spans
