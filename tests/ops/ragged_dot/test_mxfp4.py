import numpy as np
import pytest
from matmul_support import assert_close, exact, mxfp4, scaled, sum_error
from ragged import gradient_reference, reference, unless_hopper
from support import BF16, normal, poisoned

import gpurt as rt

WIDE = pytest.mark.parametrize("wide", [BF16, np.float16], ids=["bf16", "f16"])
# Their averages lead hopper to each of its tiles.
SIZES = {"tall": [*range(1, 300, 37), 0, 520], "medium": [*range(1, 70, 7), 0, 140], "short": [2, 0, 35, 8, 9, 17]}


def tokens(device, rows, k, dtype=BF16):
    return rt.asarray(normal((rows, k), dtype, 1), device=device)


def check(runner, order, lhs, rhs, sizes, bias=None, out_dtype=np.float32):
    device, impl = runner
    product = reference if len(rhs.shape) == 3 else gradient_reference
    expected = product(exact(lhs), exact(rhs), sizes, *[] if bias is None else [exact(bias)])
    out = poisoned(expected.shape, out_dtype, device)
    rt.ragged_dot(order(lhs), order(rhs), sizes, bias=bias, out_dtype=out_dtype, out=out, impl=impl)
    assert_close(out, expected, sum_error(lhs.shape[1]) * 2 * max(expected.std() / lhs.shape[1] ** 0.5, 1))


@WIDE
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.every_chip
def test_nothing_is_lost(runner, order, wide, sizes):
    """With 11 scales to a column, each column's start at another offset within a word."""
    device, small = runner[0], runner[0].internal.is_small
    sizes = sizes[-3:] if small else sizes
    rhs = mxfp4(device, (len(sizes), 72 if small else 264, 352)).mT
    check(runner, order, tokens(device, sum(sizes) + 3, 352, wide), rhs, sizes)


def test_random_problems(runner, order):
    device, rng, on_gpu = runner[0], np.random.default_rng(7), not runner[0].internal.is_small
    for seed in range(40 if on_gpu else 3):
        sizes = rng.integers(
            0, rng.choice([3, 90, 700 if on_gpu else 60]), rng.integers(1, 30 if on_gpu else 5)
        ).tolist()
        k, n = 32 * int(rng.integers(1, 100 if on_gpu else 10)), int(rng.integers(1, 600 if on_gpu else 150))
        rhs = mxfp4(device, (len(sizes), n, k), seed, (123, 127 + seed % 3)).mT
        bias = rt.asarray(normal((len(sizes), n), BF16), device=device)
        check(runner, order, tokens(device, sum(sizes) + 1, k), rhs, sizes, bias, BF16)


@WIDE
@pytest.mark.parametrize("rows", [8, 16, 40, 320])
def test_all_16_codes_with_every_scale(runner, order, wide, rows):
    """Each sum has one term, so it is exact. A column has one code and one scale, at a place in k of its own."""
    device, impl = runner
    if device.internal.is_small and rows > 8:
        pytest.skip("only hopper has other kernels for more rows")
    scales = [0, 1, 2, 126, 127, 128, 129, 252, 253, 254, 255] if device.internal.is_small else range(256)
    columns = np.arange(16 * len(scales))
    places, codes = columns * 7 % 96, np.zeros((len(columns), 96), np.uint8)
    codes[columns, places] = columns % 16
    grid = np.full((len(columns), 3), 127, np.uint8)
    grid[columns, places // 32] = np.repeat(scales, 16)
    parts = (codes[:, ::2] | codes[:, 1::2] << 4)[None], grid[None]
    rhs = rt.Scaled.mxfp4(*(rt.asarray(each, device=device) for each in parts)).mT
    lhs = rt.asarray(np.ones((rows, 96)), wide, device)
    got = rt.ragged_dot(lhs, order(rhs), [rows], out_dtype="float32", impl=impl)
    with np.errstate(over="ignore"):
        expected = exact(rhs)[0].sum(0).astype(np.float32)
    np.testing.assert_array_equal(got.numpy(), np.tile(expected, (rows, 1)))


@pytest.mark.parametrize("k", [32, 96, 160, 288])
def test_a_nan_scale_stays_in_its_column(runner, order, k):
    """The bytes after a column's last scale belong to the next, and a stage may reach past k."""
    weights = mxfp4(runner[0], (1, 24, k))
    weights.scale[:, 1::2].copy_from(255)
    got = rt.ragged_dot(tokens(runner[0], 3, k), order(weights.mT), [3], impl=runner[1]).numpy().astype(np.float32)
    assert np.isnan(got[:, 1::2]).all()
    assert np.isfinite(got[:, ::2]).all()


def test_slices_and_prepack(runner, order):
    device, whole = runner[0], mxfp4(runner[0], (3, 41, 224))
    lhs = tokens(device, 30, 96)
    check(runner, order, lhs, rt.Scaled.mxfp4(whole.data[1:, 1:, 16:64], whole.scale[1:, 1:, 1:4]).mT, [10, 20])
    scattered = rt.Scaled.mxfp4(whole.data[1:, :, 3:99:2], whole.scale[1:, :, 1::2]).mT
    check(unless_hopper(runner), order, lhs, scattered, [10, 20])
    packed = order(scattered).prepack()
    check(runner, lambda each: packed if each is scattered else each, lhs, scattered, [10, 20])
    np.testing.assert_array_equal(packed.dequantize().numpy(), exact(scattered))
    assert packed.prepack() is packed


@WIDE
def test_other_uses_are_dequantized(runner, order, wide):
    device, sizes, chosen = runner[0], [20, 0, 44], runner if wide is BF16 else unless_hopper(runner)
    check(chosen, order, tokens(device, 64, 40, wide), mxfp4(device, (3, 40, 96)), sizes)  # as in a gradient
    check(chosen, order, mxfp4(device, (64, 96)), rt.asarray(normal((3, 96, 40), wide), device=device), sizes)
    check(chosen, order, mxfp4(device, (64, 96)).T, tokens(device, 64, 40, wide), sizes)


def test_beside_other_quantized_tokens_and_float32(runner, order):
    device, rhs = runner[0], mxfp4(runner[0], (2, 40, 256)).mT
    check(runner, order, mxfp4(device, (30, 256), 1), rhs, [9, 21])
    check(unless_hopper(runner), order, scaled(device, (30, 256), "float8_e4m3fn", (1, 128)), rhs, [9, 21])
    check(unless_hopper(runner), order, tokens(device, 30, 256, np.float32), rhs, [9, 21])


def test_expand(device, order):
    check((device, "expand"), order, tokens(device, 30, 96), mxfp4(device, (3, 40, 96)).mT, [9, 0, 20])


@pytest.mark.full
def test_autotuning_rejects_no_candidate(gpu, order, cache_dir):
    problem = tokens(gpu, 40, 64), mxfp4(gpu, (2, 24, 64)).mT, [9, 31]
    assert "rejected" not in rt.plan(rt.ragged_dot, *map(order, problem)).autotune().explain()
    check((gpu, None), order, *problem)


def test_errors_give_the_shape_of_the_values():
    with pytest.raises(ValueError, match=r"rhs \(2, 8, 64\) has k = 8; for weights stored .* pass rhs.mT"):
        rt.ragged_dot(normal((4, 64), BF16), mxfp4("cpu", (2, 8, 64)), [2, 2])
