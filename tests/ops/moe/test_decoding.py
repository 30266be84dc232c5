"""Hopper's kernels for a few tokens."""

import numpy as np
import pytest
from experts import ACTIVATIONS, TOLERANCE, assert_near, check, layer, reference, values
from matmul_support import exact
from support import BF16, FP8, poisoned

import gpurt as rt
from gpurt.dispatch.calls import forget_scripts
from gpurt.ops.moe import MOE, decoding


@pytest.fixture
def hopper(gpu, monkeypatch):
    """These kernels also get the token counts that only the autotuner would give them."""
    if gpu.info.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(decoding, "is_faster", lambda problem: True)
    MOE.plan.cache_clear(), forget_scripts()
    yield gpu
    MOE.plan.cache_clear(), forget_scripts()


def decoded(device, arguments):
    assert "sort nothing" in rt.plan(rt.moe, **arguments).explain()
    return check((device, None), arguments)


def quantized(arguments, dtype, block=None):
    return arguments | {name: rt.quantize(arguments[name].mT, dtype, block=block).mT for name in ("w_up", "w_down")}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(hopper, activation):
    decoded(hopper, layer(hopper, 8, 3, 5, 1064, 72, activation, biases=True))


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "f16"])
def test_random_layers(hopper, dtype):
    """A token often chooses one expert twice, and some ids are skipped."""
    rng = np.random.default_rng(3)
    for seed in range(30):
        tokens, experts = int(rng.integers(1, 9)), int(rng.choice([1, 3, 20]))
        choices, (h, i) = int(rng.integers(1, 64 // tokens + 1)), (8 * int(each) for each in rng.integers(1, 160, 2))
        arguments = layer(hopper, tokens, choices, experts, h, i, dtype=dtype, biases=seed % 2, seed=seed)
        ids = rng.integers(-1, experts + 1, (tokens, choices))
        arguments["expert_ids"].copy_from(ids)
        arguments["weights"].copy_from(np.where((ids >= 0) & (ids < experts), rng.uniform(0.1, 1, ids.shape), np.nan))
        decoded(hopper, arguments)


@pytest.mark.parametrize("shape", [(1, 64), (2, 32), (8, 8), (1, 1)], ids=str)
def test_every_pair_may_have_its_own_expert(hopper, shape):
    arguments = layer(hopper, *shape, 64, 40, 24, biases=True)
    arguments["expert_ids"].copy_from(np.random.default_rng(0).permutation(64)[: np.prod(shape)].reshape(shape))
    decoded(hopper, arguments)


@pytest.mark.parametrize("sizes", [(32, 32), (1184, 2336)], ids=str)
def test_mxfp4_in_either_order(hopper, sizes):
    arguments = quantized(layer(hopper, 2, 2, 3, *sizes, "gpt_oss", biases=True), "mxfp4")
    prepacked = arguments | {name: arguments[name].prepack() for name in ("w_up", "w_down")}
    assert rt.moe(**prepacked).numpy().tobytes() == decoded(hopper, arguments).numpy().tobytes()


@pytest.mark.parametrize("scale", [0, 1, 127, 128, 250, 255])
def test_every_mxfp4_code_is_widened_exactly(hopper, scale):
    """The first product is the identity, and a token picks one row of w_down."""
    codes = np.random.default_rng(0).integers(0, 256, (1, 32, 16), np.uint8)
    w_down = rt.Scaled.mxfp4(
        *(rt.asarray(each, device=hopper) for each in (codes, np.full((1, 32, 1), scale, "u1")))
    ).mT
    w_up, ids = rt.asarray(np.eye(32)[None], BF16, hopper).mT, rt.asarray(np.zeros((8, 1), "i4"), device=hopper)
    weights = rt.asarray(np.ones((8, 1)), BF16, hopper)
    for stored in (w_down, w_down.prepack()):
        for first in range(0, 32, 8):
            x = rt.asarray(np.eye(32)[first : first + 8], BF16, hopper)
            got = rt.moe(x, w_up, stored, ids, weights, activation="relu")
            np.testing.assert_array_equal(exact(got), exact(w_down)[0, first : first + 8])


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize(
    ("kind", "block"), [(FP8[0], (1, 128, 128)), (FP8[1], (1, 1, -1)), (FP8[2], (2, 7, 256)), (FP8[0], None)], ids=str
)
def test_fp8(hopper, dtype, kind, block):
    arguments = quantized(layer(hopper, 4, 2, 3, 1168, 400, dtype=dtype, biases=True), kind, block)
    decoded(hopper, arguments)


def test_fp8_scales_are_read_as_checkpoints_store_them(hopper):
    arguments = quantized(layer(hopper, 4, 2, 3, 256, 384), FP8[0], (1, 128, 128))
    for name, dtype in (("w_up", "bfloat16"), ("w_down", "float8_e8m0fnu")):
        given = arguments[name]
        arguments[name] = rt.Scaled(given.data, given.scale.astype(dtype), given.block)
    decoded(hopper, arguments)
    assert "converted" not in rt.plan(rt.moe, **arguments).explain()


def test_a_nan_stays_with_its_token_or_its_expert(hopper):
    arguments = layer(hopper, 6, 1, 3, 64, 32)
    arguments["expert_ids"].copy_from(np.array([[0], [0], [1], [2], [-1], [2]]))
    arguments["x"][1, :1].copy_from(np.nan), arguments["x"][4].copy_from(np.nan)
    arguments["w_down"][1, :1].copy_from(np.nan)
    assert np.isnan(rt.moe(**arguments).numpy()).any(axis=1).nonzero()[0].tolist() == [1, 2]


def test_strided_operands_and_out(hopper):
    arguments = layer(hopper, 5, 2, 3, 24, 16)
    expected = reference(**values(arguments))
    for name in ("expert_ids", "weights"):
        arguments[name] = rt.asarray(np.asfortranarray(arguments[name].numpy()), device=hopper)
    x, whole = poisoned((5, 40), BF16, hopper)[:, 8:32], poisoned((5, 49), BF16, hopper)
    x.copy_from(arguments["x"])
    assert_near(rt.moe(**arguments | {"x": x}, out=whole[::-1, 1::2]), expected, TOLERANCE["bfloat16"])
    assert np.isnan(whole.numpy()[:, ::2]).all()


@pytest.mark.parametrize("captured", [False, True], ids=["stream", "graph"])
def test_layers_in_a_row_wait_for_each_other(hopper, captured):
    """The second kernel starts early, and all the layers share their scratch."""
    arguments = layer(hopper, 2, 4, 16, 1024, 1024, "relu")

    def chain(after_each):
        x = arguments["x"]
        for _ in range(12):
            x = rt.moe(**arguments | {"x": x})
            after_each()
        return x

    expected = chain(hopper.synchronize).numpy()
    assert np.isfinite(expected).all()
    assert expected.any()
    if captured:
        with hopper.stream().capture() as graph:
            out = chain(lambda: None)
    for _ in range(20):
        got = (graph.launch() or out) if captured else chain(lambda: None)
        assert got.numpy().tobytes() == expected.tobytes()
