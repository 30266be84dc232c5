"""Keys and values in a paged cache, given by ``page_table``."""

import numpy as np
import pytest
from attention_support import assert_matches, operands, paged, reference, run
from support import BF16

import gpurt as rt

SINKS = np.array([-2.0, 0.5, 3.0, 6.0], np.float32)
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "bottom right": {"causal": "bottom_right"},
    "window at the end": {"window": (37, 0), "causal": "bottom_right"},
    "softcap and sinks": {"softcap": 2.0, "sinks": SINKS, "causal": "bottom_right"},
}


def sized(attender, page_size=16, queries=None, head=64, **others):
    """Operands whose keys fill whole pages, and lengths that do not."""
    is_small = attender[0].internal.is_small
    keys = -(-((1100 if queries else 200) if is_small else 2500) // page_size) * page_size
    sizes = queries or (40 if is_small else 300), keys, 32 if is_small else head
    return operands(4, 4, 2, *sizes, **others), [keys, keys // 2 + 3, 0, 17]


def attend(attender, values, caches, table, **options):
    """A NumPy table goes to the device."""
    there = rt.asarray(table, device=attender[0]) if isinstance(table, np.ndarray) else table
    return run(attender, [values[0], *caches, values[3]], backward=False, page_table=there, **options)


def check_paged(attender, values, page_size, **options):
    *caches, table = paged(*values[1:3], page_size, options.get("lengths", (None, None))[1])
    assert_matches(attend(attender, values, caches, table, **options), *reference(*values, **options))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("queries", [None, 1, 3], ids=["prefill", "decoding", "three queries"])
@pytest.mark.parametrize("head", [64, 128])
def test_each_option(attender, name, queries, head):
    values, lengths = sized(attender, queries=queries, head=head)
    check_paged(attender, values, 16, lengths=(None, lengths), **OPTIONS[name])


@pytest.mark.parametrize("page_size", [1, 7, 32, 48, 256])
@pytest.mark.parametrize("queries", [None, 1], ids=["prefill", "decoding"])
def test_page_sizes(attender, page_size, queries):
    values, lengths = sized(attender, page_size, queries)
    check_paged(attender, values, page_size, lengths=(None, lengths), causal="bottom_right")


@pytest.mark.parametrize(("head", "value", "dtype"), [(5, 19, np.float16), (192, 128, BF16), (320, 320, np.float32)])
def test_head_sizes_and_types(attender, head, value, dtype):
    check_paged(attender, operands(2, 2, 1, 20, 80, head, value, dtype), 16, lengths=(None, [80, 35]))


@pytest.mark.parametrize("lengths", [(None, None), ([9, 0, 40, 1], None)], ids=["none", "of the queries"])
def test_without_key_lengths_every_page_counts(attender, lengths):
    check_paged(attender, sized(attender)[0], 16, lengths=lengths, causal="bottom_right")


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("queries", [None, 1], ids=["prefill", "decoding"])
def test_a_page_out_of_range_is_masked(attender, dtype, queries):
    values, lengths = sized(attender, queries=queries)
    *caches, table = paged(*values[1:3], 16, lengths)
    rng, limits, table = np.random.default_rng(1), np.iinfo(dtype), table.astype(dtype)
    is_missing = rng.random(table.shape) < 0.3
    is_missing[0, :9] = is_missing[3] = True
    wild = [limits.max, len(caches[0]), *((-1, limits.min) if limits.min else ()), *[2**32] * (limits.bits == 64)]
    table[is_missing] = rng.choice(np.array(wild, dtype), is_missing.sum())
    options = {"lengths": (None, lengths), "causal": "bottom_right"}
    expected = reference(*values, mask=~is_missing.repeat(16, 1)[:, None, None], **options)
    assert_matches(attend(attender, values, caches, table, **options), *expected)


def test_lengths_on_the_device_are_clipped(attender):
    values, lengths = sized(attender)[0], np.array([2**40, -3, 21, 10**6])
    *caches, table = paged(*values[1:3], 16, lengths)
    results = attend(attender, values, caches, table, lengths=(None, rt.asarray(lengths, device=attender[0])))
    assert_matches(results, *reference(*values, lengths=(None, lengths)))


@pytest.mark.parametrize("kind", ["lists", "numpy"])
def test_a_table_on_the_host_may_hold_anything_past_the_lengths(attender, kind):
    values, lengths = operands(keys=64), (None, [64, 17])
    *caches, table = paged(*values[1:3], 16, lengths[1])
    table = table.astype(np.int64)
    table[1, 2:] = -1, 2**40
    given = {"page_table": table.tolist() if kind == "lists" else table, "lengths": lengths}
    results = run(attender, [values[0], *caches, values[3]], backward=False, **given)
    assert_matches(results, *reference(*values, lengths=lengths))


def test_sequences_share_pages_in_a_cache_whose_heads_lie_inside(attender):
    q, k, v, dout = sized(attender)[0]
    *caches, table = paged(k[:1], v[:1], 16)
    whole = rt.asarray(np.stack(caches, 1).swapaxes(2, 3).copy(), device=attender[0])  # [pages, 2, page, heads, dim]
    there = [whole[:, each].transpose(0, 2, 1, 3) for each in range(2)]
    by_column = rt.asarray(table.repeat(4, 0).T.copy(), device=attender[0]).T
    expected = reference(q, k[:1].repeat(4, 0), v[:1].repeat(4, 0), dout)
    assert_matches(attend(attender, (q, k, v, dout), there, by_column), *expected)


@pytest.mark.parametrize(("pages", "page_size", "width"), [(0, 16, 3), (5, 0, 3), (5, 16, 0)])
def test_edges(attender, pages, page_size, width):
    values, cache = operands(keys=0), np.full((pages, 2, page_size, 32), np.nan, BF16)
    assert_matches(attend(attender, values, [cache, cache], np.zeros((2, width), np.int32)), *reference(*values))


def test_offsets_past_four_gigabytes(attender):
    """On the host, the gaps are never mapped."""
    values = operands(1, keys=32)
    k, v, table = paged(*values[1:3], 16, seed=1)
    k[4], v[4], table[0, 0] = k[table[0, 0]], v[table[0, 0]], 4
    far = attender[0].allocate(5 << 30).view((5, 1 << 29), BF16)[:, : k[0].size].reshape(k.shape)
    far.copy_from(k)
    assert_matches(attend(attender, values, [far, v], table), *reference(*values))


def test_a_graph_replays_with_a_new_table(attender):
    device, impl = attender
    values, lengths = operands(queries=1, keys=64), np.array([64, 17], np.int32)
    *caches, table = paged(*values[1:3], 16, lengths)
    q, k, v, pages, counts = (rt.asarray(each, device=device) for each in (values[0], *caches, 0 * table, 0 * lengths))
    attend(attender, values, caches, table)  # It skips an implementation that refuses.
    with device.stream().capture() as graph:
        out = rt.attention(q, k, v, page_table=pages, lengths=(None, counts), impl=impl)
    pages.copy_from(table), counts.copy_from(lengths)
    graph.launch()
    assert_matches([out], *reference(*values, lengths=(None, lengths)))
