"""The calls to make. A family's shapes differ only in run-time sizes, so they share a few kernels."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np

import gpurt as rt
from stressing import references

BF16 = np.dtype(ml_dtypes.bfloat16)
_WIDTH, _GROUPS, _HEAD, _CHANNELS, _K, _PAGE = 64, 4, 32, 16, 8, 16


class Family(NamedTuple):
    operands: Callable  # on the host, given a generator and a size from 1 up
    call: Callable
    reference: Callable
    share: int  # of the shapes, which is small where a new one takes long to plan
    tolerance: float = 0  # as a share of the largest value. Sums of small integers need none
    most_shapes: int | None = None


class Case(NamedTuple):
    name: str
    size: int

    @property
    def family(self):
        return FAMILIES[self.name]

    def operands(self, rng):
        return self.family.operands(rng, self.size)

    def run(self, operands):
        result = self.family.call(*operands)
        if isinstance(result, rt.Scaled):
            return [result.data, result.scale]
        return list(result) if isinstance(result, tuple) else [result]

    def expected(self, operands):
        return self.family.reference(*(each.astype(np.float64) for each in operands))

    def is_right(self, result, expected):
        rounded = np.asarray(expected).astype(result.dtype).astype(np.float32)
        allowed = self.family.tolerance * np.abs(rounded).max()
        return result.shape == rounded.shape and (np.abs(result.astype(np.float32) - rounded) <= allowed).all()


def _integers(rng, *shapes, most=2):
    return [rng.integers(-most, most + 1, shape, np.int8).astype(BF16) for shape in shapes]


def _fractions(rng, *shapes):
    return [each / BF16.type(8) for each in _integers(rng, *shapes, most=7)]


def _sizes(rng, total):
    """They leave a few rows over."""
    return rng.multinomial(total, [0.4, 0.05, 0.3, 0.2, 0.05])[:_GROUPS].astype(np.int32)


def _ragged(rng, size):
    return [*_integers(rng, (100 + size, _WIDTH), (_GROUPS, _WIDTH, _WIDTH)), _sizes(rng, 100 + size)]


def _ragged_gradient(rng, size):
    return [*_integers(rng, *[(100 + size, _WIDTH)] * 2), _sizes(rng, 100 + size)]


def _layer(rng, size):
    tokens = 50 + size
    floats = _fractions(rng, (tokens, _WIDTH), (_GROUPS, _WIDTH, 2 * _WIDTH), (_GROUPS, _WIDTH, _WIDTH))
    return [*floats, rng.integers(0, _GROUPS, (tokens, 2)), rng.random((tokens, 2), np.float32)]


def _product(rng, size):
    return _integers(rng, (1 + size, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH,))


def _to_quantize(rng, size):
    (x,) = _integers(rng, (128 + size, _WIDTH), most=7)
    x[0, 0] = 7  # the scale is then a power of two, and nothing rounds
    return [x]


def _volume(size):
    return 1 + size // 8, 2 + size % 8, 4, 4, _CHANNELS


_FILTERS = _CHANNELS, 3, 3, 3, _CHANNELS


def _convolution(rng, size):
    return _integers(rng, _volume(size), _FILTERS)


def _heads(rng, queries, keys):
    return _fractions(rng, *[(1, 2, length, _HEAD) for length in (*queries, keys, keys)])


def _totals(rng, total):
    return np.cumsum([0, *_sizes(rng, total)], dtype=np.int32)


def _packed(rng, size):
    return [*_heads(rng, [100 + size], 100 + size), *_fractions(rng, (2,)), _totals(rng, 100 + size)]


def _paged(rng, size):
    pages = 2 + size // _PAGE
    arrays = _fractions(rng, (1, 2, 1, _HEAD), *[(pages, 2, _PAGE, _HEAD)] * 2)
    return [*arrays, rng.permutation(pages).astype(np.int32)[None], np.array([_PAGE + size], np.int32)]


def _attend_both_ways(dout, q, k, v, totals=None):
    options = {"cu_seqlens": None if totals is None else (totals, totals), "impl": "portable"}
    return rt.attention_backward(dout, q, k, v, *rt.attention(q, k, v, return_stats=True, **options), **options)


FAMILIES = {
    "ragged_dot": Family(_ragged, rt.ragged_dot, references.ragged_dot, 8),
    "ragged_gradient": Family(
        _ragged_gradient, lambda lhs, rhs, sizes: rt.ragged_dot(lhs.T, rhs, sizes), references.ragged_gradient, 4
    ),
    "moe": Family(_layer, rt.moe, references.moe, 4, 0.02),
    "matmul": Family(_product, lambda a, b, bias: rt.matmul(a, b, bias=bias), references.matmul, 6),
    "quantize": Family(_to_quantize, lambda x: rt.quantize(x, "float8_e4m3fn"), references.quantize, 4),
    "conv3d": Family(_convolution, functools.partial(rt.conv3d, padding=1), references.conv3d, 1),
    "conv3d_backward_data": Family(
        _convolution,
        lambda dy, w: rt.conv3d_backward_data(dy, w, dy.shape, padding=1),
        references.conv3d_backward_data,
        1,
    ),
    "conv3d_backward_weight": Family(
        lambda rng, size: _integers(rng, *[_volume(size)] * 2),
        lambda x, dy: rt.conv3d_backward_weight(x, dy, _FILTERS, padding=1),
        references.conv3d_backward_weight,
        1,
        most_shapes=14,  # larger ones take other kernels
    ),
    "decode": Family(lambda rng, size: _heads(rng, [1], 8 + size), rt.attention, references.attention, 4, 0.02),
    "attention": Family(  # cuDNN builds a plan for each shape
        lambda rng, size: _heads(rng, [64], 64 * size), rt.attention, references.attention, 1, 0.02, most_shapes=2
    ),
    "attention_backward": Family(
        lambda rng, size: _heads(rng, [40, 40], 40 + size), _attend_both_ways, references.attention_backward, 2, 0.03
    ),
    "packed_attention": Family(
        _packed,
        lambda q, k, v, sinks, totals: rt.attention(q, k, v, softcap=2.0, sinks=sinks, cu_seqlens=(totals, totals)),
        references.packed_attention,
        2,
        0.02,
    ),
    "packed_attention_backward": Family(
        lambda rng, size: [*_heads(rng, [100 + size] * 2, 100 + size), _totals(rng, 100 + size)],
        _attend_both_ways,
        references.packed_attention_backward,
        1,
        0.03,
    ),
    "paged_decode": Family(
        _paged,
        lambda q, k, v, table, lengths: rt.attention(q, k, v, page_table=table, lengths=(None, lengths)),
        references.paged_attention,
        2,
        0.02,
    ),
    "top_k": Family(
        lambda rng, size: _integers(rng, (size, 128), most=100),
        functools.partial(rt.top_k, k=_K),
        functools.partial(references.top_k, k=_K),
        4,
    ),
}


def draw(names, count):
    """Up to ``count`` different cases: first one of each family, and then by their shares."""
    ranked = [
        ((size - 1) / FAMILIES[name].share, Case(name, size))
        for name, size in itertools.product(dict.fromkeys(names), range(1, count + 1))
        if size <= (FAMILIES[name].most_shapes or count)
    ]
    return [case for _, case in sorted(ranked)[:count]]


def upload(operands, device):
    return [rt.asarray(each, device=device) for each in operands]


def compile_all(device, drawn):
    """Run each family's smallest case. The compilers release the GIL, so threads share the wait."""

    def run(case):
        with device.stream() as stream:
            case.run(upload(case.operands(np.random.default_rng(0)), device))
            stream.synchronize()

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, {case.name: case for case in reversed(drawn)}.values()))
