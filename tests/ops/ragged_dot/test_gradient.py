"""The form in which the sizes split k."""

import numpy as np
import pytest
from ragged import assert_matches, gradient_reference, unless_hopper
from support import BF16, normal, poisoned

import gpurt as rt


def check(runner, sizes, m, k, n, *, dtype=BF16, out_dtype=None, lay_out=(np.asfortranarray, np.asarray), seed=0):
    """Runs with NaN in the output and past the last group."""
    device, impl = runner
    lhs, rhs = normal((m, k), dtype, seed), normal((k, n), dtype, seed + 1)
    covered = sum(max(int(size), 0) for size in sizes)
    lhs[:, covered:] = rhs[covered:] = np.nan
    operands = [rt.asarray(arrange(each), device=device) for arrange, each in zip(lay_out, (lhs, rhs), strict=True)]
    out = poisoned((len(sizes), m, n), out_dtype or dtype, device)
    rt.ragged_dot(
        *operands, rt.asarray(np.array(sizes, np.int64), device=device), out_dtype=out_dtype, out=out, impl=impl
    )
    assert_matches(out.numpy(), gradient_reference(lhs, rhs, sizes), k)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(BF16, None), (np.float16, np.float32), (np.float32, None)], ids=["bf16", "f16", "f32"]
)
@pytest.mark.every_chip
def test_types(runner, dtype, out_dtype):
    chosen = unless_hopper(runner) if dtype is np.float32 else runner
    check(chosen, [70, 0, 1, 133], 280, 210, 136, dtype=dtype, out_dtype=out_dtype)


def test_empty_groups_give_zeros(runner):
    check(runner, [8, 0, 8, 0], 32, 16, 32)
    check(runner, [0, 0], 32, 16, 32)


@pytest.mark.every_chip
def test_groups_of_every_length(runner):
    sizes = [*range(1, 20), 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129]
    check(runner, sizes, 32, sum(sizes), 16)


@pytest.mark.parametrize("lhs_order", [np.asfortranarray, np.asarray], ids=["lhs.T", "lhs"])
@pytest.mark.parametrize("rhs_order", [np.asfortranarray, np.asarray], ids=["rhs.T", "rhs"])
def test_any_memory_order_and_odd_sizes(runner, lhs_order, rhs_order):
    check(runner, [9, 0, 70], 67, 83, 43, lay_out=(lhs_order, rhs_order))


@pytest.mark.parametrize(
    ("sizes", "m", "k", "n"), [([1], 1, 1, 1), ([2, 3], 0, 5, 8), ([], 8, 5, 8), ([0, 0], 8, 0, 8)]
)
def test_edges(runner, sizes, m, k, n):
    check(runner if k and sizes else unless_hopper(runner), sizes, m, k, n)


@pytest.mark.every_chip
def test_wild_sizes_are_clipped(runner):
    check(runner, [5, -3, 2**40, 7], 32, 40, 16)
    check(runner, [2**31 - 1] * 70, 32, 40, 16)


@pytest.mark.every_chip
def test_many_groups(runner):
    sizes = np.zeros(130 if runner[0].internal.is_small else 4096, int)
    sizes[[0, 31, 32, 63, 64, 100, -1]] = [3, 1, 2, 70, 1, 5, 9]
    check(runner, sizes, 8, 95, 8)


def test_random_problems(runner):
    rng, on_gpu = np.random.default_rng(6), not runner[0].internal.is_small
    for seed in range(60 if on_gpu else 4):
        groups = int(rng.integers(1, 40 if on_gpu else 6))
        sizes = rng.integers(0, rng.choice([3, 40, 700 if on_gpu else 90]), groups) * (rng.random(groups) < 0.7)
        m, n = 8 * rng.integers(1, 80 if on_gpu else 20, 2)
        check(runner, sizes, int(m), max(1, sizes.sum() + int(rng.integers(-20, 20))), int(n), seed=seed)


@pytest.mark.parametrize("view", [lambda a: a.mT[:, :40, :72], lambda a: a[::-1, 1:41, 3:75], lambda a: a[:, :40, :72]])
def test_out_may_have_any_strides(runner, view):
    device, impl = runner
    lhs, rhs, whole = normal((50, 40), BF16).T, normal((50, 72), BF16, 1), poisoned((2, 80, 80), BF16, device)
    out = rt.ragged_dot(
        rt.asarray(lhs, device=device), rt.asarray(rhs, device=device), [20, 30], out=view(whole), impl=impl
    )
    assert_matches(out.numpy(), gradient_reference(lhs, rhs, [20, 30]), 50)
    assert np.isnan(whole.numpy()).sum() == whole.size - out.size


def test_a_nan_stays_in_its_own_group(runner):
    device, impl = runner
    lhs, rhs = normal((60, 32), BF16).T, normal((60, 16), BF16, 1)
    lhs[:, 21] = rhs[21] = np.nan
    out = rt.ragged_dot(rt.asarray(lhs, device=device), rt.asarray(rhs, device=device), [21, 1, 38], impl=impl).numpy()
    assert np.isnan(out).any(axis=(1, 2)).tolist() == [False, True, False]


def test_it_is_bit_identical_from_run_to_run_and_in_a_graph(runner):
    device, impl = runner
    k, side = (90, 32) if device.internal.is_small else (20_000, 1024)
    lhs, rhs = (rt.asarray(normal((k, side), BF16, seed), device=device) for seed in range(2))
    sizes = rt.asarray([0, 0, 0], device=device)
    with device.stream().capture() as graph:
        replayed = rt.ragged_dot(lhs.T, rhs, sizes, out_dtype="float32", impl=impl)
    sizes.copy_from([k // 7, k // 2, k // 3])
    graph.launch()
    for _ in range(3):
        again = rt.ragged_dot(lhs.T, rhs, sizes, out_dtype="float32", impl=impl).numpy()
        assert again.any()
        assert again.tobytes() == replayed.numpy().tobytes()


def test_expand(device):
    check((device, "expand"), [9, 0, 70], 67, 83, 43)
