"""A float64 reference for attention that shares nothing with gpurt's: it holds every score at once."""

import ml_dtypes
import numpy as np
import pytest
from products import exact
from support import BF16, normal, poisoned

import gpurt as rt


def visible(shape, causal=False, window=None, lengths=None):
    batch, _, queries, keys = shape
    q_ends, kv_ends = (
        np.full(batch, longest) if given is None else np.clip(given, 0, longest)
        for given, longest in zip(lengths or (None, None), (queries, keys), strict=True)
    )
    q_ends, kv_ends, rows, columns = (
        q_ends[:, None, None, None],
        kv_ends[:, None, None, None],
        *np.ogrid[:queries, :keys],
    )
    diagonal = rows + (kv_ends - q_ends) * (causal == "bottom_right")
    left, right = (np.inf if side is None else side for side in window or (None, None))
    in_band = (columns >= diagonal - left) & (columns <= diagonal + (0 if causal else right))
    return in_band & (rows < q_ends) & (columns < kv_ends)


def reference(q, k, v, dout, scale=None, mask=None, gains=1, **limits):
    """The result, the stats, dq, dk and dv. Also, for each, what it would be if no terms cancelled."""
    group, scale = q.shape[1] // k.shape[1], 1 / np.sqrt(q.shape[3] or 1) if scale is None else scale
    q, dout, k, v = exact(q), exact(dout), exact(k).repeat(group, 1), exact(v).repeat(group, 1)
    scores = scale * q @ k.mT
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + exact(mask)
    scores = np.where(visible(scores.shape, **limits), scores, -np.inf)
    stats = np.logaddexp.reduce(scores, 3, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isinf(stats), 0, stats)[..., None])
    d_weights = dout @ v.mT * gains
    mean = (weights * d_weights).sum(3, keepdims=True)

    def results(weights, d_scores, norm):
        shared = (norm(d_scores.mT, q), norm((weights * gains).mT, dout))
        dk, dv = (each.reshape(len(q), q.shape[1] // group, group, *each.shape[2:]).sum(2) for each in shared)
        return norm(weights * gains, v), norm(d_scores, k), dk, dv

    out, *gradients = results(weights, scale * weights * (d_weights - mean), np.matmul)
    spread = np.abs(d_weights) + np.sqrt((dout**2 * out**2).sum(3, keepdims=True)) + np.abs(mean)
    sizes = results(weights, scale * weights * spread, lambda a, b: np.sqrt(a**2 @ b**2))
    return (out, stats, *gradients), (sizes[0], 0, *sizes[1:])


def run(attender, values, backward=True, **options):
    """The five results, each of which starts as NaN."""
    device, impl = attender
    q, k, v, dout = (each if isinstance(each, rt.Array) else rt.asarray(each, device=device) for each in values)
    if isinstance(options.get("mask"), np.ndarray):
        options["mask"] = rt.asarray(options["mask"], device=device)
    forward = poisoned(dout.shape, q.dtype, device), poisoned(q.shape[:3], np.float32, device)
    gradients = tuple(poisoned(each.shape, q.dtype, device) for each in (q, k, v))
    try:
        assert rt.attention(q, k, v, **options, return_stats=True, out=forward, impl=impl) == forward
        if backward:
            assert rt.attention_backward(dout, q, k, v, *forward, **options, out=gradients, impl=impl) == gradients
    except rt.UnsupportedError as refusal:
        if impl != "cudnn":
            raise
        if "backward pass" not in str(refusal) or "dropout" in options:
            pytest.skip(str(refusal))
        rt.attention_backward(dout, q, k, v, *forward, **options, out=gradients)  # portable's, from cuDNN's stats
    return *forward, *gradients[: 3 * backward]


def assert_matches(results, expected, sizes):
    """Within one rounding of each result, and a few of the weights that it sums."""
    names, rounding = ("result", "stats", "dq", "dk", "dv"), max(float(ml_dtypes.finfo(results[0].dtype).eps) / 2, 2e-6)
    for name, got, wanted, size in zip(names, map(exact, results), expected, sizes, strict=False):
        if name == "stats":
            np.testing.assert_allclose(got, wanted, rtol=2e-6, atol=2e-5, err_msg=name, equal_nan=False)
        else:
            excess = np.abs(got - wanted) - rounding * (np.abs(wanted) + 4 * size) - 1e-6 * (size > 0)
            assert (excess <= 0).all(), (
                f"{name}: {np.sum(~(excess <= 0))} wrong, first {np.argwhere(~(excess <= 0))[0]}, by {excess.max()}"
            )


def operands(batch=2, heads=4, kv_heads=2, queries=70, keys=70, head=32, value=None, dtype=BF16, seed=0):
    value = head if value is None else value
    shapes = (heads, queries, head), (kv_heads, keys, head), (kv_heads, keys, value), (heads, queries, value)
    return [normal((batch, *shape), dtype, 4 * seed + index) for index, shape in enumerate(shapes)]


def check(attender, values, **options):
    """What lies past the lengths is NaN."""
    expected, spoiled = reference(*values, **options), [each.copy() for each in values]
    for array, side in zip(spoiled, (0, 1, 1, 0), strict=True):
        lengths = options.get("lengths", (None, None))[side]
        for sample, length in enumerate(() if lengths is None else lengths):
            array[sample, :, length:] = np.nan
    assert_matches(run(attender, spoiled, **options), *expected)
