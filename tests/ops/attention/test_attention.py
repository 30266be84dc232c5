import numpy as np
import pytest
from attention_support import assert_matches, check, for_backward, operands, reference, run
from matmul_support import exact
from support import BF16, normal, poisoned

import gpurt as rt

OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "bottom right": {"causal": "bottom_right"},
    "scale": {"scale": 0.4},
    "negative scale": {"scale": -0.2, "causal": True},
    "window": {"window": (9, 5)},
    "left window": {"window": (20, None)},
    "window at the end": {"window": (17, 0), "causal": "bottom_right"},
    "lengths": {"lengths": ([33, 70], [70, 5])},
    "no length": {"lengths": ([0, 70], [70, 0])},
    "key lengths": {"lengths": (None, [41, 66]), "causal": "bottom_right"},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(70, 136), (136, 72)])
def test_each_option(attender, name, queries, keys):
    check(attender, operands(queries=queries, keys=keys), **OPTIONS[name])


@pytest.mark.parametrize("shape", [(2, 4, 70, 72), (2, 1, 1, 72), (70, 72), (4, 70, 1)])
@pytest.mark.parametrize(
    "dtype",
    [bool, np.float16, *(pytest.param(each, marks=pytest.mark.full) for each in (BF16, np.float32))],
    ids=["bool", "f16", "bf16", "f32"],
)
def test_masks(attender, shape, dtype):
    mask = normal(shape, np.float32, 9)
    check(
        attender,
        operands(keys=72),
        mask=mask > -0.5 if dtype is bool else np.where(mask > 1.5, -np.inf, mask).astype(dtype),
    )


@pytest.mark.parametrize("keys", [72, 69])
def test_rows_with_nothing_to_attend_to(attender, keys):
    mask = normal((2, 1, 70, keys), np.float32) > 0
    mask[0, 0, [0, 37, 69]] = mask[1] = False
    check(attender, operands(keys=keys), mask=mask)


@pytest.mark.parametrize(("queries", "keys"), [(40, 704), (1, 128)])
def test_scores_far_below_zero(attender, queries, keys):
    """Some versions of cuDNN take exp(0 - stat) for the keys and queries that pad a tile."""
    q, k, v, dout = operands(batch=1, heads=1, kv_heads=1, queries=queries, keys=keys, head=64)
    q[..., 0], k[..., 0] = 32, -32
    expected, sizes = reference(q, k, v, dout)
    assert expected[1].max() < -89
    assert_matches(run(attender, (q, k, v, dout)), expected, sizes)


def test_the_lowest_float_as_a_mask(attender):
    mask = np.where(normal((70, 72), np.float32) > 0, 0, -3.38e38).astype(BF16)
    mask[:, 66], mask[5, :64] = 0, -3.38e38
    check(attender, operands(keys=72), mask=mask)


@pytest.mark.parametrize(
    ("head", "value", "dtype"),
    [
        (5, 19, np.float16),
        (192, 128, BF16),
        (40, 40, np.float32),
        *(pytest.param(*each, marks=pytest.mark.full) for each in ((128, 128, np.float16), (512, 512, BF16))),
    ],
)
def test_head_sizes_and_types(attender, head, value, dtype):
    length = 37 if attender[0].internal.is_small else 200
    check(attender, operands(1, 2, 1, length, length + 8, head, value, dtype), causal=True)


@pytest.mark.parametrize("head", [8, 64, 80, 96, 256, 320])
def test_more_head_sizes(attender, head):
    if attender[0].internal.is_small:
        pytest.skip("needs a real GPU")
    check(attender, operands(queries=300, keys=300, head=head), causal=True)


@pytest.mark.parametrize("part", range(6))
def test_random_combinations(attender, part):
    rng = np.random.default_rng(part)
    for seed in range(3):
        queries, keys, kv_heads, group = (int(each) for each in rng.integers((2, 2, 1, 1), (150, 150, 3, 4)))
        choices = {
            "causal": [True, "bottom_right"][rng.integers(2)],
            "scale": rng.uniform(0.05, 0.3),
            "window": rng.integers(0, 60, 2).tolist(),
            "lengths": (rng.integers(0, queries + 1, 2), rng.integers(0, keys + 1, 2)),
            "mask": rng.random((2, 1, queries, keys)) < 0.8,
        }
        options = {name: value for name, value in choices.items() if rng.random() < 0.45}
        # Where cuDNN declines, the default goes on to portable.
        chooser = attender[0], None if attender[1] in ("cudnn", "hopper") else attender[1]
        check(chooser, operands(2, kv_heads * group, kv_heads, queries, keys, seed=seed), **options)


@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_splits_the_keys(attender, queries):
    values = operands(batch=3, heads=4, kv_heads=1, queries=queries, keys=1100)
    check(attender, values, causal="bottom_right", lengths=(None, [1100, 300, 0]))
    if attender[1] == "portable" and attender[0].info.multiprocessors > 1:
        there = [rt.asarray(each, device=attender[0]) for each in values[:3]]
        assert "splits of the keys" in rt.plan(rt.attention, *there, impl="portable").explain()


@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}, {"head": 0, "value": 32}, {"queries": 1, "keys": 1}]
)
def test_edges(attender, sizes):
    check(attender, operands(**sizes))


def dropout_gains(attender, shape, **options):
    """What each weight is multiplied by, found by letting equal weights mix the rows of an identity matrix."""
    batch, heads, queries, keys = shape
    zeros = [np.zeros((batch, count, length, keys), BF16) for count, length in ((heads, queries), (heads // 2, keys))]
    identity = np.broadcast_to(np.eye(keys, dtype=BF16), zeros[1].shape).copy()
    out, _ = run(attender, [*zeros, identity, zeros[0]], backward=False, **options)
    return (exact(out) > 0) / (1 - options["dropout"])


@pytest.mark.parametrize("limits", [{}, {"causal": True, "lengths": ([70, 41], [20, 32])}], ids=["plain", "limited"])
def test_dropout_drops_the_same_weights_both_ways(attender, limits):
    values, options = operands(keys=32), {"dropout": 0.25, "seed": 2**40 + 7}
    gains = dropout_gains(attender, (2, 4, 70, 32), **options, **limits)
    assert_matches(run(attender, values, **options, **limits), *reference(*values, gains=gains, **limits))


def test_dropout_follows_its_seed(attender):
    on_device = rt.asarray(np.array([9, 1]), device=attender[0])[1]
    first, again, other = (
        dropout_gains(attender, (2, 4, 70, 32), dropout=0.25, seed=seed) > 0 for seed in (1, on_device, 2)
    )
    assert (first == again).all()
    for unrelated in (other, *(np.roll(first, 1, axis) for axis in range(4))):
        assert abs((first == unrelated).mean() - 0.625) < 0.02


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.25])
def test_dropout_drops_at_its_rate(attender, rate):
    shape = (2, 4, 70 if attender[0].internal.is_small else 7000, 32)
    dropped = dropout_gains(attender, shape, dropout=rate, seed=3) == 0
    assert abs(dropped.mean() - rate) < 4 * np.sqrt(rate / dropped.size)


def test_splits_count_by_their_keys_under_a_huge_mask(attender):
    values = operands(batch=1, heads=1, kv_heads=1, queries=4, keys=1032)
    results = run(attender, values, backward=False, mask=np.full((4, 1032), -1e30, BF16))
    np.testing.assert_allclose(exact(results[0])[0, 0, 0], exact(values[2]).mean(2)[0, 0], rtol=2**-7, atol=1e-4)


def test_lengths_on_the_device_are_clipped(attender):
    values, lengths = operands(), (np.array([-3, 2**40]), np.array([900, 11], np.int16))
    there = tuple(rt.asarray(each, device=attender[0]) for each in lengths)
    assert_matches(run(attender, values, lengths=there), *reference(*values, lengths=lengths))


def test_the_same_shapes_with_another_scale(attender):
    for scale in (0.1, 0.3):
        check(attender, operands(), scale=scale)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_broadcast_dout(attender, queries):
    *values, dout = operands(queries=queries)
    one = rt.Array(rt.asarray(np.ones(1, BF16), device=attender[0]).internal.broadcast(dout.shape))
    assert_matches(run(attender, [*values, one]), *reference(*values, np.ones_like(dout)))


@pytest.mark.parametrize("view", ["heads inside", "scattered"])
def test_any_strides(attender, view):
    device, impl = attender
    if impl == "hopper" and view == "scattered":
        pytest.skip("TMA needs contiguous rows")
    values = operands()

    def place(like):
        batch, heads, length, features = (*like.shape, 1)[:4]
        whole = poisoned((batch, length, heads, 3 * features), like.dtype, device).transpose(0, 2, 1, 3)
        part = whole[..., features : 2 * features] if view == "heads inside" else whole[::-1, :, :, 1::3]
        part = part if like.ndim == 4 else part[..., 0]
        part.copy_from(like)
        return part

    q, k, v, dout = map(place, values)
    forward = place(values[3]), place(np.zeros(q.shape[:3], np.float32))
    gradients = tuple(map(place, values[:3]))
    rt.attention(q, k, v, causal=True, return_stats=True, out=forward, impl=impl)
    rt.attention_backward(dout, q, k, v, *forward, causal=True, out=gradients, impl=for_backward(impl))
    assert_matches((*forward, *gradients), *reference(*values, causal=True))


def test_offsets_past_four_gigabytes(attender):
    """On the host, the gaps are never mapped."""
    q, k, v, dout = values = operands(batch=5)
    far = attender[0].allocate(5 << 30).view((5, 1 << 29), BF16)[:, : k[0].size].reshape(k.shape)
    far.copy_from(k)
    assert_matches(run(attender, [q, far, v, dout]), *reference(*values))


def test_a_graph_replays_with_new_lengths(attender):
    device, impl = attender
    values, lengths = operands(), rt.asarray(np.array([70, 70], np.int32), device=device)
    q, k, v, dout = (rt.asarray(each, device=device) for each in values)
    with device.stream().capture() as graph:
        forward = rt.attention(q, k, v, lengths=(None, lengths), return_stats=True, impl=impl)
        gradients = rt.attention_backward(dout, q, k, v, *forward, lengths=(None, lengths), impl=for_backward(impl))
    lengths.copy_from(np.array([9, 50], np.int32))
    graph.launch()
    assert_matches((*forward, *gradients), *reference(*values, lengths=(None, [9, 50])))


def test_the_result_alone(attender):
    device, impl = attender
    values = operands()
    out = rt.attention(*(rt.asarray(each, device=device) for each in values[:3]), causal=True, impl=impl)
    assert_matches([out], *reference(*values, causal=True))


def test_the_reference_matches_pytorch(torch):
    values = operands(dtype=np.float64, queries=9, keys=12)
    q, k, v = (torch.from_numpy(each).requires_grad_() for each in values[:3])
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    out.backward(torch.from_numpy(values[3]))
    (mine, _, *gradients), _ = reference(*values, causal=True)
    for got, expected in zip((mine, *gradients), (out.detach(), q.grad, k.grad, v.grad), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("hidden", [-1e9, np.finfo(np.float32).min])
def test_a_row_hidden_by_a_huge_finite_mask_has_uniform_weights(attender, hidden, dtype):
    chooser = attender[0], None if attender[1] in ("cudnn", "hopper") else attender[1]
    q, k, v, dout = operands(batch=1, heads=1, kv_heads=1, queries=1, keys=4, dtype=dtype)
    _, stats, _, _, dv = run(chooser, [0 * q, k, v, 1 + 0 * dout], mask=np.full(4, hidden, np.float32))
    assert (stats.numpy() == np.float32(hidden)).all()
    assert (exact(dv) == 0.25).all()

    # In float32 such a mask swallows the products, so the scores of these rows are equal. Their slopes are not zero.
    values, rows = operands(keys=136, dtype=dtype), np.s_[[0, 41, 69]]
    mask = normal((70, 136), np.float32)
    mask[rows] = hidden
    cancelling = np.broadcast_to(exact(mask), (2, 4, 70, 136)).copy()
    cancelling[:, :, rows] = -(exact(values[0]) @ exact(values[1]).repeat(2, 1).mT)[:, :, rows] / 32**0.5
    expected, sizes = reference(*values, mask=cancelling, causal=True)
    expected[1][:, :, rows] = hidden
    assert_matches(run(chooser, values, mask=mask, causal=True), expected, sizes)
