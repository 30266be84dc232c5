"""attention and its backward pass. Dropout is left out, since no independent reference would drop the same weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import gpurt as rt
from stressing import references
from stressing.family import Family, Generator, fractions, group_sizes, on_cudnn
from stressing.references import Values

_HEAD, _PAGE, _WINDOW = 32, 16, 20
_SOFTCAP = 0.5  # The scores are small, and a larger cap would hardly change them.
_FORWARD, _BACKWARD = 0.02, 0.03  # the tolerances


def _heads(rng: Generator, queries: Sequence[int], keys: int) -> list[Values]:
    return fractions(rng, *[(1, 2, length, _HEAD) for length in (*queries, keys, keys)])


def _sinks(rng: Generator) -> Values:
    """They are large enough to take a good share of each softmax."""
    return rng.uniform(2, 4, 2).astype(np.float32)


def _packed(rng: Generator, size: int, like_q: int) -> list[Values]:
    totals = np.cumsum([0, *group_sizes(rng, 100 + size)], dtype=np.int32)
    return [*_heads(rng, [100 + size] * like_q, 100 + size), totals]


def _paged(rng: Generator, size: int, queries: int = 1) -> list[Values]:
    pages = 2 + size // _PAGE
    arrays = fractions(rng, (1, 2, queries, _HEAD), *[(pages, 2, _PAGE, _HEAD)] * 2)
    return [*arrays, rng.permutation(pages).astype(np.int32)[None], np.array([_PAGE + size], np.int32)]


def _padded_batch(rng: Generator, size: int) -> list[Values]:
    """Pairs of heads share their keys. The mask hides keys at random, and the lengths hide the last ones."""
    keys = 40 + size
    arrays = fractions(rng, (2, 4, 24, _HEAD), *[(2, 2, keys, _HEAD)] * 2)
    return [*arrays, rng.random((2, 1, 1, keys)) < 0.8, rng.integers(20, keys + 1, 2, np.int32)]


def _both_ways(dout: rt.Array, q: rt.Array, k: rt.Array, v: rt.Array, **options: Any) -> list[rt.Array]:
    out, stats = rt.attention(q, k, v, return_stats=True, **options)
    return [out, *rt.attention_backward(dout, q, k, v, out, stats, **options)]


def _expected_both_ways(dout: Values, q: Values, k: Values, v: Values, **options: Any) -> list[Values]:
    return [*references.attention(q, k, v, **options), *references.attention_backward(dout, q, k, v, **options)]


def _expected_paged(q: Values, k: Values, v: Values, table: Values, lengths: Values, **options: Any) -> list[Values]:
    return references.attention(q, *(references.unpaged(each, table, lengths) for each in (k, v)), **options)


_CAUSAL = Family(
    lambda rng, size: _heads(rng, [64 * size] * 2, 64 * size),
    lambda *arrays, **options: _both_ways(*arrays, causal=True, **options),
    lambda dout, *arrays: _expected_both_ways(dout, *arrays, visible=references.band(*[dout.shape[2]] * 2)),
    1,
    _BACKWARD,
)
_PACKED = Family(
    lambda rng, size: _packed(rng, size, like_q=2),
    lambda dout, q, k, v, totals, impl="portable": _both_ways(dout, q, k, v, cu_seqlens=(totals, totals), impl=impl),
    lambda dout, q, k, v, totals: _expected_both_ways(
        dout, q, k, v, visible=references.same_sequence(totals, q.shape[2])
    ),
    1,
    _BACKWARD,
)

FAMILIES = {
    "decode": Family(lambda rng, size: _heads(rng, [1], 8 + size), rt.attention, references.attention, 4, _FORWARD),
    "attention": Family(  # Where cuDNN serves, it builds a plan for each shape.
        lambda rng, size: _heads(rng, [64], 64 * size), rt.attention, references.attention, 1, _FORWARD, most_shapes=2
    ),
    "attention_masked": Family(
        _padded_batch,
        lambda q, k, v, mask, lengths: rt.attention(q, k, v, mask=mask, lengths=(None, lengths)),
        lambda q, k, v, mask, lengths: references.attention(
            q, k, v, visible=mask * (np.arange(k.shape[2]) < lengths[:, None, None, None])
        ),
        1,
        _FORWARD,
        most_shapes=2,
    ),
    "attention_backward": Family(
        lambda rng, size: _heads(rng, [40, 40], 40 + size),
        lambda *arrays: _both_ways(*arrays, impl="portable"),
        _expected_both_ways,
        2,
        _BACKWARD,
    ),
    "attention_softcap_backward": Family(
        lambda rng, size: [*_heads(rng, [40 + size] * 2, 40 + size), _sinks(rng)],
        lambda dout, q, k, v, sinks: _both_ways(
            dout, q, k, v, causal=True, window=(_WINDOW, None), softcap=_SOFTCAP, sinks=sinks
        ),
        lambda dout, q, k, v, sinks: _expected_both_ways(
            dout, q, k, v, visible=references.band(q.shape[2], k.shape[2], _WINDOW), softcap=_SOFTCAP, sinks=sinks
        ),
        2,
        _BACKWARD,
    ),
    "attention_cudnn": on_cudnn(_CAUSAL),
    "packed_attention": Family(
        lambda rng, size: [*_packed(rng, size, like_q=1), _sinks(rng)],
        lambda q, k, v, totals, sinks: rt.attention(
            q, k, v, softcap=_SOFTCAP, sinks=sinks, cu_seqlens=(totals, totals)
        ),
        lambda q, k, v, totals, sinks: references.attention(
            q, k, v, visible=references.same_sequence(totals, q.shape[2]), softcap=_SOFTCAP, sinks=sinks
        ),
        2,
        _FORWARD,
    ),
    "packed_attention_backward": _PACKED,
    "packed_attention_cudnn": on_cudnn(_PACKED),
    "paged_decode": Family(
        _paged,
        lambda q, k, v, table, lengths: rt.attention(q, k, v, page_table=table, lengths=(None, lengths)),
        _expected_paged,
        2,
        _FORWARD,
    ),
    "paged_window": Family(
        lambda rng, size: [*_paged(rng, size, queries=4), _sinks(rng)],
        lambda q, k, v, table, lengths, sinks: rt.attention(
            q, k, v, page_table=table, lengths=(None, lengths), causal="bottom_right", window=(8, None), sinks=sinks
        ),
        lambda q, k, v, table, lengths, sinks: _expected_paged(
            q, k, v, table, lengths, visible=references.band(4, int(lengths[0]), 8), sinks=sinks
        ),
        2,
        _FORWARD,
    ),
}
