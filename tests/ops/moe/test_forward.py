import numpy as np
import pytest
from experts import ACTIVATIONS, CLAMPED, TOLERANCE, assert_near, check, layer, reference, values
from ragged import unless_hopper
from support import BF16, FP8, poisoned, stall

import gpurt as rt
from gpurt.ops.moe import MOE

FN, FNUZ = FP8[:2]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("tokens", [300, 7, 3], ids=["prefill", "batch", "decode"])
def test_activations_with_biases(runner, activation, tokens):
    check(runner, layer(runner[0], tokens, 2, 2, 72, 136, activation, biases=True))


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=["bf16", "f16", "f32"])
@pytest.mark.parametrize("k_major", [True, False], ids=["k-major", "n-major"])
def test_types_and_memory_orders(runner, dtype, k_major):
    chosen = unless_hopper(runner) if dtype is np.float32 else runner
    assert check(chosen, layer(runner[0], 150, 3, 4, 136, 72, dtype=dtype, k_major=k_major)).dtype == dtype


@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss", "relu"])
def test_odd_sizes(runner, activation):
    check(unless_hopper(runner), layer(runner[0], 9, 3, 5, 37, 21, activation, biases=True))


@pytest.mark.every_chip
def test_random_layers(runner):
    rng, on_gpu = np.random.default_rng(8), not runner[0].internal.is_small
    for seed in range(40 if on_gpu else 2):
        t, choices, e = (int(rng.integers(1, most)) for most in ((1500, 9, 40) if on_gpu else (60, 6, 9)))
        h, i = (8 * int(size) for size in rng.integers(1, 50 if on_gpu else 12, 2))
        activation = "gpt_oss" if seed % 3 == 2 else "swiglu"
        check(runner, layer(runner[0], t, choices, e, h, i, activation, k_major=bool(seed % 2), seed=seed))


@pytest.mark.parametrize(
    "sizes",
    [(0, 2, 3, 8, 8), (4, 0, 3, 8, 8), (4, 2, 0, 8, 8), (4, 2, 3, 0, 8), (4, 2, 3, 8, 0), (1, 1, 1, 1, 1)],
    ids=str,
)
def test_edges(runner, sizes):
    check(unless_hopper(runner), layer(runner[0], *sizes, biases=True), 0.02)


def test_many_experts_and_several_batches_of_ids(runner):
    arguments = layer(runner[0], 300, 4, 4096, 8, 8)
    arguments["expert_ids"].copy_from(np.random.default_rng(0).choice([0, 1, 511, 512, 2000, 4095], (300, 4)))
    check(runner, arguments)


@pytest.mark.parametrize(
    ("wild", "dtype"),
    [([-1, 3, 2**31 - 1], "int32"), ([-(2**63), 2**32], "int64"), ([2**63], "uint64"), ([255], "uint8")],
)
def test_ids_out_of_range_are_skipped_whatever_their_weights(runner, wild, dtype):
    device, rng = runner[0], np.random.default_rng(1)
    arguments, ids = layer(device, 40, 3, 3, 16, 16), rng.choice(np.array([0, 1, 2, *wild], dtype), (40, 3))
    ids[5] = wild[0]
    arguments["expert_ids"] = rt.asarray(ids, device=device)
    arguments["weights"].copy_from(np.where((ids >= 0) & (ids < 3), 0.5, np.nan))
    assert not check(runner, arguments).numpy()[5].any()


def test_strided_operands_and_out(runner):
    device, impl = runner
    arguments = layer(device, 30, 2, 3, 24, 16)
    expected = reference(**values(arguments))
    for name in ("x", "expert_ids", "weights"):
        arguments[name] = rt.asarray(np.asfortranarray(arguments[name].numpy()), device=device)
    whole = poisoned((30, 49), BF16, device)
    assert_near(rt.moe(**arguments, out=whole[::-1, 1::2], impl=impl), expected, TOLERANCE["bfloat16"])
    assert np.isnan(whole.numpy()[:, ::2]).all()


@pytest.mark.parametrize("half", [0, 1], ids=["gate", "up"])
def test_a_nan_passes_through_either_clamp(runner, half):
    arguments = layer(runner[0], 7, 2, 2, 72, 136, CLAMPED, biases=True)
    arguments["bias_up"][:, 136 * half].copy_from(np.nan)
    assert np.isnan(rt.moe(**arguments, impl=runner[1]).numpy()).all()


def test_each_limit_gets_its_own_kernel(runner):
    arguments = layer(runner[0], 7, 2, 2, 72, 136, biases=True)
    plain, limited, again = (
        rt.moe(**arguments | {"activation": each}, impl=runner[1]).numpy()
        for each in (("swiglu", 10**30), CLAMPED, ["SwiGLU", np.float32(2.5)])
    )
    assert_near(plain, reference(**values(arguments)), TOLERANCE["bfloat16"])
    assert limited.tobytes() == again.tobytes() != plain.tobytes()


@pytest.mark.parametrize("activation", ["swiglu", CLAMPED, "relu2"], ids=str)
def test_a_nan_stays_with_its_token(runner, activation):
    arguments = layer(runner[0], 40, 2, 3, 24, 16, activation)
    arguments["x"][11, :1].copy_from(np.nan)
    assert np.isnan(rt.moe(**arguments, impl=runner[1]).numpy()).any(axis=1).nonzero()[0].tolist() == [11]


def quantized(arguments, dtype, block):
    return arguments | {name: rt.quantize(arguments[name].mT, dtype, block=block).mT for name in ("w_up", "w_down")}


@pytest.mark.parametrize(("dtype", "block"), [(FN, (1, 128, 128)), (FNUZ, (1, 1, -1))], ids=str)
def test_fp8_weights_leave_the_activations_exact(runner, dtype, block):
    check(runner, quantized(layer(runner[0], 90, 2, 3, 144, 144, biases=True), dtype, block))


@pytest.mark.parametrize("block", [None, (1, 128), (7, -1)], ids=str)
def test_with_fp8_tokens_both_products_are_in_fp8(runner, block):
    arguments = quantized(layer(runner[0], 90, 2, 3, 144, 144), FN, (1, 128, 128))
    arguments["x"] = rt.quantize(arguments["x"], FN, block=block)
    assert check(runner, arguments, tolerance=0.035).dtype == BF16  # e4m3's own rounding gives 0.027


def test_a_graph_follows_the_routing_and_results_are_bit_identical(runner):
    device, impl = runner
    arguments = layer(device, 40 if device.internal.is_small else 3000, 4, 6, 64, 32)
    with device.stream().capture() as graph:
        out = rt.moe(**arguments, impl=impl)
    for ids in (np.random.default_rng(2).integers(-1, 6, arguments["weights"].shape), 3, -1):
        arguments["expert_ids"].copy_from(ids), out.copy_from(np.nan)
        graph.launch()
        assert out.numpy().tobytes() == check(runner, arguments).numpy().tobytes()


def test_it_does_not_wait_for_the_device(settled_gpu):
    gpu = settled_gpu
    arguments = layer(gpu, 20, 2, 3, 16, 16)
    with gpu.stream() as stream:
        rt.moe(**arguments)
        stall(gpu, stream)
        stalled = stream.record()
        rt.moe(**arguments)
        assert not stalled.query()


@pytest.mark.parametrize("case", ["plain", "narrow ids", "fp8"])
def test_scratch_is_what_the_plan_says(device, case):
    arguments, asked = layer(device, 50, 2, 3, *((144, 144) if case == "fp8" else (24, 16))), []
    if case == "narrow ids":
        arguments["expert_ids"] = arguments["expert_ids"].astype("uint8")
    if case == "fp8":
        arguments = quantized(arguments, FN, (1, 128, 128)) | {"x": rt.quantize(arguments["x"], FN, block=(1, 128))}
    with rt.allocator(lambda nbytes, stream: asked.append(nbytes) or device.allocate(nbytes)):
        out = rt.moe(**arguments, impl="fused")
    plan = rt.plan(rt.moe, **arguments, impl="fused")
    assert sum(asked) - out.nbytes == plan.workspace_bytes
    assert ("gathering in its loader" in plan.explain()) == (device.info.arch == "sm_90a" and case != "fp8")


def test_a_few_scripts_serve_every_number_of_tokens(gpu):
    for tokens in (2, 3, 17, 36, 37, 100, 256, 257, 301):
        check((gpu, None), layer(gpu, tokens, 2, 3, 24, 16, biases=True, seed=tokens))
    assert 0 < sum(map(len, MOE.call.__self__.scripts.values())) <= 7


@pytest.mark.full
def test_autotuning_rejects_no_candidate(gpu, cache_dir):
    arguments = layer(gpu, 33, 2, 2, 32, 24, dtype=np.float16)
    plan = rt.plan(rt.moe, **arguments).autotune()
    assert "the best of" in plan.explain()
    assert "rejected" not in plan.explain()
    check((gpu, None), arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "use one of swiglu, geglu, gpt_oss, gelu, relu"),
        ({"activation": ("geglu", 7)}, ValueError, "the only pair is"),
        ({"activation": ("swiglu",)}, ValueError, "the only pair is"),
        *(
            ({"activation": ("swiglu", bad)}, TypeError, "limit of swiglu must be a number")
            for bad in (None, "7", True)
        ),
        *(
            ({"activation": ("swiglu", bad)}, ValueError, "must be positive and finite in float32")
            for bad in (0, -1.0, np.nan, np.inf, 1e39, 1e-50, 10**400)
        ),
        ({"activation": "relu"}, ValueError, r"relu needs x \[t, h\], w_up \[e, h, i\]"),
        ({"x": np.ones(8, BF16)}, ValueError, r"x is \(8,\)"),
        ({"w_up": np.ones((3, 32, 8), BF16)}, ValueError, "pass w_up.mT"),
        ({"w_down": np.ones((2, 16, 8), BF16)}, ValueError, r"w_down \(2, 16, 8\)"),
        ({"w_up": np.ones((3, 8, 32), "f2")}, TypeError, "x is bfloat16 but w_up is float16"),
        ({"w_down": np.ones((3, 16, 8), "f2")}, TypeError, "w_down is float16"),
        ({"expert_ids": np.ones((4, 2))}, TypeError, "must hold integers"),
        ({"expert_ids": np.ones((5, 2), int)}, ValueError, "with t = 4"),
        ({"weights": np.ones((4, 3), "f4")}, ValueError, r"weights has shape \(4, 3\)"),
        ({"weights": np.ones((4, 2))}, TypeError, "weights is float64"),
        ({"bias_up": np.ones((3, 16), BF16)}, ValueError, r"must be \(3, 32\)"),
        ({"out": np.ones((4, 8), "f4")}, TypeError, "out is float32"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"moe: .*{message}"):
        rt.moe(**layer("cpu", 4, 2, 3, 8, 16) | changes)


@pytest.mark.parametrize("tokens", [1, 300])
def test_float16_results_are_not_rounded_before_their_weights(runner, tokens):
    """Each expert gives 81,920, which float16 cannot hold."""
    shapes = {(tokens, 16): 1, (1, 16, 32): 2, (1, 16, 16): 5}
    operands = [rt.asarray(np.full(shape, value), "float16", runner[0]) for shape, value in shapes.items()]
    ids, weights = (
        rt.asarray(np.full((tokens, 1), value), kind, runner[0]) for value, kind in ((0, "i4"), (0.25, "f4"))
    )
    assert (rt.moe(*operands, ids, weights, impl=runner[1]).numpy() == 20480).all()
