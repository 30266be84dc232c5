import itertools

import numpy as np
import pytest
from matmul_support import assert_close, exact, fp8_sum_error, gelu, scaled
from support import BF16, FP8, normal, poisoned

import gpurt as rt

FN, FNUZ = FP8[:2]
BLOCKS = {
    "tensor": (None, None),
    "rows": ((1, -1), (1, -1)),
    "rows-tensor": ((1, -1), None),
    "blocks": ((1, 128), (128, 128)),
    "strips": ((1, 128), (1, 128)),
    "squares": ((128, 128), (128, 128)),
    "tensor-blocks": (None, (128, 256)),
    "small-blocks": ((1, 32), (16, -1)),
}


def check(engine, a, b, out_dtype=np.float32):
    device, impl = engine
    expected = exact(a) @ exact(b)
    out = poisoned(expected.shape, out_dtype, device)
    rt.matmul(a, b, out_dtype=out_dtype, out=out, impl=impl)
    assert_close(out, expected, fp8_sum_error(device, a.shape[-1]))


@pytest.mark.parametrize("blocks", BLOCKS)
@pytest.mark.parametrize(("m", "k", "n"), [(8, 512, 144), (131, 300, 15)])
def test_scales(engine, blocks, m, k, n):
    device, (first, second) = engine[0], BLOCKS[blocks]
    check(engine, scaled(device, (m, k), FN, first), scaled(device, (n, k), FN, second, 1).T)


@pytest.mark.parametrize("blocks", ["tensor", "rows", "blocks"])
def test_aligned_products_of_the_chips_own_type_run_in_fp8(library, blocks):
    device, (first, second) = library[0], BLOCKS[blocks]
    if library[1] == "blas" or not device.info.fp8_types or (blocks == "blocks" and device.info.arch != "sm_90a"):
        pytest.skip("needs a library with this kind of fp8 product")
    dtype = device.info.fp8_types[0]
    a, b = scaled(device, (32, 512), dtype, first), scaled(device, (256, 512), dtype, second, 1).T
    explained = rt.plan(rt.matmul, a, b).explain()
    assert f"in {dtype}" in explained
    assert "b is " not in explained


@pytest.mark.parametrize("block", [None, (1, -1)], ids=["tensor", "rows"])
def test_scales_that_start_four_bytes_into_their_allocation(engine, block):
    codes = (rt.asarray(normal((16, 64), FN, seed), device=engine[0]) for seed in range(2))
    scales = rt.asarray(np.linspace(0.5, 2, 17), "float32", engine[0])
    a, b = (rt.Scaled(each, scales[1:, None] if block else scales[1], block) for each in codes)
    check(engine, a, b.T)


def test_every_pair_of_types(engine):
    for first, second in itertools.product(FP8, repeat=2):
        check(engine, scaled(engine[0], (5, 48), first, None), scaled(engine[0], (48, 16), second, None, 1), BF16)


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize("block", [None, (1, 128)], ids=["tensor", "blocks"])
def test_all_256_codes(engine, dtype, block):
    device, impl = engine
    codes = np.zeros((256, 144), np.uint8)
    codes[:, 7] = np.arange(256)
    scale = np.full((256, 2) if block else (), 0.5, np.float32)
    every = rt.Scaled(rt.asarray(codes.view(dtype), device=device), rt.asarray(scale, device=device), block)
    ones, expected = rt.asarray(np.ones((16, 144), dtype), device=device), exact(every)[:, 7:8].repeat(16, 1)
    np.testing.assert_array_equal(exact(rt.matmul(every, ones.T, out_dtype="float32", impl=impl)), expected)
    np.testing.assert_array_equal(exact(rt.matmul(ones, every.T, out_dtype="float32", impl=impl)), expected.T)


def test_bare_operands_of_odd_size_give_bfloat16(engine):
    device, impl = engine
    a, b = (rt.asarray(normal(shape, FN), device=device) for shape in ((2, 32), (32, 15)))
    got = rt.matmul(a, b, impl=impl)
    assert got.dtype == BF16
    assert_close(got, exact(a) @ exact(b), fp8_sum_error(device, 32))


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("block", [None, (1, -1), (128, 128)], ids=["tensor", "rows", "blocks"])
def test_only_the_weights_need_be_fp8(engine, dtype, block):
    check(
        engine, rt.asarray(normal((3, 200), dtype), device=engine[0]), scaled(engine[0], (20, 200), FN, block).T, dtype
    )


@pytest.mark.parametrize("block", [None, (1, -1, -1), (1, 1, -1), (1, 1, 128)], ids=str)
@pytest.mark.parametrize("shared", [True, False], ids=["one-b", "batched-b"])
def test_batches(engine, block, shared):
    b = scaled(engine[0], (32, 160) if shared else (3, 32, 160), FN, block and block[shared:], 1)
    check(engine, scaled(engine[0], (3, 6, 160), FN, block), b.mT)


def test_vectors_and_empty_sums(engine):
    device = engine[0]
    matrix, vector = scaled(device, (9, 160), FN, (1, 128)), scaled(device, (160,), FN, (128,), 1)
    check(engine, matrix, vector)
    check(engine, vector, matrix.T)
    check(engine, scaled(device, (3, 0), FN, (1, 128)), scaled(device, (0, 4), FN, None))


@pytest.mark.parametrize("dtype", [FN, FNUZ])
@pytest.mark.parametrize("blocks", ["tensor", "rows", "blocks"])
def test_the_epilogue(engine, dtype, blocks):
    device, (first, second) = engine[0], BLOCKS[blocks]
    a, b = scaled(device, (12, 256), dtype, first), scaled(device, (32, 256), dtype, second, 1).T
    c, bias = (rt.asarray(normal(shape, BF16), device=device) for shape in ((12, 32), (32,)))
    got = rt.matmul(a, b, c=c, alpha=0.125, beta=2, bias=bias, activation="gelu", impl=engine[1])
    assert_close(got, gelu(exact(a) @ exact(b) / 8 + 2 * exact(c) + exact(bias)), 1e-3 + fp8_sum_error(device, 256) / 8)


@pytest.mark.parametrize("out_dtype", [FN, FNUZ, FP8[2]])
@pytest.mark.parametrize("out_scale", [None, 2**-12], ids=["found", "saturating"])
def test_an_fp8_result(engine, out_dtype, out_scale):
    device, impl = engine
    a, b = scaled(device, (16, 64), FN, None), scaled(device, (32, 64), FN, None, 1).T
    got, product = rt.matmul(a, b, out_dtype=out_dtype, out_scale=out_scale, impl=impl), exact(a) @ exact(b)
    largest, scale = {FN: 448, FNUZ: 240}.get(out_dtype, 57344), float(exact(got.scale))
    assert scale == pytest.approx(out_scale or np.abs(product).max() / largest, rel=1e-3)
    assert_close(got.data, np.clip(product / scale, -largest, largest), 2**-9 + fp8_sum_error(device, 64) / scale)


def test_long_sums_are_promoted(engine):
    device, impl = engine
    ones = rt.asarray(np.full((16, 4096 if device.internal.is_small else 65536), 1.125, FN), device=device)
    got = rt.matmul(ones, ones.T, out_dtype="float32", impl=impl)
    np.testing.assert_allclose(exact(got), 1.125**2 * ones.shape[1], rtol=2e-4)


@pytest.mark.parametrize("blocks", ["tensor", "rows", "blocks"])
def test_real_sizes(engine, blocks):
    device, (first, second) = engine[0], BLOCKS[blocks]
    if device.internal.is_small:
        pytest.skip("needs a real GPU")
    for m, k, n in [(1024, 1024, 2048), (1001, 1000, 1203)]:
        check(engine, scaled(device, (m, k), FN, first), scaled(device, (n, k), FN, second, 1).T, BF16)
