import functools

import numpy as np
import pytest
from matmul_support import assert_close, exact, fp8_sum_error, scaled, sum_error
from ragged import gradient_reference, reference, unless_hopper
from support import BF16, FP8, normal, poisoned

import gpurt as rt
from gpurt.dispatch import calls
from gpurt.ops.ragged_dot import hopper

FN, FNUZ, E5M2, E5M2_FNUZ = FP8

# The blocks of lhs [m, k], and of the weights as they are stored, [g, n, k].
SCALES = {
    "tensor": (None, None),
    "expert": (None, (1, -1, -1)),
    "rows": ((1, -1), (1, 1, -1)),
    "blocks": ((1, 128), (1, 128, 128)),
    "blocks and columns": ((3, 256), (2, 5, -1)),
    "rows and blocks": ((1, -1), (1, 256, 128)),
}
NOT_ON_HOPPER = {"fine weights": ((1, 128), (1, 1, 128)), "small blocks": ((1, 32), (1, 32, 48))}


def native(device):
    return (*device.info.fp8_types, FN)[0]


def check(runner, lhs, rhs, sizes, bias=None, out_dtype=np.float32):
    device, impl = runner
    product = reference if len(rhs.shape) == 3 else gradient_reference
    expected = product(exact(lhs), exact(rhs), sizes, *[] if bias is None else [exact(bias)])
    out = poisoned(expected.shape, out_dtype or BF16, device)
    rt.ragged_dot(lhs, rhs, sizes, bias=bias, out_dtype=out_dtype, out=out, impl=impl)
    assert_close(out, expected, 4 * fp8_sum_error(device, lhs.shape[1]))  # the scales reach 2 each


def operands(device, sizes, k, n, blocks, types=None):
    first, second = types or [native(device)] * 2
    lhs = scaled(device, (sum(sizes) + 5, k), first, blocks[0])
    return lhs, scaled(device, (len(sizes), n, k), second, blocks[1], 1).mT, sizes


@pytest.mark.parametrize("sizes", [[200, 0, 1, 70, 140], [3, 0, 1, 40]], ids=["prefill", "decode"])
@pytest.mark.parametrize("scales", [*SCALES, *NOT_ON_HOPPER])
def test_scales_with_partial_blocks(runner, scales, sizes):
    chosen = runner if scales in SCALES else unless_hopper(runner)
    check(chosen, *operands(runner[0], sizes, 304, 264, (SCALES | NOT_ON_HOPPER)[scales]))


@pytest.mark.parametrize("scales", [*SCALES, *NOT_ON_HOPPER])
def test_expand(device, scales):
    check((device, "expand"), *operands(device, [20, 0, 1, 30], 304, 136, (SCALES | NOT_ON_HOPPER)[scales]))


@pytest.mark.parametrize("scales", ["rows", "blocks", "blocks and columns"])
@pytest.mark.every_chip
def test_every_tile_height(runner, scales):
    check(runner, *operands(runner[0], [*range(1, 260, 16), 192, 256], 272, 16, SCALES[scales]))


@pytest.mark.every_chip
def test_random_problems(runner):
    rng, on_gpu = np.random.default_rng(7), not runner[0].internal.is_small
    for _ in range(40 if on_gpu else 3):
        sizes = rng.integers(0, rng.choice([3, 40, 700 if on_gpu else 60]), rng.integers(1, 40 if on_gpu else 5))
        k, n = 16 * int(rng.integers(1, 60 if on_gpu else 20)), int(rng.integers(1, 600 if on_gpu else 150))
        check(runner, *operands(runner[0], sizes.tolist(), k, n, SCALES[rng.choice(list(SCALES))]))


def test_bias_bare_operands_and_the_default_type(runner):
    lhs, rhs, sizes = operands(runner[0], [2, 100], 32, 15, SCALES["rows"])
    check(runner, lhs.data, rhs.data, sizes, rt.asarray(normal((2, 15), BF16), device=runner[0]), out_dtype=None)


def test_block_scales_with_a_bias_in_bfloat16(runner):
    bias = rt.asarray(normal((2, 203), BF16), device=runner[0])
    check(runner, *operands(runner[0], [77, 300], 272, 203, SCALES["blocks"]), bias, out_dtype=None)


def test_block_scales_in_either_order_over_a_long_k(runner):
    lhs, rhs, sizes = operands(runner[0], [300], 1168, 16, SCALES["blocks"])
    check(runner, lhs, rhs, sizes)
    check(
        runner, rt.Scaled(lhs.data, rt.asarray(np.asfortranarray(lhs.scale), device=runner[0]), lhs.block), rhs, sizes
    )


def test_odd_k_and_weights_stored_the_other_way(runner):
    device = runner[0]
    lhs, _, sizes = operands(device, [2, 30], 131, 48, SCALES["blocks"])
    check(unless_hopper(runner), lhs, scaled(device, (2, 131, 48), native(device), (1, 128, 128)), sizes)
    check(unless_hopper(runner), lhs, scaled(device, (2, 47, 131), native(device), (1, 128, 128)).mT, sizes)


@pytest.mark.parametrize("wide", [BF16, np.float16, np.float32], ids=["bf16", "f16", "f32"])
@pytest.mark.parametrize("sizes", [[*range(1, 140, 16), 300], [2, 0, 35]], ids=["prefill", "decode"])
def test_wide_tokens_with_fp8_weights_lose_nothing(runner, wide, sizes):
    device, impl = unless_hopper(runner) if wide is np.float32 else runner
    lhs = normal((sum(sizes) + 3, 304), wide, 1)
    for block in ((1, 128, 128), (1, 1, -1), (2, 3, 256)):
        rhs = scaled(device, (len(sizes), 136, 304), FN, block).mT
        out = poisoned((len(lhs), 136), np.float32, device)
        rt.ragged_dot(rt.asarray(lhs, device=device), rhs, sizes, out_dtype="float32", out=out, impl=impl)
        assert_close(out, reference(lhs, exact(rhs), sizes), 2 * sum_error(304))


def test_weights_scales_may_be_zero_negative_or_far_apart(runner):
    """hopper keeps its sums in units of each block's scale, which must survive any change from block to block."""
    device, impl = runner
    lhs, codes = normal((130, 512), BF16), rt.asarray(normal((1, 8, 512), FN, 1), device=device)
    scales = np.tile(np.float32([1.7, 0.3, 1.1, 0.9]), (1, 8, 1))
    for column, scale in enumerate([0, -1.3, 1.5e30, 1.5e-30, 1e-41, np.nan, np.inf]):
        scales[0, column, 1] = scale
    rhs = rt.Scaled(codes, rt.asarray(scales, device=device), (1, 1, 128)).mT
    got = rt.ragged_dot(rt.asarray(lhs, device=device), rhs, [130], out_dtype="float32", impl=impl).numpy()
    with np.errstate(invalid="ignore"):
        expected = reference(lhs, exact(rhs), [130])
    assert not np.isfinite(got[:, 5:7]).any()
    for column in (0, 1, 2, 3, 4, 7):
        assert_close(got[:, column], expected[:, column], 2e-6 * np.abs(expected[:, column]).max())


@pytest.mark.parametrize("dtype", [BF16, "float16", "float8_e8m0fnu"], ids=str)
@pytest.mark.parametrize("wide_tokens", [False, True])
def test_narrow_scales_give_what_their_values_give_in_float32(runner, dtype, wide_tokens):
    def product(*types):
        factors = [
            rt.Scaled(each.data, functools.reduce(rt.Array.astype, types, each.scale), each.block) for each in given
        ]
        tokens = given[0].dequantize(BF16) if wide_tokens else factors[0]
        return rt.ragged_dot(tokens, factors[1], sizes, impl=runner[1]).numpy()

    *given, sizes = operands(runner[0], [70, 0, 140], 304, 136, SCALES["blocks"])
    np.testing.assert_array_equal(product(dtype), product(dtype, "float32"))


@pytest.mark.parametrize("tokens", ["fp8", "bfloat16", "float16"])
@pytest.mark.parametrize("out_dtype", [np.float32, BF16], ids=str)
def test_each_of_hoppers_tilings(gpu, tokens, out_dtype, monkeypatch):
    if gpu.info.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    sizes = [*range(1, 270, 19), 0, 700]
    lhs, rhs, _ = operands(gpu, sizes, 1168, 840, SCALES["blocks"])
    lhs = lhs if tokens == "fp8" else lhs.dequantize(tokens)
    kernels = hopper.candidates(rt.plan(rt.ragged_dot, lhs, rhs, sizes).internal.problem)
    for spare, kernel in enumerate(kernels, 1):
        monkeypatch.setattr(hopper, "candidates", lambda problem, kernel=kernel: [kernel])
        narrower = rt.Scaled(rhs.data[..., : -8 * spare], rhs.scale, rhs.block)  # A Plan is cached with its runner.
        calls.forget_scripts()
        check((gpu, "hopper"), lhs, narrower, sizes, out_dtype=out_dtype)


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.every_chip
def test_all_256_codes_of_weights_beside_wide_tokens(runner, dtype):
    device, impl = runner
    codes = np.zeros((256, 16), np.uint8)
    codes[:, 5] = range(256)
    weights, ones = rt.asarray(codes.view(dtype), device=device)[None].mT, rt.asarray(np.ones((1, 16)), BF16, device)
    np.testing.assert_array_equal(
        exact(rt.ragged_dot(ones, weights, [1], impl=impl))[0], exact(codes.view(dtype)[:, 5])
    )


@pytest.mark.parametrize("types", [*zip(FP8, FP8, strict=True), (FNUZ, FN), (FN, E5M2), (E5M2, FN)], ids="-".join)
def test_all_256_codes_of_both_operands(runner, types):
    """Each sum has one term, so the result is exact, and NaN or infinite just where the product is."""
    device, impl = runner if {*types} <= {FN, E5M2} else unless_hopper(runner)
    lhs, rhs = (np.zeros((256, 16), np.uint8) for _ in types)
    lhs[:, 5] = rhs[:, 5] = range(256)
    lhs, rhs = lhs.view(types[0]), rhs.view(types[1])
    there = rt.Scaled(rt.asarray(lhs, device=device), 0.5), rt.asarray(rhs, device=device)[None].mT
    with np.errstate(invalid="ignore"):
        expected = np.outer(exact(lhs[:, 5]) / 2, exact(rhs[:, 5]))
    np.testing.assert_array_equal(rt.ragged_dot(*there, [256], out_dtype="float32", impl=impl).numpy(), expected)


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize(("impl", "splits_k"), [("expand", False), ("expand", True), ("portable", True)])
def test_all_256_codes_through_expand_and_the_weight_gradient(device, dtype, impl, splits_k):
    codes = np.zeros((256, 16), np.uint8)
    codes[:, 5] = range(256)
    there, values = rt.asarray(codes.view(dtype), device=device), exact(codes.view(dtype)[:, 5])
    rhs, sizes = (there.T, [16]) if splits_k else (there[None].mT, [256])
    out = rt.ragged_dot(rt.Scaled(there, 0.5), rhs, sizes, out_dtype="float32", impl=impl)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out.numpy().reshape(256, 256), np.outer(values / 2, values))


@pytest.mark.every_chip
def test_long_sums_are_promoted(runner):
    """Without promotion, Hopper's accumulator stops counting ones beside 2^14."""
    device, impl = runner
    k = 2048 if device.internal.is_small else 65536
    lhs, rhs = np.ones((4, k), native(device)), np.ones((1, 8, k), native(device))
    lhs[:, :128], rhs[..., :128] = 16, 16
    out = rt.ragged_dot(
        rt.asarray(lhs, device=device), rt.asarray(rhs, device=device).mT, [4], out_dtype="f4", impl=impl
    )
    assert (out.numpy() == 128 * 256 + k - 128).all()


@pytest.mark.parametrize("block", [None, (-1, 1), (128, 1), (1, 128)], ids=str)
@pytest.mark.parametrize("expand", [False, True], ids=["fused", "expand"])
def test_the_weight_gradient(device, block, expand):
    lhs, rhs = scaled(device, (300, 144), FN, block), scaled(device, (300, 40), E5M2_FNUZ, block, 1)
    check((device, "expand" if expand else "fused"), lhs.T, rhs, [70, 0, 201])


def test_the_matrix_unit_multiplies_native_types(gpu):
    problem = operands(gpu, [2, 100], 128, 16, SCALES["blocks"])
    explanation = rt.plan(rt.ragged_dot, *problem, impl="portable").explain()
    assert ("widened" not in explanation) == (native(gpu) in gpu.info.matrix_types)
