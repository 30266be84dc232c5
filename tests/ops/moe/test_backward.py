import numpy as np
import pytest
from experts import ACTIVATIONS, CLAMPED, TOLERANCE, assert_near, layer, reference, values
from matmul_support import exact
from ragged import unless_hopper
from support import BF16, FP8, normal, poison, poisoned

import gpurt as rt
from gpurt.ops.moe.backward import PATH, moe_backward

NAMES = ["x", "w_up", "w_down", "weights", "bias_up", "bias_down"]


def backward(arguments, **options):
    x = arguments["x"]
    d_out = rt.asarray(normal(x.shape, x.dtype, 9), device=x.device)
    return exact(d_out), moe_backward(d_out, **arguments, **options)


def with_skips(arguments):
    ids = arguments["expert_ids"].numpy().copy()
    ids[ids == 1], ids[3] = 99, -1  # so expert 1 and token 3 are idle
    arguments["expert_ids"].copy_from(ids)
    return arguments


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_gradients_match_finite_differences(runner, activation):
    """Each along a random direction, in float64."""
    arguments = with_skips(layer(runner[0], 20, 3, 4, 21, 13, activation, np.float32, biases=True))
    d_out, gradients = backward(arguments, impl=unless_hopper(runner)[1])
    point = values(arguments)
    assert list(gradients) == NAMES
    for name, gradient in gradients.items():
        step = 1e-7 * normal(gradient.shape, np.float64, 3)
        above, below = (reference(**point | {name: point[name] + sign * step}) for sign in (1, -1))
        terms = exact(gradient) * step
        assert abs(terms.sum() - np.sum(d_out * (above - below)) / 2) < 1e-4 * np.linalg.norm(terms), name
    assert not any(gradients[name].numpy()[1].any() for name in ("w_up", "w_down", "bias_up", "bias_down"))
    assert not any(gradients[name].numpy()[3].any() for name in ("x", "weights"))


@pytest.mark.parametrize(("dtype", "k_major"), [(BF16, True), (np.float16, False)], ids=["bf16", "f16"])
@pytest.mark.every_chip
@pytest.mark.full
def test_16_bit_gradients_match_float32_ones_and_repeat_exactly(runner, dtype, k_major):
    device, impl = runner
    arguments = with_skips(layer(device, 150, 3, 4, 136, 72, dtype=dtype, biases=True, k_major=k_major))
    d_out, gradients = backward(arguments, impl=impl)
    wide = {name: each.astype("f4") if name in NAMES else each for name, each in values(arguments).items()}
    expected = moe_backward(d_out.astype("f4"), **wide, impl="numpy")
    for name, again in backward(arguments, impl=impl)[1].items():
        assert (again.dtype, again.strides) == (arguments[name].dtype, arguments[name].strides)
        assert again.numpy().tobytes() == gradients[name].numpy().tobytes()
        assert_near(again, exact(expected[name]), TOLERANCE[np.dtype(dtype).name])


@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss", "relu2"])
@pytest.mark.parametrize("k_major", [True, False], ids=["k-major", "n-major"])
@pytest.mark.parametrize("sizes", [(9, 2, 5, 40, 24), (700, 3, 4, 328, 200), (260, 8, 40, 520, 136)], ids=str)
def test_products_that_gather_match_float32_ones(gpu, activation, k_major, sizes):
    """The sizes end in partial tiles and partial stages, and the tokens' rows lie apart."""
    arguments = with_skips(layer(gpu, *sizes, activation, biases=True, k_major=k_major))
    x, d_out = (poisoned((sizes[0], sizes[3] + 8 * gap), BF16, gpu)[:, : sizes[3]] for gap in (1, 2))
    x.copy_from(arguments["x"]), d_out.copy_from(normal(x.shape, BF16, 9))
    with rt.allocator(poison):
        gradients = moe_backward(d_out, **arguments | {"x": x})
    wide = {name: each.astype("f4") if name in NAMES else each for name, each in values(arguments).items()}
    for name, expected in moe_backward(exact(d_out).astype("f4"), **wide, impl="numpy").items():
        # Rounding carries a few of gpt-oss's inputs across a clamp.
        limit = 0.06 if activation == "gpt_oss" and name in ("x", "w_up", "bias_up") else TOLERANCE["bfloat16"]
        assert np.linalg.norm(exact(gradients[name]) - exact(expected)) < limit * np.linalg.norm(exact(expected)), name


def test_gradients_at_the_clamps_are_those_of_torch_clamp(runner):
    """A value at a clamp keeps its gradient, and one beyond it has none. The biases are the pre-activations."""
    gate, up = np.array([2.5, 3, -3, 1, 1, 1, 1, 1]), np.array([1, 1, 1, 2.5, -2.5, 3, -3, 0])
    given = np.zeros((1, 8)), np.zeros((1, 8, 16)), np.eye(8)[None], np.ones((1, 1)), np.r_[gate, up][None]
    x, w_up, w_down, weights, bias, d_out = (rt.asarray(each, BF16, runner[0]) for each in (*given, np.ones((1, 8))))
    ids = rt.asarray([[0]], device=runner[0])
    got = moe_backward(d_out, x, w_up, w_down, ids, weights, bias, activation=CLAMPED, impl=runner[1])["bias_up"]
    low = np.minimum(gate, 2.5)
    sig = 1 / (1 + np.exp(-low))
    expected = np.r_[sig * (1 + low * (1 - sig)) * up.clip(-2.5, 2.5) * (gate <= 2.5), low * sig * (abs(up) <= 2.5)]
    np.testing.assert_allclose(exact(got)[0], expected, rtol=2**-7)


def test_fp8_weights_pass_gradients_on_but_have_none(device):
    arguments = layer(device, 30, 2, 3, 144, 48)
    arguments |= {name: rt.quantize(arguments[name], FP8[0], block=(1, 128, 128)) for name in ("w_up", "w_down")}
    d_out, gradients = backward(arguments)
    wide = {name: each.astype("f4") if name in NAMES else each for name, each in values(arguments).items()}
    assert list(gradients) == ["x", "weights"]
    out = {name: np.full(gradient.shape, np.nan, "f4") for name, gradient in gradients.items()}
    for name, expected in moe_backward(d_out.astype("f4"), **wide, out=out).items():
        assert_near(gradients[name], exact(expected), TOLERANCE["bfloat16"])
    with pytest.raises(ValueError, match="use one of x, weights"):
        backward(arguments, out={"w_up": None})


def test_a_few_scripts_serve_every_number_of_tokens(gpu):
    for tokens in (2, 3, 17, 37, 100, 257):
        sizes = tokens, 2, 3, 24, 16
        expected = backward(layer("cpu", *sizes, dtype=np.float32, biases=True))[1]
        out = {name: poisoned(each.shape, np.float32, gpu) for name, each in expected.items()}
        for name, gradient in backward(layer(gpu, *sizes, dtype=np.float32, biases=True), out=out)[1].items():
            assert gradient is out[name]
            assert_near(gradient, exact(expected[name]), TOLERANCE["float32"])
    assert 0 < sum(map(len, PATH.scripts.values())) <= 3


def test_scratch_holds_one_set_of_rows_as_wide_as_the_tokens(gpu):
    (tokens, h, i), asked = (20, 128, 64), []
    arguments, d_out = layer(gpu, tokens, 2, 3, h, i), rt.asarray(normal((tokens, h), BF16), device=gpu)
    with rt.allocator(lambda nbytes, stream: asked.append(nbytes) or gpu.allocate(nbytes)):
        gradients = moe_backward(d_out, **arguments)
    in_each_row = (sum(asked) - sum(each.nbytes for each in gradients.values())) / (2 * tokens)
    hidden = 0 if gpu.info.arch == "sm_90a" else i  # Hopper gathers no copies, so it shares the rows' memory.
    assert 0 < in_each_row - 2 * (h + 2 * i + hidden) < 64  # The rest is the routing.


def test_a_graph_follows_the_routing(gpu):
    arguments = layer(gpu, 20, 2, 3, 16, 16)
    d_out = rt.asarray(normal((20, 16), BF16), device=gpu)
    with gpu.stream().capture() as graph:
        captured = moe_backward(d_out, **arguments)
    for ids in (np.random.default_rng(2).integers(-1, 3, (20, 2)), 1, -1):
        arguments["expert_ids"].copy_from(ids)
        graph.launch()
        for name, expected in moe_backward(d_out, **arguments).items():
            assert captured[name].numpy().tobytes() == expected.numpy().tobytes()


@pytest.mark.parametrize("sizes", [(0, 2, 3, 8, 8), (4, 2, 0, 8, 8), (4, 2, 3, 0, 8), (4, 2, 3, 8, 0)], ids=str)
def test_edges(device, sizes):
    arguments = layer(device, *sizes, dtype=np.float32, biases=True)
    expected = backward(layer("cpu", *sizes, dtype=np.float32, biases=True))[1]
    for name, gradient in backward(arguments, impl="portable")[1].items():
        assert_near(gradient, exact(expected[name]), TOLERANCE["float32"])


@pytest.mark.parametrize("model", ["qwen3_moe", "gpt_oss"])
def test_a_layer_and_its_gradients_match_transformers(torch, torch_device, device, model):
    transformers = pytest.importorskip("transformers", reason="needs transformers, which --full installs")
    tokens, sizes = (40, (64, 48, 16)) if device.internal.is_small else (2048, (2048, 768, 32))
    hidden, width, experts = sizes
    if model == "qwen3_moe":
        config = transformers.Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=width, num_experts=experts)
        build = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts
    else:
        config = transformers.GptOssConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=experts)
        build = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts
    config._experts_implementation = "eager"
    torch.manual_seed(0)
    with torch_device:
        stock, x, d_out = build(config), torch.randn(tokens, hidden), torch.randn(tokens, hidden).bfloat16()
        weights, ids = torch.rand(tokens, experts).topk(4)
    leaves = {"x": x, "weights": weights, "w_up": stock.gate_up_proj, "w_down": stock.down_proj}
    if model == "gpt_oss":
        leaves |= {"bias_up": stock.gate_up_proj_bias, "bias_down": stock.down_proj_bias}
    for name, leaf in leaves.items():  # values that bfloat16 holds, computed on in float32
        leaf.data = (leaf if name in ("x", "weights") else torch.randn_like(leaf) / hidden**0.5).bfloat16().float()
        leaf.requires_grad_()
    expected = stock(x, ids, weights)
    expected.backward(d_out.float())

    def arrange(name, tensor):
        return tensor.mT if model == "qwen3_moe" and name.startswith("w_") else tensor

    arguments = {name: arrange(name, leaf.detach().bfloat16()) for name, leaf in leaves.items()}
    arguments |= {"expert_ids": ids, "activation": "gpt_oss" if model == "gpt_oss" else "swiglu", "impl": "fused"}
    pairs = [(got, arrange(name, leaves[name].grad)) for name, got in moe_backward(d_out, **arguments).items()]
    assert len(pairs) == len(leaves)
    for got, wanted in [(rt.moe(**arguments), expected.detach()), *pairs]:
        assert (torch.from_dlpack(got).float() - wanted).norm() < TOLERANCE["bfloat16"] * wanted.norm()


def test_float16_gradients_are_not_rounded_before_their_weights(runner):
    """The hidden layer's gradient is 16 * 2,000 * 4 before its weight."""
    shapes = {(3, 16): 2**-6, (1, 16, 24): 1, (1, 24, 16): 4}
    x, w_up, w_down = (rt.asarray(np.full(shape, value), "float16", runner[0]) for shape, value in shapes.items())
    ids, weights = (rt.asarray(np.full((3, 1), value), kind, runner[0]) for value, kind in ((0, "i4"), (2**-7, "f4")))
    d_out = rt.asarray(np.full((3, 16), 2000), "float16", runner[0])
    gradients = moe_backward(d_out, x, w_up, w_down, ids, weights, activation="relu", impl=runner[1])
    found = {name: np.unique(exact(each)).tolist() for name, each in gradients.items()}
    assert found == {"x": [24000], "w_up": [46.875], "w_down": [11.71875], "weights": [768000]}
