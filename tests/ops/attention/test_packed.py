"""Sequences that lie end to end, given by ``cu_seqlens``."""

import numpy as np
import pytest
from attention_support import assert_matches, check, operands, reference, run, spans, spoiled
from matmul_support import exact
from support import BF16

import gpurt as rt

SINKS = np.array([-2.0, 0.5, 3.0, 6.0], np.float32)
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "bottom right": {"causal": "bottom_right"},
    "window": {"window": (9, 5)},
    "window at the end": {"window": (17, 0), "causal": "bottom_right"},
    "softcap and sinks": {"softcap": 2.0, "sinks": SINKS, "causal": "bottom_right"},
}


def packed(attender, head=64, **others):
    """Operands and their totals. Some sequences lack queries, keys or both, and rows are left over at the end."""
    if attender[0].internal.is_small:
        head, lengths = 32, ([33, 0, 1, 70, 0, 9, 32], [40, 6, 65, 31, 0, 0, 64])
    else:
        lengths = [129, 0, 1, 300, 0, 9, 128, 64], [700, 6, 1300, 177, 0, 0, 128, 65]
    totals = tuple(np.cumsum([0, *each]).tolist() for each in lengths)
    return operands(1, queries=totals[0][-1] + 11, keys=totals[1][-1] + 5, head=head, **others), totals


def on_device(attender, totals, dtype=np.int32):
    return tuple(rt.asarray(np.array(each, dtype), device=attender[0]) for each in totals)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("head", [64, 128])
def test_each_option(attender, name, head):
    values, totals = packed(attender, head)
    check(attender, values, cu_seqlens=totals, **OPTIONS[name])


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (3, 1), (8, 1)])
def test_groups_of_heads(attender, heads, kv_heads):
    values, totals = packed(attender, heads=heads, kv_heads=kv_heads)
    check(attender, values, cu_seqlens=totals, causal=True)


@pytest.mark.parametrize(("head", "value", "dtype"), [(5, 19, np.float16), (192, 128, BF16), (320, 320, np.float32)])
def test_head_sizes_and_types(attender, head, value, dtype):
    values = operands(1, 2, 1, 50, 60, head, value, dtype)
    check(attender, values, cu_seqlens=([0, 37, 47], [0, 20, 55]))


@pytest.mark.parametrize("most_queries", [2, 40])
def test_many_short_sequences(attender, most_queries):
    rng, count = np.random.default_rng(0), 600 // most_queries if attender[0].internal.is_small else 140
    totals = tuple(np.cumsum([0, *rng.integers(0, most + 1, count)]) for most in (most_queries, 12))
    values = operands(1, 2, 1, totals[0][-1], totals[1][-1], head=32 if attender[0].internal.is_small else 64)
    check(attender, values, cu_seqlens=totals)


@pytest.mark.parametrize(
    ("queries", "keys", "totals"),
    [(70, 70, ([0], [0])), (70, 70, ([0, 0], [0, 0])), (0, 70, ([0, 0], [0, 70])), (70, 0, ([0, 70], [0, 0]))],
    ids=["no sequence", "an empty one", "no queries", "no keys"],
)
def test_edges(attender, queries, keys, totals):
    check(attender, operands(1, queries=queries, keys=keys), cu_seqlens=totals)


@pytest.mark.parametrize("parity", [0, 1])
def test_nan_in_a_neighbour_does_not_leak(attender, parity):
    values, totals = packed(attender)
    expected, sizes = reference(*values, cu_seqlens=totals)
    sides = [spans(each, each[-1])[parity::2] for each in totals]
    for array, side in zip(values, (0, 1, 1, 0), strict=True):
        for rows in sides[side]:
            array[:, :, rows] = np.nan
    results = [each.numpy().copy() for each in run(attender, values, cu_seqlens=totals)]
    for got, wanted, side in zip(results, expected, (0, 0, 0, 1, 1), strict=True):
        for rows in sides[side]:
            got[:, :, rows] = wanted[:, :, rows]
    assert_matches(results, expected, sizes)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.uint64])
def test_totals_on_the_device_of_any_type_and_stride(attender, dtype):
    values, totals = packed(attender)
    there = tuple(each[::2] for each in on_device(attender, [np.repeat(each, 2) for each in totals], dtype))
    results = run(attender, spoiled(values, cu_seqlens=totals), cu_seqlens=there, causal=True)
    assert_matches(results, *reference(*values, cu_seqlens=totals, causal=True))


@pytest.mark.parametrize(
    "totals",
    [
        ([-5, 30, 2**40], [-(2**62), 41, 900]),
        ([7, 30, 60], [19, 41, 66]),
        ([900, 1000], [-3, -2]),
        ([9, 40, 0, 66], [35, 50, 3, 61]),
        ([0, 3, 48, *[0] * 70], [0, 9, 60, *[0] * 70]),
    ],
    ids=["clipped", "a late start", "all outside", "falling", "padded with zeros"],
)
def test_totals_on_the_device_are_clipped(attender, totals):
    values, there = operands(1), on_device(attender, totals, np.int64)
    results = run(attender, spoiled(values, cu_seqlens=totals), cu_seqlens=there, sinks=SINKS)
    assert_matches(results, *reference(*values, cu_seqlens=totals, sinks=SINKS))


@pytest.mark.parametrize("seed", range(3))
def test_wild_totals_stay_within_the_arrays(attender, seed):
    """Around each array lies NaN, which must stay there."""
    device, impl = attender
    totals = np.random.default_rng(seed).choice([-(2**63), -1, 0, 9, 33, 69, 70, 71, 2**31, 2**63 - 1], (2, 40))
    there = on_device(attender, totals, np.int64)
    assert not any(np.isnan(exact(each)).any() for each in run(attender, operands(1), cu_seqlens=there))
    wholes = [rt.asarray(np.full((1, each, 200, 32), np.nan, BF16), device=device) for each in (4, 2, 2, 4)]
    q, k, v, out = (each[:, :, 64:134] for each in wholes)
    for array, value in zip((q, k, v), operands(1), strict=False):
        array.copy_from(value)
    rt.attention(q, k, v, cu_seqlens=there, out=out, impl=impl)
    assert np.isfinite(exact(out)).all()
    assert np.isnan(np.delete(exact(wholes[3]), np.s_[64:134], 2)).all()


def test_dropout_drops_the_same_weights_both_ways(attender):
    values, options = operands(1, keys=32), {"dropout": 0.25, "seed": 7, "cu_seqlens": ([0, 41, 66], [0, 12, 32])}
    identity = np.broadcast_to(np.eye(32, dtype=BF16), values[2].shape).copy()
    kept = exact(run(attender, [0 * values[0], values[1], identity, values[3]], backward=False, **options)[0]) > 0
    assert abs(kept[:, :, :41, :12].mean() - 0.75) < 0.05
    assert (kept[:, :, :25, :12] != kept[:, :, 41:66, 12:24]).mean() > 0.3
    expected = reference(*values, gains=kept / 0.75, cu_seqlens=options["cu_seqlens"])
    assert_matches(run(attender, values, **options), *expected)


def test_a_graph_replays_with_new_totals(attender):
    device, impl = attender
    values, (totals,) = operands(1), on_device(attender, [[0, 35, 70]])
    q, k, v = (rt.asarray(each, device=device) for each in values[:3])
    run(attender, values, backward=False, cu_seqlens=(totals, totals))  # It skips an implementation that refuses.
    with device.stream().capture() as graph:
        results = rt.attention(q, k, v, cu_seqlens=(totals, totals), return_stats=True, impl=impl)
    totals.copy_from(np.array([0, 9, 50], np.int32))
    graph.launch()
    assert_matches(results, *reference(*values, cu_seqlens=([0, 9, 50], [0, 9, 50])))
