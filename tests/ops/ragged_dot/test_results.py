import numpy as np
import pytest
from ragged import assert_matches, reference, unless_hopper
from support import BF16, normal, poison, poisoned, stall

import gpurt as rt


def check(
    runner, sizes, m, k, n, *, dtype=BF16, k_major=True, bias_type=None, out_dtype=None, sizes_type=np.int32, seed=0
):
    """Runs with NaN in the output, in unused rows and in the weights of empty groups."""
    device, impl = runner
    lhs = normal((m, k), dtype, seed)
    rhs = normal((len(sizes), n, k), dtype, seed + 1).mT if k_major else normal((len(sizes), k, n), dtype, seed + 1)
    bias = None if bias_type is None else normal((len(sizes), n), bias_type, seed + 2)
    lhs[sum(max(int(size), 0) for size in sizes) :] = np.nan
    rhs[np.array(sizes, float) <= 0] = np.nan

    lhs_there, rhs_there = rt.asarray(lhs, device=device), rt.asarray(rhs, device=device)
    sizes_there = list(sizes) if sizes_type is list else rt.asarray(np.array(sizes, sizes_type), device=device)
    options = {"bias": None if bias is None else rt.asarray(bias, device=device), "out_dtype": out_dtype}
    out = poisoned((m, n), out_dtype or dtype, device)
    assert rt.ragged_dot(lhs_there, rhs_there, sizes_there, **options, out=out, impl=impl) is out
    assert_matches(out.numpy(), reference(lhs, rhs, sizes, bias), k)


@pytest.mark.parametrize("k_major", [True, False], ids=["k-major", "n-major"])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=["bf16", "f16", "f32"])
@pytest.mark.parametrize("sizes", [[270, 0, 1, 130], [3, 0, 1, 40, 2, 0]], ids=["prefill", "decode"])
@pytest.mark.every_chip
@pytest.mark.with_cudnn
def test_types_and_memory_orders(runner, dtype, k_major, sizes):
    if runner[1] == "cudnn" and dtype is np.float32:
        pytest.skip("cudnn takes 16-bit operands only")
    check(
        unless_hopper(runner) if dtype is np.float32 else runner,
        sizes,
        sum(sizes) + 9,
        200,
        264,
        dtype=dtype,
        k_major=k_major,
    )


@pytest.mark.parametrize(
    ("bias_type", "out_dtype"), [(BF16, None), (np.float32, np.float32), (np.float16, np.float16)], ids=str
)
@pytest.mark.parametrize("n", [136, 43])
@pytest.mark.with_cudnn
def test_bias_and_output_types(runner, bias_type, out_dtype, n):
    check(runner, [70, 0, 301], 380, 72, n, bias_type=bias_type, out_dtype=out_dtype)


@pytest.mark.every_chip
@pytest.mark.with_cudnn
def test_every_tile_height(runner):
    sizes = [*range(1, 273, 16), *range(16, 273, 16)]
    check(runner, sizes, sum(sizes), 72, 16)


@pytest.mark.every_chip
def test_random_problems(runner):
    rng = np.random.default_rng(5)
    on_gpu = not runner[0].internal.is_small
    for seed in range(150 if on_gpu else 12):
        groups, tallest = int(rng.integers(1, 70)), int(rng.choice([3, 40, 700 if on_gpu else 90]))
        sizes = rng.integers(0, tallest, groups) * (rng.random(groups) < 0.7)
        k, n = 8 * int(rng.integers(1, 80 if on_gpu else 20)), 8 * int(rng.integers(1, 80 if on_gpu else 20))
        m = max(1, sizes.sum() + int(rng.integers(-20, 20)))
        check(runner, sizes, m, k, n, k_major=bool(seed % 2), seed=seed)


@pytest.mark.parametrize(
    ("sizes", "m", "k", "n"),
    [
        ([1, 1], 10, 16, 16),
        ([0, 0, 0], 70, 16, 24),
        ([0, 0], 0, 16, 16),
        ([2, 3], 5, 16, 0),
        ([1], 1, 1, 1),
        ([3500], 3500, 8, 300),
    ],
)
@pytest.mark.every_chip
def test_edges(runner, sizes, m, k, n):
    check(runner, sizes, m, k, n)


@pytest.mark.parametrize("bias_type", [None, BF16])
def test_nothing_to_sum(runner, bias_type):
    check(unless_hopper(runner), [56] * 4, 224, 0, 256, bias_type=bias_type)
    check(unless_hopper(runner), [], 5, 8, 8, bias_type=bias_type, sizes_type=list)


@pytest.mark.every_chip
@pytest.mark.with_cudnn
def test_k_of_1025(runner):
    check(runner, [20, 45], 65, 1025, 40, k_major=False)
    check(unless_hopper(runner), [20, 45], 65, 1025, 40, k_major=True)


@pytest.mark.parametrize("groups", [1023, 1024, 1025, 4096])
@pytest.mark.parametrize("sizes_type", [list, np.int64])
@pytest.mark.every_chip
def test_many_groups(runner, groups, sizes_type):
    sizes = np.zeros(groups, int)
    sizes[[0, 31, 32, 63, 64, 500, 959, 960, groups - 2, groups - 1]] = [3, 1, 2, 40, 1, 5, 1, 2, 7, 9]
    check(runner, sizes, 75, 8, 8, sizes_type=sizes_type)
    check(runner, sizes, 60, 8, 8, sizes_type=np.int32)


@pytest.mark.parametrize(
    ("sizes", "sizes_type"),
    [
        ([5, -3, 7], np.int32),
        ([50, 50, 50], np.int16),
        ([2**31 - 1] * 70, np.int32),
        ([-(2**63), 2**32 + 1, 5], np.int64),
        ([200, 3], np.uint8),
        ([2**63, 1], np.uint64),
    ],
)
@pytest.mark.every_chip
@pytest.mark.with_cudnn
def test_wild_sizes_on_the_device_are_clipped(runner, sizes, sizes_type):
    check(runner, sizes, 80, 16, 16, sizes_type=sizes_type)


VIEWS = {
    "padded": lambda a: a[..., 8:-8],
    "offset": lambda a: a[..., 1:-15],
    "every other": lambda a: a[..., ::2],
    "reversed": lambda a: a[::-1, ..., :-16],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("operand", ["lhs", "rhs", "bias", "out"])
@pytest.mark.with_cudnn
def test_any_strides_and_alignment(runner, operand, view):
    device, impl = unless_hopper(runner) if operand == "rhs" and view != "padded" else runner
    sizes = [30, 0, 67]
    shapes = {"lhs": (100, 16), "rhs": (3, 16, 16), "bias": (3, 16), "out": (100, 16)}
    values = {name: normal(shape, np.float16, len(name) + len(shape)) for name, shape in shapes.items()}
    arrays = {name: rt.asarray(value.copy(), device=device) for name, value in values.items()}
    whole = poisoned((*shapes[operand][:-1], 32), np.float16, device)
    arrays[operand] = VIEWS[view](whole)
    arrays[operand].copy_from(values[operand])

    strided_sizes = rt.asarray(np.repeat(sizes, 2), device=device)[::2]
    rt.ragged_dot(group_sizes=strided_sizes, **arrays, impl=impl)
    assert_matches(arrays["out"].numpy(), reference(values["lhs"], values["rhs"], sizes, values["bias"]), 16)
    assert np.isnan(whole.numpy()).sum() == whole.size // 2


@pytest.mark.with_cudnn
def test_transposed_and_broadcast_operands(runner):
    device, impl = runner
    lhs, rhs, sizes = normal((24, 90), BF16).T, normal((1, 24, 32), BF16, 1), [40, 50]
    one = rt.asarray(rhs, device=device)
    shared = rt.Array(one.internal.strided((2, 24, 32), (0, *one.strides[1:])))
    expected = reference(lhs, np.repeat(rhs, 2, 0), sizes)
    for weights, groups, chosen in [(one, [90], impl), (shared, sizes, unless_hopper(runner)[1])]:
        out = poisoned((32, 90), BF16, device).T
        rt.ragged_dot(rt.asarray(lhs, device=device), weights, groups, out=out, impl=chosen)
        assert_matches(out.numpy(), expected, 24)


@pytest.mark.with_cudnn
def test_a_nan_stays_in_its_own_row(runner):
    device, impl = runner
    lhs, rhs = normal((60, 24), BF16), normal((2, 24, 16), BF16, 1)
    lhs[21, 0] = np.nan
    out = rt.ragged_dot(rt.asarray(lhs, device=device), rt.asarray(rhs, device=device), [21, 39], impl=impl).numpy()
    assert np.isnan(out).any(axis=1).nonzero()[0].tolist() == [21]


def test_tf32_is_used_only_when_permitted(device):
    lhs, rhs = normal((200, 256), np.float32), normal((2, 256, 136), np.float32, 1)
    expected = reference(lhs, rhs, [90, 110])
    for weights in (rhs, np.ascontiguousarray(rhs.mT).mT):
        operands = rt.asarray(lhs, device=device), rt.asarray(weights, device=device), [90, 110]
        exact, reduced = (
            np.linalg.norm(rt.ragged_dot(*operands, precision=precision).numpy() - expected) / np.linalg.norm(expected)
            for precision in ("highest", "tf32")
        )
        assert exact < 1e-6
        assert reduced < 4e-4
        assert (reduced > 1e-5) == ("tf32" in device.info.matrix_types)


@pytest.mark.with_cudnn
def test_a_graph_replays_after_the_sizes_change_on_the_device(runner):
    device, impl = runner
    lhs, rhs = normal((300, 40), BF16), normal((3, 40, 136), BF16, 1)
    sizes = rt.asarray(np.array([100, 100, 100], np.int32), device=device)
    operands = rt.asarray(lhs.T.copy(), device=device).T, rt.asarray(rhs, device=device)
    with device.stream().capture() as graph:
        out = rt.ragged_dot(*operands, sizes, impl=impl)
        fixed = rt.ragged_dot(*operands, [1, 2, 3], impl=impl)
    del operands
    for values in ([100, 100, 100], [0, 299, 1], [7, 0, 0], [0, 0, 0], [300, 0, 0]):
        sizes.copy_from(values), out.copy_from(np.nan), fixed.copy_from(np.nan)
        graph.launch()
        assert_matches(out.numpy(), reference(lhs, rhs, values), 40)
        assert_matches(fixed.numpy(), reference(lhs, rhs, [1, 2, 3]), 40)


@pytest.mark.with_cudnn
def test_streams_run_at_once_and_operands_may_be_dropped(runner):
    device, impl = runner
    rhs, results = normal((3, 64, 264), BF16), []
    weights = rt.asarray(rhs, device=device)
    for seed, stream in enumerate([device.stream(), device.stream()] * 2):
        lhs = normal((400, 64), BF16, seed)
        there = rt.asarray(lhs, device=device).astype(BF16)
        stall(device, stream)
        results.append((lhs, rt.ragged_dot(there, weights, [seed, 300, 90], stream=stream, impl=impl)))
        del there
    for seed, (lhs, out) in enumerate(results):
        assert_matches(out.numpy(), reference(lhs, rhs, [seed, 300, 90]), 64)


def test_it_does_not_wait_for_the_device(settled_gpu):
    gpu = settled_gpu
    operands = rt.zeros((64, 64), BF16, gpu), rt.zeros((2000, 64, 64), BF16, gpu), [0] * 2000
    with gpu.stream() as stream:
        rt.ragged_dot(*operands)
        stall(gpu, stream)
        stalled = stream.record()
        rt.ragged_dot(*operands)
        assert not stalled.query()


def test_scratch_is_what_the_plan_says_and_is_never_read_unwritten(runner):
    device, impl = runner
    if impl == "numpy":
        device, impl = device, "fused"
    asked = []

    def counted(nbytes, stream):
        asked.append(nbytes)
        return poison(nbytes, stream)

    for k, scratch in [(24, 0), (21, 70 * 48)]:
        lhs, rhs = normal((70, k), BF16), normal((2, k, 16), BF16, 1)
        operands = [rt.asarray(each, device=device) for each in (lhs, rhs, np.array([30, 31]))]
        asked.clear()
        with rt.allocator(counted):
            out = rt.ragged_dot(*operands, impl=impl)
        assert sum(asked) - out.nbytes == scratch == rt.plan(rt.ragged_dot, *operands, impl=impl).workspace_bytes
        assert_matches(out.numpy(), reference(lhs, rhs, [30, 31]), k)


def test_sizes_pick_among_a_few_kernels(device):
    rhs = rt.zeros((8, 64, 64), BF16, device)
    plans = [
        rt.plan(rt.ragged_dot, rt.empty((m, 64), BF16, device), rhs, [0] * 8, impl="fused") for m in range(1, 999, 7)
    ]
    assert len({plan.internal.candidate.runner.name for plan in plans}) <= 3
