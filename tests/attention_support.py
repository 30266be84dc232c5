"""A float64 reference for attention that shares nothing with gpurt's: it holds every score at once."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
from matmul_support import exact
from support import BF16, normal, poisoned

import gpurt as rt


def spans(totals, longest):
    """The rows of each packed sequence."""
    clipped = (min(max(int(each), 0), longest) for each in totals)
    return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(clipped, max))]


def live_rows(shape, lengths=None, cu_seqlens=None):
    """Whether each query is in a sequence, whatever keys that has."""
    if cu_seqlens is None:
        return visible((*shape[:3], 1), lengths=(lengths[0] if lengths else None, None))
    live = np.zeros((shape[2], 1), bool)
    for rows in spans(cu_seqlens[0], shape[2]):
        live[rows] = True
    return live


def visible(shape, causal=False, window=None, lengths=None, cu_seqlens=None):
    batch, _, queries, keys = shape
    if cu_seqlens is not None:
        seen = np.zeros((queries, keys), bool)
        for block in zip(spans(cu_seqlens[0], queries), spans(cu_seqlens[1], keys), strict=True):
            seen[block] = visible((1, 1, *seen[block].shape), causal, window)[0, 0]
        return seen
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


def reference(q, k, v, dout, scale=None, mask=None, gains=1, softcap=None, sinks=None, **limits):
    """The result, the stats, dq, dk and dv. Also, for each, what it would be if no terms cancelled."""
    group, scale = q.shape[1] // k.shape[1], 1 / np.sqrt(q.shape[3] or 1) if scale is None else scale
    q, dout, k, v = exact(q), exact(dout), exact(k).repeat(group, 1), exact(v).repeat(group, 1)
    scores, slopes = scale * q @ k.mT, 1
    if softcap is not None:
        scores, slopes = softcap * np.tanh(scores / softcap), np.cosh(np.clip(scores / softcap, -99, 99)) ** -2
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + exact(mask)
    scores = np.where(visible(scores.shape, **limits), scores, -np.inf)
    stats = np.logaddexp.reduce(scores, 3, initial=-np.inf)
    if sinks is not None:
        live = live_rows(scores.shape, limits.get("lengths"), limits.get("cu_seqlens"))[..., 0]
        stats = np.logaddexp(stats, np.where(live, exact(sinks)[:, None], -np.inf))
    weights = np.exp(scores - np.where(np.isinf(stats), 0, stats)[..., None])
    d_weights = dout @ v.mT * gains
    mean = (weights * d_weights).sum(3, keepdims=True)

    def results(weights, d_scores, norm):
        shared = (norm(d_scores.mT, q), norm((weights * gains).mT, dout))
        dk, dv = (each.reshape(len(q), q.shape[1] // group, group, *each.shape[2:]).sum(2) for each in shared)
        return norm(weights * gains, v), norm(d_scores, k), dk, dv

    out, *gradients = results(weights, scale * slopes * weights * (d_weights - mean), np.matmul)
    spread = np.abs(d_weights) + np.sqrt((dout**2 * out**2).sum(3, keepdims=True)) + np.abs(mean)
    sizes = results(weights, scale * weights * spread, lambda a, b: np.sqrt(a**2 @ b**2))
    return (out, stats, *gradients), (sizes[0], 0, *sizes[1:])


def for_backward(impl):
    """hopper has only a forward pass, and portable needs no plan."""
    return "portable" if impl == "hopper" else impl


def run(attender, values, backward=True, **options):
    """The five results, each of which starts as NaN."""
    device, impl = attender
    q, k, v, dout = (each if isinstance(each, rt.Array) else rt.asarray(each, device=device) for each in values)
    for name in ("mask", "sinks"):
        if isinstance(options.get(name), np.ndarray):
            options[name] = rt.asarray(options[name], device=device)
    forward = poisoned(dout.shape, q.dtype, device), poisoned(q.shape[:3], np.float32, device)
    gradients = tuple(poisoned(each.shape, q.dtype, device) for each in (q, k, v))
    try:
        assert rt.attention(q, k, v, **options, return_stats=True, out=forward, impl=impl) == forward
    except rt.UnsupportedError as refusal:
        if impl not in ("cudnn", "hopper"):
            raise
        pytest.skip(str(refusal))
    if backward:
        differentiate = functools.partial(rt.attention_backward, dout, q, k, v, *forward, **options, out=gradients)
        try:
            assert differentiate(impl=for_backward(impl)) == gradients
        except rt.UnsupportedError:
            if impl != "cudnn":
                raise
            differentiate()  # portable's, from cuDNN's stats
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


def spoiled(values, lengths=None, cu_seqlens=None):
    """Copies that hold NaN past the lengths, or outside the packed sequences."""
    copies = [each.copy() for each in values]
    for array, side in zip(copies, (0, 1, 1, 0), strict=True):
        limits = (None if each is None else (each[side], None) for each in (lengths, cu_seqlens))
        np.copyto(array, array.dtype.type(np.nan), where=~live_rows(array.shape, *limits))
    return copies


def check(attender, values, **options):
    """What lies past the lengths, or outside the packed sequences, is NaN."""
    given = spoiled(values, options.get("lengths"), options.get("cu_seqlens"))
    assert_matches(run(attender, given, **options), *reference(*values, **options))


def paged(k, v, page_size, lengths=None, seed=0):
    """k and v in shuffled pages, and their table. Spare pages and rows hold NaN, and so do the pages past a length."""
    batch, heads, keys, _ = k.shape
    width = keys // page_size
    table = np.random.default_rng(seed).permutation(batch * width + 3)[3:].reshape(batch, width).astype(np.int32)
    caches = []
    for array in spoiled([k, k, v, v], (None, lengths))[1:3]:
        caches.append(cache := np.full((batch * width + 3, heads, page_size, array.shape[3]), np.nan, array.dtype))
        cache[table] = array.reshape(batch, heads, width, page_size, array.shape[3]).swapaxes(1, 2)
    return *caches, table
