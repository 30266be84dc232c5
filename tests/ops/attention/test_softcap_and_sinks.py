import numpy as np
import pytest
from attention_support import assert_matches, check, operands, reference, run
from matmul_support import exact
from support import BF16, normal

import gpurt as rt

SINKS = np.array([-2.0, 0.5, 3.0, 6.0], np.float32)
LIMITS = {
    "plain": {},
    "causal": {"causal": True},
    "window at the end": {"window": (17, 0), "causal": "bottom_right"},
    "lengths": {"lengths": ([33, 70], [70, 5])},
    "no length": {"lengths": ([0, 70], [70, 0])},
}


def sized(attender, head=64, **sizes):
    """A real GPU gets several tiles each way."""
    usual = {"keys": 136} if attender[0].internal.is_small else {"queries": 333, "keys": 1100, "head": head}
    return operands(**usual | sizes)


@pytest.mark.parametrize("name", LIMITS)
@pytest.mark.parametrize("head", [64, 128])
def test_softcap(attender, name, head):
    check(attender, sized(attender, head), softcap=1.5, **LIMITS[name])


@pytest.mark.parametrize("name", LIMITS)
@pytest.mark.parametrize("head", [64, 128])
def test_sinks(attender, name, head):
    check(attender, sized(attender, head), sinks=SINKS, **LIMITS[name])


@pytest.mark.parametrize(("softcap", "scale"), [(50.0, 1.0), (1e6, 0.2), (1e-3, 0.2), (2.0, -0.5)])
def test_caps_large_and_small(attender, softcap, scale):
    check(attender, sized(attender), softcap=softcap, scale=scale)


def test_the_cap_is_accurate_to_float32(attender):
    """With one key, the stat is the capped score."""
    q, k, v, dout = operands(batch=1, heads=1, kv_heads=1, queries=512, keys=1, head=64)
    q[:], k[:] = 0, 0
    q[0, 0, :, 0], k[..., 0] = np.geomspace(1e-4, 1e4, 512) * (-1) ** np.arange(512), 1
    _, stats = run(attender, (q, k, v, dout), backward=False, scale=1.0, softcap=30.0)
    np.testing.assert_allclose(stats.numpy(), 30 * np.tanh(exact(q)[..., 0] / 30), rtol=1e-6)


@pytest.mark.parametrize("kind", ["boolean", "added"])
@pytest.mark.parametrize("options", [{"softcap": 1.5}, {"sinks": SINKS}], ids=["softcap", "sinks"])
def test_with_a_mask(attender, kind, options):
    mask = 3 * normal((2, 1, 70, 72), np.float32, 9)
    mask[mask > 4] = mask[0, 0, [0, 37]] = -np.inf
    check(attender, operands(keys=72), mask=mask > -1 if kind == "boolean" else mask, **options)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=["bf16", "f16", "f32"])
def test_sinks_of_any_type_and_stride(attender, dtype):
    values, sinks = sized(attender), np.linspace(-3, 6, 8).astype(dtype)
    there = rt.asarray(sinks, device=attender[0])[::-2]
    assert_matches(run(attender, values, backward=False, sinks=there), *reference(*values, sinks=sinks[::-2]))


def test_extreme_sinks(attender):
    sinks = np.array([-np.inf, -1e4, 200, 1e4], np.float32)
    values, options = sized(attender), {"sinks": sinks, "lengths": (None, [70, 0])}
    expected, sizes = reference(*values, **options)
    # Beside a huge sink, the true results are too small for float32.
    assert_matches(run(attender, values, **options), expected, [each + 1e-30 for each in sizes])


@pytest.mark.parametrize("keys", [0, 70])
def test_a_query_with_no_keys_has_its_sink_as_its_stat(attender, keys):
    out, stats = run(attender, operands(keys=keys), backward=False, sinks=SINKS, lengths=([70, 9], [0, 0]))
    assert not exact(out).any()
    np.testing.assert_allclose(stats.numpy()[:, :, :9], np.broadcast_to(SINKS[:, None], (2, 4, 9)), rtol=3e-7)
    assert (stats.numpy()[1, :, 9:] == -np.inf).all()


@pytest.mark.parametrize("queries", [1, 3])
def test_a_sink_counts_once_when_decoding_splits_the_keys(attender, queries):
    keys = 1100 if attender[0].internal.is_small else 5000
    values = sized(attender, 128, batch=3, kv_heads=1, queries=queries, keys=keys)
    check(attender, values, causal="bottom_right", lengths=(None, [keys, 300, 0]), sinks=SINKS, softcap=4.0)


def test_the_reference_matches_pytorch(torch):
    values = operands(kv_heads=4, dtype=np.float64, queries=9, keys=12)
    q, k, v = (torch.from_numpy(each).requires_grad_() for each in values[:3])
    sinks = torch.from_numpy(SINKS).double()[:, None, None].expand(2, 4, 9, 1)
    scores = torch.cat([1.5 * torch.tanh(q @ k.mT / 32**0.5 / 1.5), sinks], 3)
    out = scores.softmax(3)[..., :-1] @ v
    out.backward(torch.from_numpy(values[3]))
    theirs = out.detach(), scores.detach().logsumexp(3), q.grad, k.grad, v.grad
    for got, expected in zip(reference(*values, softcap=1.5, sinks=SINKS)[0], theirs, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)
