"""16-bit tokens by quantized weights, which are widened as they are read."""

import numpy as np
import pytest
from matmul_support import assert_close, exact, gelu, mxfp4, scaled, sum_error
from support import BF16, normal, poisoned

import gpurt as rt

FN = "float8_e4m3fn"


def on(device, shape, dtype=BF16, seed=0):
    return rt.asarray(normal(shape, dtype, seed), device=device)


@pytest.fixture(params=["mxfp4", "prepacked", "fp8"])
def weights(request, runner, prepack):
    """The operand, and its values."""
    if request.param != "fp8":
        stored = mxfp4(runner[0], (136, 288)).mT
        return prepack(stored) if request.param == "prepacked" else stored, exact(stored)
    if runner[1] == "portable":
        pytest.skip("portable multiplies fp8's scales in, as test_fp8.py tests")
    stored = scaled(runner[0], (136, 288), FN, (128, 128), 5).mT
    return stored, exact(stored)


@pytest.mark.parametrize("shape", [(288,), (1, 288), (3, 50, 288), (0, 288)], ids=str)
def test_shapes_with_a_bias(runner, weights, shape):
    (device, impl), (b, values) = runner, weights
    a, bias, out = on(device, shape), on(device, 136, seed=1), poisoned((*shape[:-1], 136), BF16, device)
    rt.matmul(a, b, bias=bias, out=out, impl=impl if a.size else None)
    assert_close(out, exact(a) @ values + exact(bias), 2 * sum_error(288))


def test_uneven_batches_in_and_out(runner, weights):
    (device, impl), (b, values) = runner, weights
    a, out = on(device, (3, 9, 288))[:, :5], poisoned((3, 7, 136), np.float32, device)[:, 2:]
    rt.matmul(a, b, out_dtype="float32", out=out, impl=impl)
    assert_close(out, exact(a) @ values, 2 * sum_error(288))


def test_the_whole_epilogue_in_place_and_an_fp8_result(runner, weights):
    (device, impl), (b, values) = runner, weights
    a, c, bias = on(device, (2, 5, 288)), on(device, (2, 5, 136), seed=1), on(device, (5, 1), seed=2)
    product = exact(a) @ values
    expected = gelu(product / 8 + 2 * exact(c) + exact(bias))
    rt.matmul(a, b, bias=bias, c=c, alpha=1 / 8, beta=2, activation="gelu", out=c, impl=impl)
    assert_close(c, expected, 1e-4)
    narrow = rt.matmul(a, b, out_dtype=FN, out_scale=rt.asarray(0.5, BF16, device), impl=impl)
    np.testing.assert_allclose(exact(narrow), product, rtol=2**-4, atol=2e-3)


@pytest.mark.parametrize("wide", [BF16, np.float16], ids=["bf16", "f16"])
def test_every_engine_takes_mxfp4_in_any_place(engine, order, wide):
    device, impl = engine
    matrix, batch = mxfp4(device, (40, 64)), mxfp4(device, (2, 24, 64), 1)
    pairs = [(on(device, (5, 64), wide), matrix.mT), (on(device, (5, 40), wide), matrix), (matrix, batch.mT)]
    for a, b in [*pairs, (matrix, on(device, (64, 7), wide))]:
        got = rt.matmul(order(a), order(b), out_dtype="float32", impl=impl)
        assert_close(got, exact(a) @ exact(b), 4 * sum_error(64))


@pytest.mark.parametrize("dtype", [BF16, "float16", "float8_e8m0fnu"], ids=str)
@pytest.mark.parametrize("block", [None, (1, 128)], ids=str)
def test_narrow_scales_give_what_their_values_give_in_float32(engine, dtype, block):
    given = [scaled(engine[0], (rows, 256), FN, block, rows) for rows in (16, 48)]
    narrow = [rt.Scaled(each.data, each.scale.astype(dtype), block) for each in given]
    wide = [each.prepack() for each in narrow]
    assert wide[0].scale.dtype == np.float32
    got, expected = (rt.matmul(a, b.mT, impl=engine[1]).numpy() for a, b in (narrow, wide))
    np.testing.assert_array_equal(got, expected)


def test_by_default_mxfp4_weights_are_not_copied(gpu):
    assert rt.plan(rt.matmul, on(gpu, (4, 64)), mxfp4(gpu, (40, 64)).mT).workspace_bytes == 0
    assert rt.plan(rt.matmul, on(gpu, (4, 64)), mxfp4(gpu, (40, 64)).mT.prepack()).workspace_bytes == 0
