"""A forward pass that keeps its first product, and a backward pass that reads it."""

import numpy as np
import pytest
from experts import CLAMPED, TOLERANCE, assert_near, layer, reference, values
from matmul_support import exact
from ragged import unless_hopper
from support import BF16, normal, poisoned

import gpurt as rt
from gpurt.ops.moe.backward import moe_backward, moe_forward

FORMATS = {"mxfp4": {"dtype": "mxfp4"}, "fp8": {"dtype": "float8_e4m3fn", "block": (1, 128, 128)}}


def first_product(x, w_up, expert_ids, bias_up=None, **others):
    """In float64, with a row for each pair that is not skipped, sorted by expert."""
    biases = np.zeros(w_up.shape[::2]) if bias_up is None else bias_up
    return np.concatenate([x[np.nonzero(expert_ids == e)[0]] @ w_up[e] + biases[e] for e in range(len(w_up))])


def forward(arguments, impl):
    x, shape = arguments["x"], (arguments["expert_ids"].size, arguments["w_up"].shape[2])
    return moe_forward(
        **arguments, out=tuple(poisoned(each, x.dtype, x.device) for each in (x.shape, shape)), impl=impl
    )


def backward(arguments, impl, names=None, **options):
    x = arguments["x"]
    names = names or [name for name, each in arguments.items() if isinstance(each, rt.Array) and name != "expert_ids"]
    out = {name: poisoned(arguments[name].shape, arguments[name].dtype, x.device) for name in names}
    d_out = rt.asarray(normal(x.shape, x.dtype, 9), device=x.device)
    return exact(d_out), moe_backward(d_out, **arguments, **options, out=out, impl=impl)


def check(arguments, impl):
    arguments["expert_ids"][2::5, :1].copy_from(-1)
    (out, kept), point, tolerance = forward(arguments, impl), values(arguments), TOLERANCE[arguments["x"].dtype.name]
    expected = first_product(**point)
    assert_near(kept[: len(expected)], expected, tolerance)
    assert np.isnan(kept.numpy()[len(expected) :]).all()
    assert_near(out, reference(**point), tolerance)
    assert out.numpy().tobytes() == rt.moe(**arguments, impl=impl).numpy().tobytes()

    before, (_, recomputed) = kept.numpy().tobytes(), backward(arguments, impl)
    first, again = (backward(arguments, impl, kept=kept)[1] for _ in range(2))
    assert kept.numpy().tobytes() == before
    for name, gradient in first.items():
        assert gradient.numpy().tobytes() == again[name].numpy().tobytes()
        if impl != "numpy":  # It does not round what it computes again, so inputs can lie across a clamp.
            assert_near(gradient, exact(recomputed[name]), tolerance)


def skip_if_only_for_hopper(runner, tokens):
    if runner[0].internal.is_small and tokens > 7:
        pytest.skip("only hopper has other kernels for more tokens")


@pytest.mark.parametrize("tokens", [3, 7, 90, 700], ids=["decoding", "short", "medium", "tall"])
@pytest.mark.parametrize(
    ("activation", "dtype", "k_major"),
    [("swiglu", BF16, True), (CLAMPED, np.float16, False), ("gpt_oss", BF16, False), ("relu2", BF16, True)],
    ids=str,
)
def test_what_is_kept(runner, tokens, activation, dtype, k_major):
    skip_if_only_for_hopper(runner, tokens)
    biases = activation != "swiglu"
    check(layer(runner[0], tokens, 2, 3, 72, 136, activation, dtype, biases, k_major), runner[1])


@pytest.mark.parametrize("tokens", [2, 5, 60, 500])
@pytest.mark.parametrize(("kind", "activation"), [("mxfp4", "gpt_oss"), ("fp8", "swiglu")])
def test_with_quantized_weights(runner, tokens, kind, activation):
    skip_if_only_for_hopper(runner, tokens)
    arguments = layer(runner[0], tokens, 2, 3, 352, 160, activation, biases=True)
    arguments |= {name: rt.quantize(arguments[name].mT, **FORMATS[kind]).mT for name in ("w_up", "w_down")}
    check(arguments, runner[1])


@pytest.mark.parametrize("activation", ["swiglu", CLAMPED, "gpt_oss", "relu2"], ids=str)
def test_gradients_match_finite_differences(runner, activation):
    arguments, impl = layer(runner[0], 20, 3, 4, 21, 13, activation, np.float32, biases=True), unless_hopper(runner)[1]
    arguments["expert_ids"][3].copy_from(99)
    (d_out, gradients), point = backward(arguments, impl, kept=forward(arguments, impl)[1]), values(arguments)
    for name, gradient in gradients.items():
        step = 1e-7 * normal(gradient.shape, np.float64, 3)
        above, below = (reference(**point | {name: point[name] + sign * step}) for sign in (1, -1))
        terms = exact(gradient) * step
        assert abs(terms.sum() - np.sum(d_out * (above - below)) / 2) < 1e-4 * np.linalg.norm(terms), name


def test_only_the_gradient_of_w_up_needs_the_tokens(runner):
    """So the first product is not computed again."""
    arguments, impl = layer(runner[0], 7, 2, 3, 72, 136, "gpt_oss", biases=True, k_major=False), runner[1]
    kept = forward(arguments, impl)[1]
    expected = backward(arguments, impl, kept=kept)[1]
    arguments["x"].copy_from(np.nan)
    for name, gradient in backward(arguments, impl, expected.keys() - {"w_up"}, kept=kept)[1].items():
        np.testing.assert_array_equal(exact(gradient), exact(expected[name]))


def test_implementations_keep_their_rows_in_one_order():
    arguments = layer("cpu", 300, 3, 4, 21, 13, dtype=np.float32, biases=True)
    got, expected = (forward(arguments, impl)[1] for impl in ("portable", "numpy"))
    assert_near(got, exact(expected), TOLERANCE["float32"])


@pytest.mark.parametrize("sizes", [(0, 2, 3, 8, 8), (4, 2, 0, 8, 8), (4, 2, 3, 0, 8), (4, 2, 3, 8, 0)], ids=str)
def test_edges(runner, sizes):
    arguments, impl = layer(runner[0], *sizes, dtype=np.float32, biases=True), unless_hopper(runner)[1]
    out, kept = forward(arguments, impl)
    assert_near(out, reference(**values(arguments)), TOLERANCE["float32"])
    expected = backward(arguments, impl)[1]
    for name, gradient in backward(arguments, impl, kept=kept)[1].items():
        assert_near(gradient, exact(expected[name]), TOLERANCE["float32"])


def test_a_wrong_first_product_is_refused():
    arguments = layer("cpu", 4, 2, 3, 8, 16)
    with pytest.raises(ValueError, match=r"kept has shape \(7, 32\), but the first product has shape \(8, 32\)"):
        backward(arguments, None, kept=np.ones((7, 32), BF16))
    with pytest.raises(TypeError, match="kept is float32"):
        backward(arguments, None, kept=np.ones((8, 32), "f4"))
