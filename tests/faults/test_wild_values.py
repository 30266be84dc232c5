"""Sizes, ids and lengths on the device that no host has checked.

Redzones catch a stray write. They hold a pattern, so a stray read shows as a wrong result.
"""

import attention_support
import experts
import numpy as np
import pytest
import ragged
from matmul_support import exact
from support import BF16, normal

import gpurt as rt
from gpurt.ops.moe.backward import moe_backward

INTEGERS = ["int32", "int64", "uint64", *(pytest.param(name, marks=pytest.mark.full) for name in ("uint32", "int8"))]


def wild(dtype):
    """Lists of four whose sums wrap, or that become small numbers when they are truncated or change sign."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    half = high // 2 + 1
    found = [[high] * 4, [low] * 4, [5, low, 7, high], [3, high, high, 2], [half] * 4, [high - 2, 9, low + 1, 1]]
    if high > 2**32:
        found += [[2**32, 1, 1, 1], [2, 2**32 + 3, 2**31, 1], [0, 2**31, 2**31, 4]]
    if low < -(2**32):
        found += [[4, 3 - 2**32, -1, 6]]
    return np.array(found, dtype)


def cases(*others):
    found = [("cpu", "numpy")]
    for gpu in rt.devices()[:-1]:
        serving = {
            "portable": True,
            "hopper": gpu.info.arch == "sm_90a",
            "cudnn": gpu.backend == "cuda",
            "expand": True,
        }
        found += [(str(gpu), impl) for impl in ("portable", *others) if serving[impl] and not gpu.index]
    found += [("cpu", "portable")] * (len(found) == 1)
    return pytest.mark.parametrize(("where", "impl"), found)


@cases("hopper", "expand")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_group_sizes(where, impl, dtype):
    lhs, rhs, other = normal((104, 64), BF16), normal((4, 64, 64), BF16, 1), normal((104, 64), BF16, 2)
    with rt.redzones():
        a, b, c = (rt.asarray(each, device=where) for each in (lhs, rhs, other))
        for sizes in wild(dtype):
            there = rt.asarray(sizes, device=where)
            forward, gradient = rt.ragged_dot(a, b, there, impl=impl), rt.ragged_dot(a.T, c, there, impl=impl)
            ragged.assert_matches(forward.numpy(), ragged.reference(lhs, rhs, sizes), 64)
            ragged.assert_matches(gradient.numpy(), ragged.gradient_reference(lhs.T, other, sizes), 104)


@pytest.mark.full
@cases("hopper", "expand")
@pytest.mark.parametrize("blocks", [(None, None), ((1, 128), (1, 128, 128)), "weights only"], ids=str)
def test_group_sizes_in_fp8(where, impl, blocks):
    def quantized(shape, block):
        host = rt.quantize(normal(shape, np.float32), "float8_e4m3fn", block=block)
        data, scale = (rt.asarray(each, device=where) for each in (host.data, host.scale))
        return rt.Scaled(data, scale, block), host.dequantize().numpy()

    with rt.redzones():
        if blocks == "weights only":
            lhs = normal((104, 128), BF16)
            a, (b, rhs) = rt.asarray(lhs, device=where), quantized((2, 128, 128), None)
        else:
            (a, lhs), (b, rhs) = map(quantized, [(104, 128), (2, 128, 128)], blocks)
        for sizes in wild("int64")[:, :2]:
            got = rt.ragged_dot(a, b.mT, rt.asarray(sizes.copy(), device=where), impl=impl)
            experts.assert_near(got, ragged.reference(lhs, rhs.mT, sizes), 8e-3)


@cases("hopper")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_expert_ids_count_as_skipped(where, impl, dtype):
    rng, strays = np.random.default_rng(0), [each for each in np.unique(wild(dtype)) if not 0 <= each < 4]
    ids = np.array([*strays, *rng.integers(0, 4, 104 - len(strays)).tolist()], object).astype(dtype)
    ids = rng.permutation(ids).reshape(52, 2)
    with rt.redzones():
        layer = experts.layer(rt.device(where), 52, 2, 4, 64, 64, k_major=False)
        d_out, results = rt.asarray(normal((52, 64), BF16), device=where), []
        for given in (ids, np.where((ids >= 0) & (ids < 4), ids.astype(np.int64), -1)):
            layer["expert_ids"] = rt.asarray(given, device=where)
            results.append({"result": rt.moe(**layer, impl=impl), **moe_backward(d_out, **layer, impl=impl)})
    experts.assert_near(results[0]["result"], experts.reference(**experts.values(layer)), 8e-3)
    for name, got in results[0].items():
        np.testing.assert_allclose(exact(got), exact(results[1][name]), 0, equal_nan=False, err_msg=name)


@cases("cudnn")
@pytest.mark.parametrize(("queries", "keys", "causal"), [(40, 40, False), (40, 40, "bottom_right"), (1, 600, False)])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_lengths(where, impl, dtype, queries, keys, causal):
    """One query and many keys is decoding, which splits the keys and has no backward pass."""
    every = np.unique(wild(dtype))
    lengths = every[np.minimum(np.arange(40), len(every) - 1)]  # each meets the largest, in one shape for every type
    assert 2 * len(every) <= len(lengths)
    pair = lengths, lengths[::-1].copy()
    clipped = [np.array([min(max(int(each), 0), 600) for each in side]) for side in pair]
    values = attention_support.operands(len(lengths), 1, 1, queries, keys)
    with rt.redzones():
        there = tuple(rt.asarray(each, device=where) for each in pair)
        results = attention_support.run((rt.device(where), impl), values, queries > 1, lengths=there, causal=causal)
    attention_support.assert_matches(results, *attention_support.reference(*values, lengths=clipped, causal=causal))
