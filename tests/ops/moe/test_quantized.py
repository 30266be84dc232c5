"""Layers with checkpoints' weights, at sizes that lead hopper to each of its fused kernels."""

import numpy as np
import pytest
from experts import CLAMPED, TOLERANCE, assert_near, layer, reference, values
from support import BF16, poisoned

import gpurt as rt
from gpurt.ops.moe.backward import moe_backward

FN = "float8_e4m3fn"
FORMATS = {"mxfp4": {"dtype": "mxfp4"}, "fp8": {"dtype": FN, "block": (1, 128, 128)}}


def quantized(arguments, kind):
    return arguments | {name: rt.quantize(arguments[name].mT, **FORMATS[kind]).mT for name in ("w_up", "w_down")}


def in_order(order, arguments):
    return {name: order(each) for name, each in arguments.items()}


def check(runner, arguments, tolerance, order=lambda operand: operand):
    x, given = arguments["x"], in_order(order, arguments)
    out = poisoned(x.shape, BF16 if isinstance(x, rt.Scaled) else x.dtype, runner[0])
    assert_near(rt.moe(**given, out=out, impl=runner[1]), reference(**values(arguments)), tolerance)


def is_fused(runner, arguments):
    return "gathering in its loader" in rt.plan(rt.moe, **arguments, impl=runner[1]).explain()


@pytest.mark.parametrize("tokens", [5, 60, 500])
@pytest.mark.parametrize(
    ("kind", "order", "activation", "dtype"),
    [
        *(
            ("mxfp4", order, *case)
            for order in ("stored", "prepacked")
            for case in [("gpt_oss", BF16), ("swiglu", np.float16), ("relu", BF16)]
        ),
        ("mxfp4", "prepacked", CLAMPED, BF16),
        *(("fp8", "stored", activation, BF16) for activation in ("swiglu", CLAMPED, "relu2")),
    ],
    indirect=["order"],
    ids=str,
)
def test_16_bit_tokens(runner, tokens, kind, order, activation, dtype):
    if runner[0].internal.is_small and tokens > 5:
        pytest.skip("only hopper has other kernels for more tokens")
    arguments = quantized(layer(runner[0], tokens, 2, 3, 352, 160, activation, dtype, biases=True), kind)
    check(runner, arguments, TOLERANCE[np.dtype(dtype).name], order)
    assert is_fused(runner, in_order(order, arguments)) == (runner[1] == "hopper")


@pytest.mark.parametrize(
    ("block", "biases", "activation"),
    [((1, 128), False, "swiglu"), (None, True, "swiglu"), ((7, -1), True, "swiglu"), ((1, 128), False, CLAMPED)],
    ids=str,
)
def test_fp8_tokens(runner, block, biases, activation):
    tokens = 20 if runner[0].internal.is_small else 700
    arguments = quantized(layer(runner[0], tokens, 2, 5, 304, 256, activation, biases=biases), "fp8")
    arguments["expert_ids"][::9].copy_from(-1)
    arguments["x"] = rt.quantize(arguments["x"], FN, block=block)
    check(runner, arguments, 0.035)  # e4m3's own rounding gives 0.027.
    assert is_fused(runner, arguments) == (runner[1] == "hopper")


@pytest.mark.parametrize("of_weights", [None, (1, -1, -1), (1, 128, -1), (1, 1, -1), "bare"], ids=str)
@pytest.mark.parametrize("of_tokens", [None, (1, -1), (1, 128)], ids=str)
def test_fp8_scales_that_are_constant_along_k(runner, of_tokens, of_weights):
    arguments = layer(runner[0], 6 if runner[0].internal.is_small else 700, 2, 3, 384, 128)
    arguments["x"] = rt.quantize(arguments["x"], FN, block=of_tokens)
    for name in ("w_up", "w_down"):
        stored = arguments[name].mT
        arguments[name] = (stored.astype(FN) if of_weights == "bare" else rt.quantize(stored, FN, block=of_weights)).mT
    check(runner, arguments, 0.035)


def test_fp8_activations_whose_scale_would_be_subnormal(runner):
    arguments = quantized(layer(runner[0], 6 if runner[0].internal.is_small else 700, 2, 3, 256, 128), "fp8")
    arguments["x"] = rt.quantize(arguments["x"], FN, block=(1, 128))
    for name, factor in (("x", 2.0**-63), ("w_down", 2.0**100)):
        each = arguments[name]
        arguments[name] = rt.Scaled(each.data, rt.asarray(each.scale.numpy() * factor, device=runner[0]), each.block)
    check(runner, arguments, 0.035)


@pytest.mark.parametrize("quantizes_tokens", [False, True])
def test_scales_in_bfloat16(runner, quantizes_tokens):
    arguments = quantized(layer(runner[0], 9, 2, 2, 256, 128), "fp8")
    if quantizes_tokens:
        arguments["x"] = rt.quantize(arguments["x"], FN, block=(1, 128))
    scaled = {name: each for name, each in arguments.items() if isinstance(each, rt.Scaled)}
    narrow = {name: rt.Scaled(each.data, each.scale.astype(BF16), each.block) for name, each in scaled.items()}
    wide = {name: each.prepack() for name, each in narrow.items()}
    got, expected = (rt.moe(**arguments | each, impl=runner[1]).numpy() for each in (narrow, wide))
    np.testing.assert_array_equal(got, expected)


def test_gradients_pass_through_mxfp4_as_through_its_values(runner, order):
    arguments = quantized(layer(runner[0], 20, 2, 3, 64, 32, "gpt_oss", biases=True), "mxfp4")
    got = moe_backward(arguments["x"], **in_order(order, arguments), impl=runner[1])
    wide = {
        name: each if name in ("activation", "expert_ids") else each.astype("f4")
        for name, each in values(arguments).items()
    }
    expected = moe_backward(wide["x"], **wide)
    assert got.keys() == {"x", "weights", "bias_up", "bias_down"}
    for name, gradient in got.items():
        assert_near(gradient, expected[name].numpy(), 0.04)  # Rounding moves some inputs across the clamps.


def test_mxfp4_tokens_are_refused():
    arguments = layer(rt.device("cpu"), 2, 1, 2, 32, 32)
    with pytest.raises(TypeError, match="moe: x is float4_e2m1fn"):
        rt.moe(**arguments | {"x": rt.quantize(arguments["x"], "mxfp4")})
