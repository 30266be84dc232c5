"""The small blocks that a stream keeps. The stand-in poisons what is freed, and refuses to free it twice."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import add, fill, kernels, run_python, stall

import gpurt as rt
from gpurt.runtime.core import allocation
from gpurt.runtime.core.block_cache import MOST_BLOCKS, MOST_BYTES, size_class


@pytest.fixture
def held(device, monkeypatch):
    """The addresses that the pool has given out during the test, and not had back."""
    allocation.reclaim(device.internal.default_stream)
    driver, found = device.internal.driver, set()
    from_pool, free = driver.allocate, driver.free

    def noting_allocate(nbytes, stream):
        found.add(ptr := from_pool(nbytes, stream))
        return ptr

    def noting_free(ptr, stream):
        found.discard(ptr)
        free(ptr, stream)

    monkeypatch.setattr(driver, "allocate", noting_allocate)
    monkeypatch.setattr(driver, "free", noting_free)
    return found


def allocate(stream, nbytes):
    return rt.Buffer(allocation.allocate(getattr(stream, "internal", stream), nbytes, capturing=False))


def drop_one(stream, nbytes=256):
    return allocate(stream, nbytes).ptr


def run_out_of_memory(device):
    with pytest.raises(rt.OutOfMemoryError):
        device.allocate(2**50)


def test_small_sizes_are_rounded_up_by_at_most_a_quarter_to_a_few_classes():
    sizes = [*range(513, 5000), *range(5000, MOST_BYTES, 997), MOST_BYTES]
    assert all(size <= size_class(size) == size_class(size_class(size)) <= 1.25 * size for size in sizes)
    assert len(set(map(size_class, sizes))) == 4 * 13
    assert [size_class(size) for size in (0, 1, 512, MOST_BYTES + 1)] == [512, 512, 512, MOST_BYTES + 1]


def test_a_block_is_reused_only_in_its_size_class_and_on_its_stream(device, held):
    stream, other = device.stream(), device.stream()
    ptr = drop_one(stream, 1000)
    assert held == {ptr}
    assert ptr not in (drop_one(stream, 896), drop_one(stream, 1025), drop_one(other, 1000))
    first, second = allocate(stream, 897), allocate(stream, 1024)
    assert first.nbytes == 897
    assert first.ptr == ptr != second.ptr


def test_only_the_latest_few_small_blocks_are_kept(device, held):
    stream = device.stream()
    blocks = [allocate(stream, MOST_BYTES) for _ in range(MOST_BLOCKS + 3)]
    dropped = [block.ptr for block in blocks]
    for block in blocks:
        block.close()
    drop_one(stream, MOST_BYTES + 1)
    assert held == set(dropped[3:])


def test_reuse_waits_for_a_reader_on_another_stream(device):
    total, home, reader = rt.zeros(64, "float32", device), device.stream(), device.stream()
    with home:
        fill(source := rt.empty(64, "float32", device), 3)
        stall(device, reader)
        add(total, source, reader)
        ptr = source.ptr
        del source
        fill(again := rt.empty(64, "float32", device), 9)
    assert again.ptr == ptr
    assert (again.numpy() == 9).all()
    assert (total.numpy() == 3).all()


@pytest.mark.parametrize("end", ["close", "drop", "cycle", "reclaim", "reclaim in a capture"])
def test_cached_blocks_go_back_after_the_work_that_uses_them(device, held, end):
    total, stream = rt.zeros(64, "float32", device), device.stream()
    device.synchronize()
    with stream:
        fill(source := rt.empty(64, "float32", device), 3)
        stall(device, stream)
        device.internal.driver.copy(total.ptr, source.ptr, total.nbytes, stream.handle)
    for kernel in kernels(device).values():
        kernel._loaded[1].keeper.usage.readers.discard(stream.internal)  # Code keeps its streams alive.
    ptr, alive, cycle = source.ptr, weakref.ref(stream.internal), [source] if end == "cycle" else []
    del source
    assert ptr in held
    if end == "close":
        stream.close()
    elif end == "reclaim":
        run_out_of_memory(device)
    elif end == "reclaim in a capture":
        with stream.capture():
            run_out_of_memory(device)
    elif end == "drop":
        del stream
        assert alive() is None
    else:
        cycle += [stream, cycle]
        del stream, cycle
        gc.collect()
    assert ptr not in held
    device.internal.side_stream.synchronize()  # nothing else orders the copy before the read
    assert (total.numpy() == 3).all()


def test_running_out_of_memory_empties_every_stream(device, held):
    streams = [device.internal.default_stream, device.stream(), device.stream()]
    assert {drop_one(stream) for stream in streams} == held
    run_out_of_memory(device)
    assert not held


def test_a_capture_takes_none_of_its_streams_blocks(device):
    stream = device.stream()
    earlier, cached = allocate(stream, 1024), drop_one(stream)
    with stream.capture():
        dropped = earlier.ptr
        earlier.close()
        inside = [device.allocate(256), rt.empty(256, "uint8", device), rt.empty(1024, "uint8", device)]
    assert not {cached, dropped} & {each.ptr for each in inside}


def test_a_stream_that_has_vanished_gives_its_blocks_back(device, held):
    handle = device.internal.driver.create_stream(0)
    stream = device.internal.borrow(handle)
    assert drop_one(stream) == drop_one(stream)
    blocks = [allocate(stream, 256) for _ in range(MOST_BLOCKS + 2)]
    device.internal.driver.destroy_stream(handle)
    blocks.clear()
    allocation.reclaim(device.internal.default_stream)
    assert not held


def test_a_block_that_arrives_as_its_stream_closes_goes_back(device, held):
    stream = device.stream()
    ptr = device.internal.driver.allocate(256, stream.handle)
    stream.close()
    stream.internal.blocks.keep(stream.internal, ptr, 256)
    assert not held


def test_threads_and_the_collector_never_share_or_lose_a_block(device, held):
    stream, owners = device.stream(), {}

    def churn(_):
        for turn in range(400):
            cycle = [allocate(stream, 1024 * (1 + turn % 24))]
            assert owners.setdefault(cycle[0].ptr, threading.get_ident()) == threading.get_ident()
            drop_one(stream, 1024 * (1 + turn % 3))
            del owners[cycle[0].ptr]
            cycle.append(cycle if turn % 2 else None)
            if turn % 50 == 0:
                drop_one(other := device.stream())
                device.internal.empty_block_caches()
                other.close()

    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(1e-6), gc.set_threshold(5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(4)))
    finally:
        sys.setswitchinterval(interval), gc.set_threshold(*thresholds)
    gc.collect()
    stream.close()
    assert not held


def test_a_forked_child_gets_none_of_its_parents_blocks(gpu):
    said = run_python(f"""
        import os, gpurt as rt
        device = rt.device("{gpu}")
        ptr = device.allocate(256).ptr
        if not os.fork():
            try:
                device.allocate(256)
            except rt.DeviceError:
                print("refused", flush=True)
            os._exit(0)
        os.wait()
        print(device.allocate(256).ptr == ptr)
    """)
    assert said.split() == ["refused", "True"]
