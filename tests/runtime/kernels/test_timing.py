"""What benchmark does with its calls. The cpu device's clock is replaced, so no test depends on speed."""

import collections
import itertools

import pytest
from support import fill

import gpurt as rt
from gpurt.backends.cpu import driver
from gpurt.jit import sources
from gpurt.runtime.core import current
from gpurt.runtime.kernels import timing


def test_each_call_gets_its_own_median_and_minimum_without_the_warm_up(monkeypatch):
    now = [0.0]

    def taking(milliseconds):
        return lambda: now.append(now.pop() + next(milliseconds) / 1e3)

    monkeypatch.setattr(driver.time, "perf_counter", lambda: now[0])
    slow_start, uneven = itertools.chain([900], itertools.repeat(2)), itertools.cycle([5, 5, 1, 9, 5])
    timings = rt.benchmark(taking(slow_start), taking(uneven), device="cpu")
    assert timings == [pytest.approx(rt.Timing(2, 2)), pytest.approx(rt.Timing(median_ms=5, min_ms=1))]


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_contestant_follows_every_other_equally_often(count):
    orders = list(itertools.islice(timing.orders(count), 2 * count))
    pairs = collections.Counter(pair for order in orders for pair in itertools.pairwise(order))
    assert pairs == dict.fromkeys(itertools.permutations(range(count), 2), 2)


@pytest.mark.parametrize("is_entered", [False, True])
def test_the_calls_run_on_the_timed_stream(device, is_entered):
    array, stream, seen = rt.zeros(4, "float32", device), device.stream(), set()

    def call():
        seen.add(current.enclosing(device))
        fill(array, 3)

    with stream if is_entered else device.stream():
        (result,) = rt.benchmark(call, rounds=1, stream=None if is_entered else stream)
    assert (seen, array.numpy().sum()) == ({stream.internal}, 12)
    assert 0 <= result.min_ms <= result.median_ms


def test_bad_arguments(device):
    for calls in ((), (3,), ([print],)):
        with pytest.raises(TypeError, match="one or more functions"):
            rt.benchmark(*calls)
    with pytest.raises(ValueError, match="at least 1"):
        rt.benchmark(print, rounds=0)
    with device.stream().capture(), pytest.raises(rt.UnsupportedError, match="captured"):
        rt.benchmark(print)


@pytest.mark.parametrize("bits", [20, 62])
def test_the_stall_lasts_its_cycles_on_a_counter_that_wraps(bits):
    """RDNA 3's has 20 bits. This one advances by 1,000 when it is read, and at last jumps, to end any loop."""
    clock = f"""
        #undef GPURT_CPU
        #define stall(cycles) stall(long long* elapsed, cycles)
        #define clock64() ((*elapsed += 1000) < 1e8 ? *elapsed % (1ll << {bits}) : *elapsed << 20 | *elapsed / 1000)
    """
    elapsed = rt.zeros((1,), "int64", "cpu")
    rt.compile(clock + sources.read(timing.STALL.path), device="cpu")["stall"].launch(1, 1, elapsed, 5_000_000)
    assert elapsed.numpy()[0] == 5_001_000
