"""A repeated call is played from a tape. It must give the same bits, and refuse the same mistakes."""

import threading

import numpy as np
import pytest
from support import BF16, fill, normal, poisoned, run_python, stall

import gpurt as rt
from gpurt.ops import OPS, trials
from gpurt.ops.outputs import arrays_of
from gpurt.ops.plans import Plan
from gpurt.runtime import streams
from gpurt.runtime.rehearsals import UnrecordableError
from gpurt.runtime.tapes import Tape


@pytest.fixture
def thorough(monkeypatch):
    """The plans that have run, other than from a tape."""
    ran, run = [], Plan._run
    monkeypatch.setattr(Plan, "_run", lambda plan, *arguments: ran.append(plan) or run(plan, *arguments))
    return ran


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


@pytest.mark.parametrize("name", OPS)
def test_a_tape_gives_the_same_bits_at_other_addresses(gpu, name, thorough):
    op, impl = getattr(rt, name), "portable" if name.startswith("attention") else None
    examples = OPS[name].examples.to_check(True)
    for example in examples[:1] if gpu._is_small else examples:
        options = {key: value for key, value in example.options.items() if key != "planned_scale"}
        first, second = ({key: moved(each, gpu) for key, each in example.arrays.items()} for _ in range(2))
        expected, out = (op(**first, **options, impl=impl) for _ in range(2))
        thorough.clear()
        got = op(**second, **options, impl=impl)
        assert (bits(got), thorough) == (bits(expected), []), example.label
        thrice(lambda: op(**first, **options, impl=impl, out=out))  # noqa: B023
        trials.poison(arrays_of(got), gpu._default_stream)
        thorough.clear()
        op(**second, **options, impl=impl, out=got)
        assert (bits(got), thorough) == (bits(expected), []), example.label


def test_a_plan_and_options_in_lists_are_taped(gpu, thorough):
    x, w = ones(gpu, 1, 2, 2, 2, 8), ones(gpu, 8, 1, 1, 1, 8)
    for call in (lambda: rt.plan(rt.conv3d, x, w)(x, w=w), lambda: rt.conv3d(x, w, stride=[1, 1, 1])):
        thrice(call)
        thorough.clear()
        assert ((call().numpy() == 8).all(), thorough) == (True, [])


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


def test_preferences_tuning_and_redzones_are_still_heeded(gpu, thorough, monkeypatch, cache_dir):
    a = ones(gpu, 24, 24)

    def runs():
        thorough.clear()
        rt.matmul(a, a)
        return thorough[0].impl

    thrice(lambda: rt.matmul(a, a))
    with rt.prefer(rt.matmul, "portable"):
        assert runs() == "portable"
    with rt.redzones():
        assert runs() == "blaslt"
    assert rt.plan(rt.matmul, a, a).autotune().impl == runs()
    thrice(lambda: rt.matmul(a, a))
    monkeypatch.setenv("GPURT_MATMUL", "blas")
    assert runs() == "blas"


def test_mistakes_are_still_refused(gpu):
    memory, b, out = ones(gpu, 32, 16), ones(gpu, 16, 16), ones(gpu, 16, 16)
    thrice(lambda: rt.matmul(memory[:16], b, out=out))
    assert (rt.matmul(memory[:16], b, out=memory[16:]).numpy() == 16).all()
    for first, second in ((0, 8), (8, 0), (8, 8)):
        with pytest.raises(ValueError, match="out overlaps a"):
            rt.matmul(memory[first : first + 16], b, out=memory[second : second + 16])
    with pytest.raises(ValueError, match="read-only"):
        rt.matmul(memory[:16], b, out=rt.Array(out._buffer, out.ptr, out.shape, out.strides, out._type, False))
    b._buffer.close()
    with pytest.raises(ValueError, match="closed"):
        rt.matmul(memory[:16], b, out=out)


def test_a_tape_waits_for_other_streams_and_can_be_captured(gpu):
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


def test_threads_share_a_tape(gpu):
    b, wrong = ones(gpu, 8, 8), []

    def work(value):
        a, outs = moved(np.full((8, 8), value, BF16), gpu), [poisoned((8, 8), BF16, gpu) for _ in range(60)]
        results = [rt.matmul(a, b, out=out) for out in outs]
        wrong.append(sum((result.numpy() != 8 * value).any() for result in results))

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert wrong == [0] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda address: (address // 2).to_bytes(8, "little"), "arguments differ"),
        (lambda address: bytes(address >> 45), "launches differ"),
    ],
)
def test_what_is_not_a_plain_address_is_not_taped(arguments, message):
    like = rt.empty(4, "float32", "cpu")

    def call(rehearsal):
        rehearsal._submit(lambda stream, memory: None, arguments(rehearsal.placeholder(like).ptr), [], [])

    with pytest.raises(UnrecordableError, match=message):
        Tape(streams.resolve(None, like.device), call)


def test_tensors(torch, torch_gpu, thorough):
    def tensors():
        return [torch.randn(32, 32, device=torch_gpu) for _ in range(3)]

    a, b, out = tensors()
    thrice(lambda: rt.matmul(a, b, out=out))
    a, b, out = tensors()
    thorough.clear()
    result = rt.matmul(a, b, out=out)
    assert (result.ptr, result.shape, result.strides, thorough) == (out.data_ptr(), (32, 32), (128, 4), [])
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


def test_a_library_s_own_kernel_is_played_unless_other_threads_run(gpu):
    if gpu.info.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU, on which each of these is a single kernel")
    found = run_python("""
        import threading, numpy as np, gpurt as rt
        from gpurt.backends.cuda.driver import CudaDriver
        from support import BF16, normal
        seen, kept, look = [], [], CudaDriver.kernel_within
        CudaDriver.kernel_within = lambda *given: seen.append(look(*given)) or seen[-1]
        for m, k, n in [(64, 256, 256), (1024, 512, 2048), (24, 40, 56)]:
            if m == 24:
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            shapes = (m, k), (n, k), n
            for turn in range(2):  # at other addresses
                a, b, bias = there = [rt.empty(shape, BF16) for shape in shapes]
                kept.append((there, out := rt.empty((m, n), BF16)))
                for seed in range(7):
                    values = [normal(shape, BF16, seed + turn) for shape in shapes]
                    list(map(rt.Array.copy_from, there, values))
                    got = rt.matmul(a, b.T, bias=bias, out=out).numpy().astype("f8")
                    x, w, added = (each.astype("f8") for each in values)
                    np.testing.assert_allclose(got, x @ w.T + added, 2**-7, 1e-2)
            print(len(seen))
    """)
    assert found.split() == ["2", "4", "4"]


def test_part_of_an_address_is_not_taken_for_one():
    like = rt.empty(4, "float32", "cpu")

    def call(rehearsal):
        upper_half = rehearsal.placeholder(like).ptr.to_bytes(8, "little")[4:]
        rehearsal._submit(lambda stream, memory: None, bytes(4) + upper_half, [], [])

    with pytest.raises(UnrecordableError, match="arguments differ"):
        Tape(streams.resolve(None, like.device), call)


def test_a_new_thread_has_no_context_and_needs_none(gpu):
    x, found = moved(np.arange(8, dtype="f4"), gpu), []
    values, indices = thrice(lambda: rt.top_k(x, 1))
    thrice(lambda: rt.top_k(x[::-1], 1, out=(values, indices)))
    fill(values, 0)
    thread = threading.Thread(target=lambda: found.append(rt.top_k(x[::-1], 1, out=(values, indices))[0].numpy()))
    thread.start()
    thread.join()
    assert found == [7]
