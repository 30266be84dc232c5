"""What is particular to the Hopper kernel: its tiles, its two schedules, and where it is the default."""

import numpy as np
import pytest
from attention_support import assert_matches, operands, paged, reference, run, spoiled
from matmul_support import exact
from support import BF16, poison, poisoned

import gpurt as rt


def check(hopper, values, **options):
    """Scratch starts as NaN too. A refusal is a failure here."""
    given, limits = spoiled(values, options.get("lengths"), options.get("cu_seqlens")), dict(options)
    if page_size := limits.pop("page_size", None):
        *given[1:3], table = paged(*values[1:3], page_size, options["lengths"][1])
        options = limits | {"page_table": table}
    there = {name: rt.asarray(each, device=hopper) for name, each in options.items() if isinstance(each, np.ndarray)}
    inputs = [rt.asarray(each, device=hopper) for each in given[:3]]
    with rt.allocator(poison):
        results = rt.attention(*inputs, **options | there, return_stats=True, impl="hopper")
    assert_matches(results, *reference(*values, **limits))
    return rt.plan(rt.attention, *inputs, **options | there).explain()


@pytest.mark.parametrize("kind", ["dense", "lengths", "mask", "packed", "paged"])
@pytest.mark.parametrize("sizes", [(128, 128), (64, 64), (80, 72), (192, 128), (256, 256)], ids=str)
def test_random_calls(hopper, kind, sizes):
    rng = np.random.default_rng([len(kind), *sizes])
    for seed in range(6):
        batch, group = 1 if kind == "packed" else int(rng.integers(1, 4)), int(rng.choice([1, 2, 3, 8]))
        queries, keys = int(rng.integers(1, 6 if seed % 2 else 300)), 16 * int(rng.integers(1, 100))
        options = {"causal": [False, True, "bottom_right"][seed % 3]}
        if rng.random() < 0.3:
            options["window"] = rng.integers(0, (900, 200)).tolist()
        if rng.random() < 0.4:
            options["sinks"] = rng.normal(0, 3, group).astype(np.float32)
        if kind in ("lengths", "paged"):
            options["lengths"] = [rng.integers(0, most + 1, batch).tolist() for most in (queries, keys)]
        options |= {
            "mask": {"mask": rng.random((batch, 1, 1, keys)) < 0.7},
            "packed": {"cu_seqlens": [[0, *sorted(rng.integers(0, most + 1, 3).tolist())] for most in (queries, keys)]},
            "paged": {"page_size": 16},
        }.get(kind, {})
        check(hopper, operands(batch, group, 1, queries, keys, *sizes, seed=seed), **options)


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("options", [{}, {"causal": "bottom_right"}, {"lengths": ([517], [2111])}], ids=str)
def test_long_sequences_take_wide_steps(hopper, dtype, options):
    assert "by 176 keys" in check(hopper, operands(1, 2, 1, 700, 2300, 128, dtype=dtype), **options)


def test_blocks_take_one_tile_after_another(hopper):
    plan = check(hopper, operands(40, 4, 2, 260, 260, 64), causal=True)
    assert f"{hopper.info.multiprocessors} persistent blocks" in plan


@pytest.mark.parametrize("page_size", [None, 8, 48])
def test_very_uneven_lengths_share_the_blocks(hopper, page_size):
    """There are more sequences than a warp has lanes, and the longest spans many blocks."""
    lengths = [*np.random.default_rng(0).integers(0, 200, 37).tolist(), 7680, 0, 1]
    options = {"lengths": (None, lengths), "sinks": np.array([9, -9], np.float32)}
    options |= {"page_size": page_size} if page_size else {}
    assert "split the keys" in check(hopper, operands(40, 2, 1, 1, 7680, 64), **options)


def test_many_short_decodes_need_no_second_kernel(hopper):
    lengths = np.random.default_rng(0).integers(0, 301, 150).tolist()
    assert "split" not in check(hopper, operands(150, 4, 2, 2, 300, 64), lengths=(None, lengths), causal="bottom_right")


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("growth", [0.01, 0.04, 0.5, -0.5])
def test_scores_that_grow_from_step_to_step(hopper, dtype, growth):
    """The softmax rescales only when a row's maximum has grown enough."""
    q, k, v, dout = operands(1, 1, 1, 300, 900, 64, dtype=dtype)
    q[..., 0], k[..., 0] = 8, growth * np.arange(900)
    check(hopper, (q, k, v, dout))


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("queries", [1, 200])
def test_huge_scores_pick_the_best_key(hopper, dtype, queries):
    q, k, v, _ = operands(1, 2, 1, queries, 900, 64, dtype=dtype)
    q, k = np.round(4 * q), np.round(64 * k)  # Their products are exact.
    products = exact(q) @ exact(k).mT
    best = products == products.max(3, keepdims=True)
    got = rt.attention(*(rt.asarray(each, dtype, hopper) for each in (q, k, v)), scale=1e9, impl="hopper")
    has_one_best = best.sum(3) == 1
    np.testing.assert_array_equal(exact(got)[has_one_best], (best @ exact(v))[has_one_best])


def test_a_chunk_under_a_narrow_window_is_not_split(hopper):
    q, k = (rt.empty((1, 5, length, 128), BF16, hopper) for length in (8192, 32768))
    assert "split" not in rt.plan(rt.attention, q, k, k, causal="bottom_right", window=(512, None)).explain()


def test_naming_it_leaves_the_backward_pass_open(hopper):
    q, k, v, dout = (rt.asarray(each, device=hopper) for each in operands())
    stats = rt.empty(q.shape[:3], np.float32, hopper)
    assert rt.plan(rt.attention_backward, dout, q, k, v, dout, stats, impl="hopper").impl in ("cudnn", "portable")


def test_left_padding_is_a_key_mask(hopper):
    mask = np.arange(700) >= np.array([0, 300, 699, 700])[:, None, None, None]
    for queries in (1, 700):
        check(hopper, operands(4, 2, 1, queries, 700, 128), mask=mask, causal="bottom_right")


def test_a_scattered_result(hopper):
    values, whole = operands(), poisoned((2, 4, 70, 65), BF16, hopper)
    inputs = (rt.asarray(each, device=hopper) for each in values[:3])
    assert_matches([rt.attention(*inputs, out=whole[..., 1::2], impl="hopper")], *reference(*values))
    assert np.isnan(whole.numpy()[..., ::2]).all()


def test_results_are_the_same_bits_every_time(hopper):
    for sizes in ((3, 8, 2, 1, 5000, 128), (3, 8, 2, 900, 900, 128)):
        first, again = (run((hopper, "hopper"), operands(*sizes), backward=False) for _ in range(2))
        assert [each.numpy().tobytes() for each in first] == [each.numpy().tobytes() for each in again]


def test_a_few_scripts_serve_every_length(hopper, traces):
    q, k = (rt.zeros((2, heads, 3000, 128), BF16, hopper) for heads in (8, 2))
    mask = rt.asarray(np.ones(3000, bool), device=hopper)
    for length in range(70, 3000, 29):
        seen = k[:, :, :length]
        rt.attention(q[:, :, :length], seen, seen, causal=True)
        rt.attention(q[:, :, :1], seen, seen, mask=mask[:length])
    assert len(traces) <= 6


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({"dtype": np.float32}, {}, "needs bfloat16 or float16"),
        ({"head": 20}, {}, "multiples of 8"),
        ({}, {"scale": -1}, "positive scale"),
        ({}, {"dropout": 0.1, "seed": 0}, "no dropout"),
        ({}, {"mask": np.ones((70, 70), bool)}, "the same for all the heads and queries"),
    ],
)
def test_a_refusal_says_why(hopper, sizes, options, reason):
    inputs = [rt.asarray(each, device=hopper) for each in operands(**sizes)[:3]]
    options = {name: rt.asarray(each, device=hopper) if name == "mask" else each for name, each in options.items()}
    with pytest.raises(rt.UnsupportedError, match=reason):
        rt.attention(*inputs, **options, impl="hopper")
    assert rt.plan(rt.attention, *inputs, **options).impl != "hopper"
