"""A few scripts serve every batch, length, scale and seed."""

import numpy as np
import pytest
from attention_support import assert_matches, operands, reference

import gpurt as rt


@pytest.mark.parametrize("cache", ["growing", "preallocated"])
def test_decoding_is_traced_a_few_times(gpu, traces, cache):
    q, k, v, dout = operands(batch=1, heads=2, kv_heads=1, queries=1, keys=1100)
    query, *whole = (rt.asarray(each, device=gpu) for each in (q, k, v))
    for keys in (1, 2, 3, 31, 127, 128, 129, 300, 511, 512, 700, 768, 1025, 1100):
        seen = k[:, :, :keys], v[:, :, :keys]
        growing = [rt.asarray(each.copy(), device=gpu) for each in seen]
        there = growing if cache == "growing" else [each[:, :, :keys] for each in whole]
        assert_matches([rt.attention(query, *there, impl="portable")], *reference(q, *seen, dout))
    assert 1 <= len(traces) <= 3


def test_sizes_and_numbers_share_a_script(gpu, traces):
    for step, (batch, queries, keys) in enumerate([(2, 20, 33), (3, 41, 18), (4, 17, 70)], 1):
        values = operands(batch=batch, queries=queries, keys=keys)
        options = {"scale": 0.1 * step, "dropout": 0.125 * step, "seed": -step, "causal": True}
        got = rt.attention(*(rt.asarray(each, device=gpu) for each in values[:3]), **options, impl="portable")
        expected = rt.attention(*values[:3], **options, impl="numpy")
        np.testing.assert_allclose(got.numpy().astype("f4"), expected.numpy().astype("f4"), atol=0.05)
    assert len(traces) == 1


def test_a_script_checks_each_calls_numbers(gpu, traces):
    *values, _ = host = operands()
    q, k, v = (rt.asarray(each, device=gpu) for each in values)

    def call(lengths, scale=0.5):
        return rt.attention(q, k, v, scale=scale, lengths=(None, lengths), impl="portable")

    for lengths in ([70, 3], [0, 41]):
        assert_matches([call(lengths)], *reference(*host, scale=0.5, lengths=(None, lengths)))
    assert len(traces) == 1
    with pytest.raises(ValueError, match="from 0 to 70"):
        call([71, 3])
    with pytest.raises(ValueError, match="must be finite"):
        call([70, 3], scale=np.inf)


def test_a_seed_that_is_not_used_does_not_prevent_a_script(gpu, traces):
    *values, _ = host = operands()
    q, k, v, seed = (rt.asarray(each, device=gpu) for each in (*values, np.int64(7)))
    assert_matches([rt.attention(q, k, v, seed=seed, impl="portable")], *reference(*host))
    assert len(traces) == 1
