"""Another library's graph must outlive whatever gpurt drops or evicts."""

import contextlib
import gc

import numpy as np
import pytest
from support import BF16, FILL, FP8, add, fill, poisoned

import gpurt as rt
from gpurt.dispatch import calls


@contextlib.contextmanager
def foreign_capture(stream):
    """A capture by the driver alone. It yields a function that launches the graph."""
    driver, graph, memory = stream.device.internal.driver, [], []

    def allocate(nbytes, _):
        memory.append(stream.device.allocate(nbytes))
        return memory[-1]

    def replay():
        stream.device.synchronize()
        driver.launch_graph(graph[0], stream.handle)
        stream.synchronize()
        return memory

    stream.device.blaslt(stream)  # a hipBLASLt handle cannot be made during a capture
    driver.begin_capture(stream.handle)
    try:
        with rt.allocator(allocate):
            yield replay
    finally:
        graph.append(driver.end_capture(stream.handle))


def reuse_freed_memory(gpu, data):
    gc.collect()
    gpu.synchronize()
    return [(rt.Scaled(data, 1.0), rt.asarray(np.float32(1), device=gpu)) for _ in range(40)]


def test_it_keeps_the_numbers_that_were_given_as_scales(gpu):
    data, wide = (rt.asarray(np.ones((16, 16)), dtype, gpu) for dtype in (FP8[0], BF16))
    product, codes, narrow = (poisoned((16, 16), dtype, gpu) for dtype in (BF16, FP8[0], FP8[0]))
    stream, earlier = gpu.stream(), rt.Scaled(data, 0.5)
    with foreign_capture(stream) as replay:
        rt.matmul(earlier, rt.Scaled(data, 0.5).T, out=product, stream=stream)
        rt.quantize(wide, FP8[0], scale=0.25, out=codes, stream=stream)
        rt.matmul(wide, wide, out_dtype=FP8[0], out_scale=4.0, out=narrow, stream=stream)
    del earlier
    others = reuse_freed_memory(gpu, data)
    replay()
    assert [np.unique(each.numpy().astype("f4")).tolist() for each in (product, codes, narrow)] == [[4]] * 3
    assert all(scaled.scale.numpy() == 1 for scaled, _ in others)


@pytest.mark.parametrize("launches_before", [0, 3])
def test_it_keeps_a_module_that_was_dropped(gpu, launches_before, monkeypatch):
    array, stream, kernel = rt.zeros(8, "float32", gpu), gpu.stream(), rt.compile(FILL, device=gpu)["fill"]
    unloaded = []
    monkeypatch.setattr(gpu.internal.driver, "unload_module", unloaded.append)  # Only this kernel's module will use it.
    for _ in range(launches_before):
        kernel.launch(1, 8, array, 1.0, 8, stream=stream)
    with foreign_capture(stream) as replay:
        kernel.launch(1, 8, array, 3.0, 8, stream=stream)
    del kernel
    gc.collect()
    replay()
    assert not unloaded
    assert (array.numpy() == 3).all()


def test_a_stream_that_has_not_joined_it_may_not_use_what_it_writes(gpu):
    written, total, stream, other = rt.zeros(8, "float32", gpu), rt.zeros(8, "float32", gpu), gpu.stream(), gpu.stream()
    fill(written, 1, stream)
    with foreign_capture(stream) as replay:
        fill(written, 3, stream)
        with pytest.raises(rt.UnsupportedError, match="writes this array"):
            add(total, written, other)
    replay()
    add(total, written, other)
    assert (total.numpy() == 3).all()


def test_it_keeps_a_cudnn_plan_that_was_evicted(torch, torch_gpu):
    import gpurt.torch
    from gpurt.ops.attention import cudnn

    q, k, v = torch.randn(3, 2, 4, 512, 64, device=torch_gpu, dtype=torch.bfloat16)
    expected = gpurt.torch.attention(q, k, v, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = gpurt.torch.attention(q, k, v, causal=True)
    cudnn.build.cache_clear()
    calls.forget_scripts()
    for length in range(100, 104):
        gpurt.torch.attention(q[:, :, :length], k, v, causal=True)
        gc.collect()
        rt.device(str(torch_gpu)).synchronize()
    out.fill_(torch.nan)
    graph.replay()
    assert torch.equal(out, expected)
