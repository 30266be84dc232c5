import numpy as np
import pytest
from matmul_support import assert_close, exact, gelu, sum_error
from support import BF16, normal, poisoned

import gpurt as rt

M, K, N = 24, 40, 32
ACTIVATIONS = {None: lambda x: x, "relu": lambda x: np.maximum(x, 0), "gelu": gelu}


def operands(device, dtype, *shapes):
    return [rt.asarray(normal(shape, dtype, seed), device=device) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=["bf16", "f32"])
def test_everything_at_once(engine, dtype, activation):
    device, impl = engine
    a, b, c, bias = operands(device, dtype, (2, M, K), (2, K, N), (2, M, N), (N,))
    out = poisoned((2, M, N), dtype, device)
    rt.matmul(a, b, bias=bias, activation=activation, c=c, alpha=0.25, beta=-2, out=out, impl=impl)
    expected = ACTIVATIONS[activation](0.25 * exact(a) @ exact(b) - 2 * exact(c) + exact(bias))
    approximate_tanh = 1e-3 if activation == "gelu" and dtype == BF16 else 0
    assert_close(out, expected, sum_error(K) + approximate_tanh)


@pytest.mark.parametrize(("c_shape", "bias_shape"), [((N,), (M, 1)), ((M, 1), ())])
def test_c_and_bias_broadcast(engine, c_shape, bias_shape):
    a, b, c, bias = operands(engine[0], BF16, (3, M, K), (K, N), c_shape, bias_shape)
    got = rt.matmul(a, b, c=c, beta=1, bias=bias, impl=engine[1])
    assert_close(got, exact(a) @ exact(b) + exact(c) + exact(bias), sum_error(K))


def test_vectors_take_a_bias_of_the_results_shape(engine):
    matrix, vector, bias = operands(engine[0], np.float32, (M, K), (K,), (M,))
    expected = exact(matrix) @ exact(vector) + exact(bias)
    assert_close(rt.matmul(matrix, vector, bias=bias, impl=engine[1]), expected, sum_error(K))
    assert_close(rt.matmul(vector, matrix.T, bias=bias, impl=engine[1]), expected, sum_error(K))


@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, np.float32), (np.float16, BF16), (BF16, BF16)], ids=str)
def test_a_float32_bias_is_not_rounded_and_the_result_is_rounded_once(engine, dtype, out_dtype):
    a, b = operands(engine[0], dtype, (M, K), (K, N))
    bias = rt.asarray(-(exact(a) @ exact(b))[0], "float32", engine[0])
    got = rt.matmul(a, b, bias=bias, out_dtype=out_dtype, impl=engine[1])
    assert got.dtype == out_dtype
    assert_close(got, exact(a) @ exact(b) + exact(bias), sum_error(K))


def test_a_float16_bias_that_starts_two_bytes_into_its_allocation(engine):
    a, b, longer = operands(engine[0], np.float16, (M, K), (K, N), (N + 1,))
    assert longer[1:].ptr % 16 == 2
    assert_close(
        rt.matmul(a, b, bias=longer[1:], impl=engine[1]), exact(a) @ exact(b) + exact(longer[1:]), sum_error(K)
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_out_may_be_c(engine, transposed):
    a, b, c = operands(engine[0], np.float32, (N, K), (K, N), (N, N))
    c = c.T if transposed else c
    expected = exact(a) @ exact(b) + 3 * exact(c)
    assert_close(rt.matmul(a, b, c=c, beta=3, out=c, impl=engine[1]), expected, sum_error(K))


def test_c_is_not_read_when_beta_is_zero(engine):
    a, b = operands(engine[0], np.float32, (M, K), (K, N))
    got = rt.matmul(a, b, c=poisoned((M, N), np.float32, engine[0]), impl=engine[1])
    assert_close(got, exact(a) @ exact(b), sum_error(K))


def test_with_nothing_to_sum_the_rest_still_counts(engine):
    a, b, c, bias = operands(engine[0], np.float32, (M, 0), (0, N), (M, N), (N,))
    got = rt.matmul(a, b, c=c, beta=2, bias=bias, activation="relu", impl=engine[1])
    assert_close(got, np.maximum(2 * exact(c) + exact(bias), 0), 1e-6)


def test_a_new_alpha_is_a_new_result(engine):
    a, b = operands(engine[0], np.float32, (M, K), (K, N))
    for alpha in (1, -0.5):
        assert_close(rt.matmul(a, b, alpha=alpha, impl=engine[1]), alpha * exact(a) @ exact(b), sum_error(K))


def test_float32_uses_tf32_only_when_permitted(engine):
    device, impl = engine
    a, b = operands(device, np.float32, *[(64, 64) if device.internal.is_small else (512, 512)] * 2)
    errors = [
        np.abs(exact(rt.matmul(a, b, precision=p, impl=impl)) - exact(a) @ exact(b)).max() for p in ("highest", "tf32")
    ]
    assert errors[0] < 3e-4
    assert 1e-3 < errors[1] < 0.1 if "tf32" in device.info.matrix_types else errors[1] == errors[0]


@pytest.mark.parametrize("dtype", [BF16, "float8_e4m3fn"], ids=str)
def test_an_alpha_of_zero_does_not_hide_a_nan(engine, dtype):
    a, (b,) = poisoned((M, K), dtype, engine[0]), operands(engine[0], dtype, (K, N))
    assert np.isnan(exact(rt.matmul(a, b, alpha=0, impl=engine[1]))).all()
