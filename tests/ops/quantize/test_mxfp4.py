import ml_dtypes
import numpy as np
import pytest
from matmul_support import exact, mxfp4
from support import BF16, normal

import gpurt as rt

STEPS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture
def runner(request):
    if request.param[1] == "hopper":
        pytest.skip("quantize has no hopper implementation")
    return rt.device(request.param[0]), request.param[1]


def by_the_rule(x):
    """The values that OCP MX gives finite blocks: the nearest step, and of two the one with an even code."""
    blocks = x.astype(np.float64).reshape(-1, 32)
    with np.errstate(divide="ignore"):
        scale = 2.0 ** np.clip(np.floor(np.log2(np.abs(blocks).max(1, keepdims=True))) - 2, -127, 127)
    distances = np.abs(np.abs(blocks / scale)[..., None] - STEPS) + np.arange(8) % 2 * 1e-12
    return (np.copysign(STEPS[distances.argmin(-1)], blocks) * scale).reshape(x.shape)


def quantized(runner, x):
    device, impl = runner
    there = rt.asarray(x, device=device)
    out = mxfp4(device, x.shape, scales=(254, 255))
    assert rt.quantize(there, "mxfp4", out=out, impl=impl).data.ptr == out.data.ptr
    return out


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=str)
def test_the_ocp_rule(runner, dtype):
    x = normal((3, 7, 96), np.float32) * 2.0 ** np.arange(-10, 11).reshape(3, 7, 1)
    x[0, 0, :32] = np.arange(32) / 4 * (-1) ** (np.arange(32) // 3)  # every tie, and values that saturate
    x[0, 1, :32] = 0
    x = x.astype(dtype)
    np.testing.assert_array_equal(exact(quantized(runner, x)), by_the_rule(x))


def test_the_ends_of_the_range_and_strided_input(runner):
    x = (normal((64, 5), np.float64).clip(-3, 3) * [1e38, 1e-36, 1e-38, 1e-42, 1]).astype(np.float32).T
    np.testing.assert_array_equal(exact(quantized(runner, x)), by_the_rule(x))


@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf])
def test_a_block_that_is_not_finite_gets_the_scale_255(runner, wild):
    x = np.ones((2, 64), np.float32)
    x[1, 5] = wild
    assert quantized(runner, x).scale.numpy().tolist() == [[125, 125], [255, 125]]


def test_its_parts_and_views(device):
    made = rt.quantize(rt.asarray(normal((2, 3, 64), BF16), device=device), "mxfp4")
    assert (made.shape, made.dtype, made.block) == ((2, 3, 64), ml_dtypes.float4_e2m1fn, (1, 1, 32))
    assert (made.data.shape, made.data.dtype, made.scale.shape, made.scale.dtype) == ((2, 3, 32), "u1", (2, 3, 2), "u1")
    assert (made.mT.shape, made.mT.block, made.T.shape) == ((2, 64, 3), (1, 32, 1), (64, 3, 2))
    same = rt.Scaled.mxfp4(made.data, made.scale.view("float8_e8m0fnu"))
    np.testing.assert_array_equal(same.mT.dequantize().numpy(), exact(made).mT)
    np.testing.assert_array_equal(made.prepack().dequantize().numpy(), exact(made))


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.float64], ids=str)
def test_dequantize_with_every_scale(device, order, dtype):
    every = mxfp4(device, (128, 64))
    every.scale.copy_from(np.arange(256, dtype=np.uint8).reshape(128, 2))
    with np.errstate(over="ignore"):
        expected = exact(exact(every).astype(dtype))
    np.testing.assert_array_equal(exact(order(every).dequantize(dtype)), expected)
    np.testing.assert_array_equal(exact(order(every).T.dequantize(dtype)), expected.T)


def bytes_of(*shape):
    return np.zeros(shape, np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.Scaled.mxfp4(bytes_of(4, 32), bytes_of(4, 3)), ValueError, r"\(4, 32\) and scales \(4, 3\)"),
        (lambda: rt.Scaled.mxfp4(bytes_of(4, 2, 8), bytes_of(4, 2)), ValueError, r"\(4, 2, 8\) and scales \(4, 2\)"),
        (lambda: rt.Scaled.mxfp4(bytes_of(16), bytes_of()), ValueError, r"\(16,\) and scales \(\)"),
        (lambda: rt.Scaled.mxfp4(bytes_of(4, 2, 32)[..., :16], bytes_of(4, 2)), ValueError, "not one run"),
        (lambda: rt.Scaled.mxfp4(np.zeros((4, 16), "i1"), bytes_of(4, 1)), TypeError, "blocks is int8"),
        (lambda: rt.Scaled.mxfp4(bytes_of(4, 16), np.ones((4, 1), "f4")), TypeError, "scales is float32"),
        (lambda: mxfp4("cpu", (4, 32)).to("float8_e4m3fn"), TypeError, "float4_e2m1fn"),
        (lambda: rt.quantize(np.ones((4, 48), "f4"), "mxfp4"), ValueError, r"\(4, 48\).*multiple of 32"),
        (lambda: rt.quantize(np.ones((4, 32), "f4"), "mxfp4", scale=2.0), ValueError, "neither block nor scale"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
