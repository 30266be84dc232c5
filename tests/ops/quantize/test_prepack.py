"""MXFP4 in Hopper's order. Every expected value comes from the bytes as they were before ``prepack``."""

import ml_dtypes
import numpy as np
import pytest
from experts import layer
from matmul_support import exact, mxfp4
from support import BF16, normal

import gpurt as rt
from gpurt.cli.check import _move
from gpurt.operands import mxfp4 as orders
from gpurt.ops.moe.backward import moe_backward
from gpurt.runtime import elementwise

EXTREME = [0, 1, 2, 126, 127, 128, 252, 253, 254, 255]
# Views [..., 48] of an array [48, 6, 100].
VIEWS = {
    "dense": lambda whole: whole.reshape((6, 100, 48)),
    "strided": lambda whole: whole[::5, ::-2, 3:99:2],
    "transposed": lambda whole: whole.T[::9],
    "empty": lambda whole: whole[:0, :, :48],
}


def by_kernel(out, codes):
    """reorder.cu, even on the cpu device, where gpurt itself would use NumPy."""
    target, source = (each.view("uint8").internal for each in (out, codes))
    firsts, stream = [target[..., ::16], source[..., ::16]], out.device.internal.default_stream
    variant = orders.reorder_variant(prepacks=out.dtype == np.int8)
    elementwise.launch(stream, variant, firsts, target.strides[-1], source.strides[-1])
    return out


def widened_as_on_hopper(packed):
    """The values of prepacked blocks [..., 16], found by shifting and masking each lane's word into bfloat16 pairs."""
    words = np.ascontiguousarray(packed).view("<u4")

    def turned(count):
        return words >> count | words << (32 - count) % 32

    pairs = [turned(3 * pair) & 0x81C081C0 for pair in range(3)]
    pairs.append(words << 3 & 0x00C000C0 | words << 8 & 0x01000100 | words << 14 & 0x80008000)
    halves = np.stack(pairs, -2).view("<u2").view(BF16)
    return halves.astype(np.float64).reshape(*packed.shape[:-1], 32) * 2.0**126


def every_code(device, *rows):
    """Weights [*rows, 64] in which each of the 16 codes meets each extreme scale."""
    weights = mxfp4(device, (*rows, 64))
    weights.data[..., 3:11].copy_from(np.arange(8, dtype=np.uint8) * 0x22 + 0x10)
    weights.scale[..., 0].copy_from(np.resize(np.array(EXTREME, np.uint8), rows))
    return weights


def assert_same(got, expected):
    np.testing.assert_array_equal(exact(got), exact(expected))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_numpy_and_the_kernel_agree_and_round_trip(kernel_device, view):
    whole = np.random.default_rng(0).integers(0, 256, (48, 6, 100), np.uint8)
    codes, expected = view(rt.asarray(whole, device=kernel_device)), orders._reordered(view(whole), prepacks=True)
    packed = by_kernel(view(rt.zeros(whole.shape, "int8", kernel_device)), codes)
    np.testing.assert_array_equal(packed.numpy().view(np.uint8), expected)
    np.testing.assert_array_equal(orders._reordered(expected, prepacks=False), view(whole))
    np.testing.assert_array_equal(by_kernel(rt.zeros(codes.shape, "uint8", kernel_device), packed), view(whole))


def test_each_word_holds_a_lanes_pairs_where_shifts_find_them(device, prepack):
    weights = mxfp4(device, (50, 32), scales=(127, 128))
    np.testing.assert_array_equal(widened_as_on_hopper(prepack(weights).data.numpy()), exact(weights))


def test_only_hopper_reorders(device):
    weights = mxfp4(device, (4, 64))
    assert (weights.prepack() is weights) == (device.info.arch != "sm_90a")


def test_its_parts_and_views(device, prepack):
    weights = mxfp4(device, (2, 3, 64))
    packed = prepack(weights)
    assert (packed.shape, packed.dtype, packed.block) == ((2, 3, 64), ml_dtypes.float4_e2m1fn, (1, 1, 32))
    assert (packed.data.shape, packed.scale.ptr) == ((2, 3, 32), weights.scale.ptr)
    assert packed.prepack() is packed
    assert_same(packed.mT.dequantize(), exact(weights).mT)
    assert_same(_move(packed, rt.device("cpu")).prepack().dequantize(), weights)


@pytest.mark.parametrize("dtype", [BF16, np.float64], ids=str)
def test_dequantize(device, prepack, dtype):
    weights = every_code(device, 2, 20)
    scattered = rt.Scaled.mxfp4(weights.data[:, ::-3, ::2], weights.scale[:, ::-3, :1])
    for each in (weights, weights.mT, weights.T, scattered, mxfp4(device, (64,)), mxfp4(device, (0, 64))):
        with np.errstate(over="ignore"):
            assert_same(prepack(each).dequantize(dtype), exact(each).astype(dtype))


def test_products_are_those_of_the_original_order(runner, prepack):
    """A token picks one k, so that no order of summing could change a result."""
    device, impl = runner
    tokens, stack = rt.asarray(np.eye(64), BF16, device), every_code(device, 2, 24).mT
    matrix = every_code(device, 24).mT
    for op, weights, others in [(rt.ragged_dot, stack, [[15, 49]]), (rt.matmul, matrix, [])]:
        assert_same(
            *(op(tokens, each, *others, out_dtype="float32", impl=impl) for each in (prepack(weights), weights))
        )


@pytest.mark.parametrize("scales", [(0, 3), (120, 126), (252, 256)], ids=str)
def test_moe_and_its_gradients_are_those_of_the_original_order(runner, prepack, scales):
    """The tokens make up for the first product's extreme scales, so that there are finite results to compare."""
    device, impl = runner
    arguments = layer(device, 9, 1, 3, 64, 32, "relu")
    arguments["x"] = rt.asarray(np.eye(9, 64, 3) * 2.0 ** np.clip(124 - scales[0], -100, 100), BF16, device)
    given = {"w_up": mxfp4(device, (3, 32, 64), 1, scales).mT, "w_down": mxfp4(device, (3, 64, 32), 2).mT}
    if scales[1] == 256:  # Only the last expert keeps its NaNs, and the scales that overflow bfloat16.
        given["w_up"].scale[:2].copy_from(252)
    orderings = [arguments | {name: prepack(each) for name, each in given.items()}, arguments | given]
    got, expected = (
        moe_backward(arguments["x"], **each, impl=impl) | {"out": rt.moe(**each, impl=impl)} for each in orderings
    )
    assert np.nan_to_num(exact(expected["out"])).any()
    for name, wanted in expected.items():
        assert_same(got[name], wanted)


def test_one_call_site_tells_the_orders_apart(runner, prepack):
    """Repeated calls run from a cached script, and the two orders have the same shapes and strides."""
    device, impl = runner
    tokens, weights = rt.asarray(np.eye(64), BF16, device), mxfp4(device, (24, 64)).mT
    for each in [weights, prepack(weights)] * 4:
        assert_same(rt.matmul(tokens, each, impl=impl), weights)


def test_what_would_misread_prepacked_bytes_is_refused(device, prepack):
    packed, x = prepack(mxfp4(device, (4, 64))), rt.asarray(normal((4, 64), BF16), device=device)
    for _ in range(3):  # These leave a script for results of the same shape.
        rt.quantize(x, "mxfp4", out=mxfp4(device, (4, 64)))
    for message, call in {
        "out is prepacked": lambda: rt.quantize(x, "mxfp4", out=packed),
        "out is int8": lambda: rt.quantize(x, "mxfp4", out=packed.data),
        "blocks is int8": lambda: rt.Scaled.mxfp4(packed.data, packed.scale),
        "data is int8": lambda: rt.Scaled(packed.data, packed.scale.view("float8_e8m0fnu"), packed.block),
        "is prepacked float4_e2m1fn": lambda: packed.to("float8_e4m3fn"),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
