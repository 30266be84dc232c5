"""Each hand-over stalls the first stream, so that on a GPU a missing wait gives the wrong value."""

import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from support import add, fill, kernels, stall

import gpurt as rt
from gpurt.runtime.core import current


@pytest.fixture
def pair(device):
    arrays = rt.zeros(64, "float32", device), rt.zeros(64, "float32", device)
    device.synchronize()
    return arrays


def test_a_read_waits_for_a_write_on_another_stream(device, pair):
    (source, total), first, second = pair, device.stream(), device.stream(priority=-1)
    stall(device, first)
    fill(source, 3, first)
    add(total, source, second)
    assert (total.numpy() == 3).all()


def test_a_write_waits_for_a_read_on_another_stream(device, pair):
    (source, total), first, second = pair, device.stream(), device.stream()
    fill(source, 3)
    stall(device, first)
    add(total, source, first)
    fill(source, 5, second)
    assert (total.numpy() == 3).all()


def test_readers_do_not_wait_for_each_other(settled_gpu):
    gpu = settled_gpu
    source, one, other = (rt.zeros(64, "float32", gpu) for _ in range(3))
    first, second = gpu.stream(), gpu.stream()
    stall(gpu, first)
    add(one, source, first)
    add(other, source, second)
    second.synchronize()
    assert not first.record().query()


def test_memory_dropped_while_in_use_is_not_reused(device, pair):
    total, side = pair[0], device.stream()
    source = rt.asarray(np.full(64, 3, np.float32), device=device)
    stall(device, side)
    add(total, source, side)
    del source
    for _ in range(4):
        fill(rt.empty(64, "float32", device), 9)
    assert (total.numpy() == 3).all()


@pytest.mark.parametrize("as_handle", [False, True])
def test_work_on_a_closed_stream_is_still_waited_for(device, pair, as_handle):
    stream = device.stream()
    stall(device, stream)
    fill(pair[0], 3, stream.handle if as_handle else stream)
    stream.close()
    assert (pair[0].numpy() == 3).all()
    with pytest.raises(ValueError, match="Stream is closed"):
        fill(pair[0], 4, stream)


@pytest.mark.parametrize("wrap", [int, lambda handle: SimpleNamespace(cuda_stream=handle)], ids=["raw", "object"])
def test_a_foreign_stream_may_be_destroyed_after_the_call(device, wrap):
    handle = device.internal.driver.create_stream(0)
    array = rt.zeros(64, "float32", device)
    stall(device, wrap(handle))
    fill(array, 3, wrap(handle))
    device.internal.driver.destroy_stream(handle)
    assert (array.numpy() == 3).all()


def test_an_event_orders_raw_pointers(device, pair):
    (source, total), first, second = pair, device.stream(), device.stream()
    start = first.record()
    stall(device, first)
    fill(source, 3, first)
    end = first.record()
    second.wait(end)
    kernels(device)["add"].launch(1, 64, total, source.ptr, 64, stream=second)
    assert (total.numpy() == 3).all()
    assert end.elapsed_ms(start) > 0
    assert end.query()
    end.close(), end.close()
    with pytest.raises(ValueError, match="Event is closed"):
        second.wait(end)


def test_the_current_stream_nests_and_belongs_to_its_thread(device):
    outer, inner, seen = device.stream(), device.stream(), []
    with outer:
        with inner:
            assert current.resolve(None, device) is inner.internal
            thread = threading.Thread(target=lambda: seen.append(current.resolve(None, device).handle))
            thread.start(), thread.join()
        assert current.resolve(None, device) is outer.internal
    assert seen == [0] == [current.resolve(None, device).handle]


def test_the_stream_protocol_is_understood(device):
    stream = device.stream()

    class Foreign:
        def __cuda_stream__(self):
            return 0, stream.handle

    assert current.resolve(Foreign(), device) is stream.internal


def test_bad_streams_are_refused(pair):
    with pytest.raises(TypeError, match="not str"):
        fill(pair[0], 1, "default")
    with pytest.raises(ValueError, match="not a stream of"):
        fill(pair[0], 1, -5)
    with pytest.raises(ValueError, match="the stream is on cpu:1"):
        fill(pair[0], 1, rt.device("cpu:1").stream())


def test_long_lived_memory_does_not_keep_every_stream_alive(device, pair):
    alive = weakref.WeakSet()
    for _ in range(100):
        alive.add((stream := device.stream()).internal)
        add(rt.empty(64, "float32", device), pair[0], stream)
        stream.synchronize()
    gc.collect()  # A stream that is only garbage does not count.
    assert len(alive) <= 33


def test_a_cycle_of_streams_and_memory_is_collected_safely(device, pair):
    stream, source = device.stream(), rt.asarray(np.full(64, 3, np.float32), device=device)
    stall(device, stream)
    kernels(device)["add"].launch(1, 64, pair[0].ptr, source, 64, stream=stream)
    cycle = [stream, source]
    cycle.append(cycle)
    del stream, source, cycle
    gc.collect()
    fill(rt.empty(64, "float32", device), 9)
    device.synchronize()
    assert (pair[0].numpy() == 3).all()


def test_a_stream_can_be_constructed(device, monkeypatch):
    monkeypatch.setenv("GPURT_DEVICE", str(device))
    with rt.Stream() as stream:
        fill(array := rt.zeros(4, "float32"), 2)
    assert (stream.device, rt.Stream("cpu:1", priority=-1).device) == (device, rt.device("cpu:1"))
    assert array.internal.memory.usage.writer is stream.internal
    assert array.numpy().sum() == 8


def test_a_query_says_whether_work_is_left(device):
    stream = device.stream()
    stall(device, stream)
    assert stream.query() is (device.backend == "cpu")
    stream.synchronize()
    assert stream.query() is True
    with stream.capture(), pytest.raises(rt.UnsupportedError, match="captured"):
        stream.query()
    stream.close()
    with pytest.raises(ValueError, match="closed"):
        stream.query()
