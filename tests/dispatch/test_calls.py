"""Calls run from scripts. They must give the bits that the slow path gives, and refuse the same mistakes."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support import BF16, fill, normal, poisoned, stall

import gpurt as rt
from gpurt import catalog
from gpurt.dispatch import calls, registry, tuning_data
from gpurt.dispatch.op import Op
from gpurt.dispatch.reading import UnreadableError
from gpurt.dispatch.scripts import Call, Work
from gpurt.operands import ArrayOutput
from gpurt.runtime import importing


@pytest.fixture
def slow(monkeypatch):
    """The implementations that the slow path has chosen."""
    chosen, choose = [], Op.choose

    def noting(op, *arguments):
        chosen.append((candidate := choose(op, *arguments)).implementation.name)
        return candidate

    monkeypatch.setattr(Op, "choose", noting)
    return chosen


def untraced(monkeypatch, call):
    def refuse(*arguments):
        raise UnreadableError

    with monkeypatch.context() as patch:
        patch.setattr(calls, "read", refuse)
        return call()


def arrays_of(result):
    if isinstance(result, rt.Scaled):
        return result.data, result.scale
    return result if isinstance(result, tuple) else (result,)


def moved(operand, device):
    if isinstance(operand, rt.Scaled):
        return rt.Scaled(moved(operand.data, device), moved(operand.scale, device), operand.block)
    return rt.asarray(operand, device=device)


def bits(result):
    return [array.numpy().tobytes() for array in arrays_of(result)]


def ones(device, *shape):
    return rt.asarray(np.ones(shape, BF16), device=device)


def thrice(call):
    return [call() for _ in range(3)][-1]


@pytest.mark.parametrize("name", catalog.OPS)
def test_a_script_gives_the_slow_path_s_bits_at_other_addresses(gpu, name, slow, monkeypatch):
    op, examples = getattr(rt, name), registry.named(name).examples.to_check(True)
    for example in examples[:1] if gpu.internal.is_small else examples:
        first, second = ({key: moved(each, gpu) for key, each in example.arrays.items()} for _ in range(2))
        expected = untraced(monkeypatch, lambda: op(**first, **example.options))  # noqa: B023
        out = thrice(lambda: op(**first, **example.options))  # noqa: B023
        op(**first, **example.options, out=out)
        slow.clear()
        got = op(**second, **example.options)
        assert bits(got) == bits(expected), example.label
        tuning_data.poison([each.internal for each in arrays_of(got)], gpu.internal.default_stream)
        assert arrays_of(op(**second, **example.options, out=got))[0] is arrays_of(got)[0]
        assert (bits(got), slow) == (bits(expected), []), example.label


def test_one_script_serves_new_sizes_aliases_streams_and_captures(gpu, slow):
    values, stream = normal((200, 16), "f4"), gpu.stream()
    a, weights = moved(values, gpu), moved(normal((2, 16, 16), "f4", 1), gpu)

    def check(rows, result):
        first, second = weights.numpy().astype("f8")
        expected = np.concatenate([values[:7] @ first, values[7:rows] @ second])
        np.testing.assert_allclose(result.numpy(), expected, 1e-5, 1e-5)

    rt.ragged_dot(a[:100], weights, [7, 93])
    slow.clear()
    for rows, where in ((101, None), (150, stream), (199, stream.handle)):
        check(rows, rt.ragged_dot(a[:rows], weights, [7, rows - 7], stream=where))
    with stream.capture() as graph:
        captured = rt.ragged_dot(a[:77], weights, [7, 70])
    graph.launch()
    check(77, captured)
    for sizes, message in (([-1, 3], "none may be negative"), ([100, 1], "add up to 101")):
        with pytest.raises(ValueError, match=message):
            rt.ragged_dot(a[:100], weights, sizes)
    assert slow == []


def test_pieces_of_scratch_are_apart_whether_or_not_they_share_a_block(gpu):
    lhs, rhs = (normal(shape, "f4", seed) for seed, shape in enumerate([(9, 70), (70, 11)]))
    operands, sizes = (moved(lhs, gpu), moved(rhs, gpu), moved(np.array([30, 40], "i4"), gpu)), []
    expected = [lhs[:, part].astype("f8") @ rhs[part] for part in (slice(30), slice(30, None))]
    np.testing.assert_allclose(thrice(lambda: rt.ragged_dot(*operands)).numpy(), expected, 1e-5, 1e-5)
    with rt.allocator(lambda nbytes, stream: sizes.append(nbytes) or gpu.allocate(nbytes)):
        result = rt.ragged_dot(*operands)
    np.testing.assert_allclose(result.numpy(), expected, 1e-5, 1e-5)
    assert (len(sizes), sum(sizes)) == (3, result.nbytes + rt.plan(rt.ragged_dot, *operands).workspace_bytes)


def test_a_script_keeps_none_of_its_first_operands(gpu):
    x = ones(gpu, 4, 8)
    memories = [weakref.ref(each.internal.memory) for each in (x, *rt.top_k(x, 2))]
    del x
    gc.collect()
    assert [each() for each in memories] == [None] * 3


def test_a_plan_and_options_in_lists_are_traced(gpu, slow):
    x, w = ones(gpu, 1, 2, 2, 2, 8), ones(gpu, 8, 1, 1, 1, 8)
    for call in (lambda: rt.plan(rt.conv3d, x, w)(x, w=w), lambda: rt.conv3d(x, w, stride=[1, 1, 1])):
        thrice(call)
        slow.clear()
        assert ((call().numpy() == 8).all(), slow) == (True, [])


def test_any_change_but_an_address_is_another_call(gpu):
    a, b = moved(normal((8, 40), BF16), gpu), moved(normal((16, 16), BF16, 1), gpu)
    thrice(lambda: rt.matmul(a[:, :16], b))
    for lhs, rhs, alpha in [
        (a[:, 1:17], b, 1),
        (a[:, 8:24], b, 1),
        (a[:4, :16], b, 1),
        (a[:, :16], b.T, 1),
        (a[:, :16], b, 2),
    ]:
        expected = alpha * lhs.numpy().astype("f8") @ rhs.numpy().astype("f8")
        np.testing.assert_allclose(thrice(lambda: rt.matmul(lhs, rhs, alpha=alpha)).numpy(), expected, 2**-7, 1e-3)  # noqa: B023


def test_host_values_are_never_baked_in(gpu):
    lhs, rhs, sizes = ones(gpu, 4, 8), ones(gpu, 1, 8, 8), np.array([4])
    thrice(lambda: rt.ragged_dot(lhs, rhs, sizes))
    sizes[0] = 1
    assert rt.ragged_dot(lhs, rhs, sizes).numpy()[:, 0].tolist() == [8, 0, 0, 0]

    class Count:
        value = 1

        def __index__(self):
            return self.value

    k = Count()
    thrice(lambda: rt.top_k(lhs, k))
    k.value = 2
    assert rt.top_k(lhs, k)[0].shape == (4, 2)


def test_preferences_tuning_and_redzones_are_still_heeded(gpu, slow, monkeypatch, cache_dir):
    a = ones(gpu, 24, 24)

    def newly_runs():
        slow.clear()
        rt.matmul(a, a)
        return slow[0]

    thrice(lambda: rt.matmul(a, a))
    with rt.prefer(rt.matmul, "portable"):
        assert newly_runs() == "portable"
    with pytest.raises(rt.RedzoneError, match="a result"), rt.redzones():  # noqa: PT012
        result = rt.matmul(a, a).internal
        gpu.internal.default_stream.fill(result.memory, result.address + result.nbytes, 1)
    assert rt.plan(rt.matmul, a, a).autotune().impl == newly_runs()
    monkeypatch.setenv("GPURT_MATMUL", "blas")
    assert newly_runs() == "blas"


def test_mistakes_are_still_refused(gpu):
    memory, b, out = ones(gpu, 32, 16), ones(gpu, 16, 16), ones(gpu, 16, 16)
    thrice(lambda: rt.matmul(memory[:16], b, out=out))
    assert (rt.matmul(memory[:16], b, out=memory[16:]).numpy() == 16).all()
    assert (rt.matmul(memory[::2], b, out=memory[1::2]).numpy()[0] == 16).all()
    for first, second in ((0, 8), (8, 0), (8, 8)):
        with pytest.raises(ValueError, match="out overlaps a"):
            rt.matmul(memory[first : first + 16], b, out=memory[second : second + 16])
    read_only = out[:]
    read_only.internal.writable = False
    with pytest.raises(ValueError, match="read-only"):
        rt.matmul(memory[:16], b, out=read_only)
    rt.Buffer(b.internal.memory).close()
    with pytest.raises(ValueError, match="closed"):
        rt.matmul(memory[:16], b, out=out)


def test_a_script_waits_for_other_streams_and_can_be_captured(gpu):
    a, other, stream = rt.zeros((8, 8), "float32", gpu), gpu.stream(), gpu.stream()
    thrice(lambda: rt.matmul(a, a, stream=stream))
    stall(gpu, other)
    fill(a, 1, other)
    assert (rt.matmul(a, a, stream=stream).numpy() == 8).all()
    with stream.capture() as graph:
        out = rt.matmul(a, a)
    fill(a, 2)
    graph.launch()
    assert (out.numpy() == 32).all()


def test_threads_share_a_script(gpu):
    b, wrong = ones(gpu, 8, 8), []

    def work(value):
        a, outs = moved(np.full((8, 8), value, BF16), gpu), [poisoned((8, 8), BF16, gpu) for _ in range(60)]
        results = [rt.matmul(a, b, out=out) for out in outs]
        wrong.append(sum((result.numpy() != 8 * value).any() for result in results))

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert wrong == [0] * 4


def test_tensors(torch, torch_gpu, slow):
    def tensors():
        return [torch.randn(32, 32, device=torch_gpu) for _ in range(3)]

    a, b, out = tensors()
    thrice(lambda: rt.matmul(a, b, out=out))
    a, b, out = tensors()
    slow.clear()
    result = rt.matmul(a, b, out=out)
    assert (result.ptr, result.shape, result.strides, slow) == (out.data_ptr(), (32, 32), (128, 4), [])
    torch.testing.assert_close(out, (a.double() @ b.double()).float(), rtol=1e-5, atol=1e-4)

    with pytest.raises(ValueError, match="out overlaps b"):
        rt.matmul(a, b, out=b)
    with pytest.raises(ValueError, match="requires a gradient"):
        rt.matmul(a, b, out=out.clone().requires_grad_())
    with pytest.raises(TypeError, match="lazy view"):
        rt.matmul(torch._neg_view(a), b, out=out)
    b.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory of its own"):
        rt.matmul(a, b, out=out)


def test_a_new_thread_has_no_context_and_needs_none(gpu):
    x, found = moved(np.arange(8, dtype="f4"), gpu), []
    values, indices = thrice(lambda: rt.top_k(x, 1))
    thrice(lambda: rt.top_k(x[::-1], 1, out=(values, indices)))
    fill(values, 0)
    thread = threading.Thread(target=lambda: found.append(rt.top_k(x[::-1], 1, out=(values, indices))[0].numpy()))
    thread.start()
    thread.join()
    assert found == [7]


def scratch_path(work):
    """A function of one array that runs ``work(stream)`` and fills no result."""

    def prepare(varying, fixed):
        x, run = importing.view(varying[0], "x"), Work(lambda out, stream: work(stream), is_traceable=True)
        return Call("test", x.device, {"x": x}, ArrayOutput(x.shape, x.dtype), None, lambda stream: run)

    return calls.CallPath(prepare).call


def test_redzones_guard_scratch_that_would_reuse_a_larger_piece(device):
    def overrun(stream):
        stream.obtain(4096)
        small = stream.obtain(16)
        stream.fill(small, small.address, 17)

    call, x = scratch_path(overrun), ones(device, 2)
    call((x,), (), None)
    with pytest.raises(rt.RedzoneError, match="16 bytes"), rt.redzones():
        call((x,), (), None)


def test_a_call_that_fails_half_way_is_still_ordered_on_a_raw_stream(device):
    driver, x = device.internal.driver, ones(device, 2)
    call = scratch_path(lambda stream: stream.submit(int, ("not a number",), [], []))
    stream = device.internal.borrow(driver.create_stream(0))
    for _ in range(4):
        before = stream.latest
        with pytest.raises(ValueError, match="not a number"):
            call((x,), (), stream.handle)
        assert stream.latest is not before
    driver.destroy_stream(stream.handle)
