import gc

import numpy as np
import pytest
from support import FILL, add, fill, kernels, stall

import gpurt as rt
from gpurt import dtypes
from gpurt.runtime import views


def test_capture_runs_nothing_and_each_launch_runs_it_all(device):
    total, stream = rt.zeros(8, "float32", device), device.stream()
    with stream.capture() as graph:
        step = rt.empty(8, "float32", device)
        fill(step, 2)
        add(total, step)
    assert (total.numpy() == 0).all()
    graph.launch()
    graph.launch(device.stream())
    assert (total.numpy() == 4).all()


def test_a_graph_keeps_its_memory_and_code(device):
    total, buffer, stream = rt.zeros(8, "float32", device), device.allocate(32), device.stream()
    buffer.view(8, "float32").copy_from(3)
    with stream.capture() as graph:
        rt.compile(FILL, device=device)["add"].launch(1, 8, total, buffer, 8)
    buffer.close()
    gc.collect()
    others = [rt.asarray(np.full(8, 9, np.float32), device=device).astype("float32") for _ in range(8)]
    graph.launch()
    assert (total.numpy() == 3).all()
    assert all((other.numpy() == 9).all() for other in others)


def test_a_launch_waits_for_its_inputs(device):
    source, total = rt.zeros(8, "float32", device), rt.zeros(8, "float32", device)
    with device.stream().capture() as graph:
        add(total, source)
    side = device.stream()
    stall(device, side)
    fill(source, 3, side)
    graph.launch()
    graph.close()
    assert (total.numpy() == 3).all()
    with pytest.raises(ValueError, match="Graph is closed"):
        graph.launch()


def test_a_launch_goes_to_the_enclosing_stream_else_the_origin(device):
    array, origin, other = rt.zeros(8, "float32", device), device.stream(), device.stream()
    with origin.capture() as graph:
        fill(array, 1)
    graph.launch()
    assert array.internal.memory.usage.writer is origin.internal
    with other:
        graph.launch()
    assert array.internal.memory.usage.writer is other.internal
    origin.close()
    graph.launch()
    assert (array.numpy() == 1).all()


def test_another_stream_joins_by_waiting_for_an_event(device):
    source, total = rt.zeros(8, "float32", device), rt.zeros(8, "float32", device)
    origin, branch = device.stream(), device.stream()
    with origin.capture() as graph:
        branch.wait(origin.record())
        stall(device, branch)
        fill(source, 3, branch)
        add(total, source)
    assert (source.numpy() == 0).all()
    graph.launch()
    assert (total.numpy() == 3).all()
    fill(source, 5, branch)
    assert (source.numpy() == 5).all()


def test_memory_dropped_during_a_capture_does_not_join_it(device):
    stream = device.stream()
    with stream:
        earlier, total = rt.zeros(8, "float32", device), rt.zeros(8, "float32", device)
    with stream.capture() as graph:
        del earlier
        fill(total, 1)
    graph.launch(), graph.launch()
    assert (total.numpy() == 1).all()


@pytest.mark.parametrize(
    "action",
    [
        lambda stream, array, event: array.numpy(),
        lambda stream, array, event: stream.synchronize(),
        lambda stream, array, event: stream.device.synchronize(),
        lambda stream, array, event: stream.record().synchronize(),
        lambda stream, array, event: stream.wait(event),
        lambda stream, array, event: stream.capture().__enter__(),
        lambda stream, array, event: stream.close(),
    ],
)
def test_what_cannot_be_captured_raises_and_leaves_the_stream_usable(device, action):
    array, stream = rt.zeros(8, "float32", device), device.stream()
    event = stream.record()
    with pytest.raises(rt.UnsupportedError), stream.capture():
        action(stream, array, event)
    fill(array, 1, stream)
    assert (array.numpy() == 1).all()


def test_a_graph_copies_from_pinned_memory_but_not_from_ordinary_memory(gpu):
    array, pinned = rt.zeros(8, "float32", gpu), gpu.allocate(32, pinned=True).view(8, "float32")
    with gpu.stream().capture() as graph:
        array.copy_from(pinned)
        with pytest.raises(rt.UnsupportedError, match="pinned"):
            array.copy_from(np.ones(8, np.float32))
    for value in (1, 2):
        pinned.numpy()[:] = value
        graph.launch()
        assert (array.numpy() == value).all()


def test_an_earlier_event_stays_usable_during_a_capture_of_its_stream(device):
    stream, other, array = device.stream(), device.stream(), rt.zeros(4, "float32", device)
    fill(array, 1, stream)
    earlier = stream.record()
    with stream.capture() as graph:
        other.wait(earlier)
        earlier.synchronize()
        assert earlier.query()
        fill(array, 2)
    graph.launch()
    assert array.numpy().tolist() == [2] * 4


@pytest.mark.parametrize(
    "use",
    [
        lambda written, spare, other: written.astype("float16", stream=other),
        lambda written, spare, other: add(spare, written, other),
        lambda written, spare, other: fill(written, 1, other),
        lambda written, spare, other: rt.top_k(written[2:], 1, stream=other),
    ],
)
def test_a_stream_that_has_not_joined_may_not_use_what_the_capture_writes(device, use):
    written, read, spare = (rt.zeros(8, "float32", device) for _ in range(3))
    origin, other = device.stream(), device.stream()
    for _ in range(4):  # so that the quick paths know the call
        use(written, spare, other)
    with origin.capture() as graph:
        add(written, read)
        with pytest.raises(rt.UnsupportedError, match="writes this array"):
            use(written, spare, other)
        with other, pytest.raises(rt.UnsupportedError, match="writes this array"):
            np.asarray(written)
        fill(read, 3, other)  # the capture only reads it
    fill(written, 0)
    graph.launch()
    assert (written.astype("float16", stream=other).numpy() == 3).all()


def test_a_stream_that_has_not_joined_may_not_use_a_tensor_that_the_capture_writes(torch, torch_device, device):
    a, out = (torch.ones(8, 8, device=torch_device) for _ in range(2))
    with device.stream().capture():
        rt.matmul(a, a, out=out)
        with pytest.raises(rt.UnsupportedError, match="writes this array"):
            rt.matmul(a, out.T, stream=device.stream())


def test_a_number_holds_before_the_graph_that_saw_it_is_launched(device):
    data = rt.asarray(np.ones(4), "float8_e4m3fn", device)
    with device.stream().capture():
        scaled = rt.Scaled(data, 0.5)
    assert (scaled.dequantize().numpy() == 0.5).all()


def test_what_a_capture_writes_can_still_be_exported(gpu):
    with gpu.stream().capture() as graph:
        exported = rt.zeros(8, "float32", gpu).__dlpack__()
    graph.close()
    assert "dltensor" in repr(exported)


def test_memory_allocated_in_a_capture_is_ready_for_its_raw_address(gpu):
    """A capture takes blocks from the side stream's cache, and a raw address orders nothing."""
    side, total, stream = gpu.internal.side_stream, rt.zeros(8, "float32", gpu), gpu.stream()
    stall(gpu, side.handle)
    fill(earlier := rt.Array(views.new(side, (8,), dtypes.FLOAT32)), 9, side.handle)
    address = earlier.ptr
    del earlier
    with stream.capture() as graph:
        inside = gpu.allocate(32)
        kernels(gpu)["fill"].launch(1, 8, inside.ptr, 3.0, 8)
    assert inside.ptr == address
    graph.launch()
    stream.synchronize()
    add(total, inside)
    assert (total.numpy() == 3).all()
