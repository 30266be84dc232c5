"""After close(), every public method either needs no handle or says that the object is closed."""

import functools
import itertools

import numpy as np
import pytest
from support import add, fill, stall

import gpurt as rt
from gpurt.runtime.core.resource import is_open


def enter(context):
    with context:
        pass


def assert_all_refused(closed, uses, harmless, kind):
    """``uses`` has a list of calls for each public name. Nothing new can be left out."""
    public = {name for name in dir(closed) if not name.startswith("_")} - {"internal"}
    assert public == {*uses, *harmless} - {"as an argument"}
    for call in itertools.chain(*uses.values()):
        with pytest.raises(ValueError, match=f"{kind} is closed"):
            call()
    for name in harmless:
        getattr(closed, name)
    assert repr(closed)


def a_graph(device):
    array = rt.zeros(4, "float32", device)
    with device.stream().capture() as graph:
        fill(array, 1)
    return graph


def test_a_stream(device):
    stream, array, graph = device.stream(), rt.zeros((4, 4), "float32", device), a_graph(device)
    event, plan = stream.record(), rt.plan(rt.matmul, array, array)
    for _ in range(3):
        rt.matmul(array, array, stream=stream)
    stream.close(), stream.close()
    uses = {
        "handle": [lambda: stream.handle, stream.__cuda_stream__],
        "record": [stream.record],
        "wait": [lambda: stream.wait(event)],
        "synchronize": [stream.synchronize],
        "query": [stream.query],
        "capture": [lambda: enter(stream.capture())],
        "as an argument": [
            lambda: enter(stream),
            lambda: fill(array, 1, stream),
            lambda: graph.launch(stream),
            lambda: array.astype("float16", stream=stream),
            lambda: array.copy_from(1, stream),
            lambda: rt.matmul(array, array, stream=stream),
            lambda: plan(array, array, stream=stream),
            *(lambda library=library: library(stream) for library in (device.blas, device.blaslt, device.cudnn)),
        ],
    }
    assert_all_refused(stream, uses, ["close", "device"], "Stream")
    event.synchronize()


def test_a_stream_that_is_closed_while_it_is_current(device):
    with device.stream() as stream:
        stream.close()
        with pytest.raises(ValueError, match="Stream is closed"):
            rt.zeros(4, "float32", device)
    assert not rt.zeros(4, "float32", device).numpy().any()


def interleave(monkeypatch, device, name, stream, action, after):
    """Run ``action`` at the driver's next such call on ``stream``, where another thread could."""
    call, handle = getattr(device.internal.driver, name), stream.handle

    def patched(given, *others):
        if given != handle:
            return call(given, *others)
        monkeypatch.undo()
        if not after:
            action()
        result = call(given, *others)
        if after:
            action()
        return result

    monkeypatch.setattr(device.internal.driver, name, patched)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("race", ["closed during a read", "read during the close", "closed during a free"])
def test_a_stream_may_be_closed_while_another_thread_uses_its_results(gpu, monkeypatch, race):
    first, second, total = gpu.stream(), gpu.stream(), rt.zeros(4, "float32", gpu)
    with first:
        array = rt.zeros(4, "float32", gpu)
        stall(gpu, first)
        fill(array, 5)
    if race == "read during the close":
        interleave(monkeypatch, gpu, "record", first, functools.partial(add, total, array, second), after=False)
        first.close()
    elif race == "closed during a read":
        interleave(monkeypatch, gpu, "is_capturing", first, first.close, after=True)
        add(total, array, second)
    else:
        add(total, array, second)
        interleave(monkeypatch, gpu, "is_capturing", first, first.close, after=True)
        del array
    assert not is_open(first.internal)
    assert (total.numpy() == 5).all()


def test_an_event(device):
    stream = device.stream()
    event, other = stream.record(), stream.record()
    event.close(), event.close()
    uses = {
        "handle": [lambda: event.handle],
        "query": [event.query],
        "synchronize": [event.synchronize],
        "elapsed_ms": [lambda: event.elapsed_ms(other), lambda: other.elapsed_ms(event)],
        "as an argument": [lambda: stream.wait(event), lambda: rt.device("cpu").stream().wait(event)],
    }
    assert_all_refused(event, uses, ["close", "device"], "Event")


def test_a_graph(device):
    graph = a_graph(device)
    graph.launch()
    graph.close(), graph.close()
    assert_all_refused(graph, {"launch": [graph.launch]}, ["close", "device"], "Graph")
    device.synchronize()


def test_a_graph_cannot_be_closed_during_its_capture(device):
    array = rt.zeros(4, "float32", device)
    with device.stream().capture() as graph:
        fill(array, 1)
        with pytest.raises(ValueError, match="still being captured"):
            graph.close()
    graph.launch()
    assert (array.numpy() == 1).all()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_buffer_and_its_arrays(device, pinned):
    buffer, other = device.allocate(16, pinned), rt.zeros((2, 2), "float32", device)
    array = buffer.view((2, 2), "float32")
    buffer.close(), buffer.close()
    uses = {"ptr": [lambda: buffer.ptr], "view": [lambda: buffer.view(4, "uint8")]}
    assert_all_refused(buffer, uses, ["close", "device", "nbytes", "pinned"], "Buffer")
    uses = {
        "ptr": [lambda: array.ptr, lambda: array[1].ptr],
        "numpy": [array.numpy, array.T.numpy, lambda: np.asarray(array)],
        "astype": [lambda: array.astype("float32"), lambda: array.astype("float16")],
        "copy_from": [lambda: array.copy_from(1), lambda: array.copy_from(other), lambda: other.copy_from(array)],
        "view": [lambda: array.view("uint8").ptr],
        "reshape": [lambda: array.T.reshape(4), lambda: array.reshape(4).ptr],
        "as an argument": [
            array.__dlpack__,
            lambda: rt.asarray(array),
            lambda: fill(array, 1),
            lambda: rt.Scaled(rt.zeros((2, 2), "float8_e4m3fn", device), array),
            *[lambda: array.__cuda_array_interface__] * (device.backend != "cpu" and not pinned),
        ],
    }
    harmless = ["T", "mT", "transpose", "device", "dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"]
    assert_all_refused(array, uses, harmless, "Buffer")
