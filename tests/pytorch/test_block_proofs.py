"""A block is replaced only if the replacement equals it, and finding that out disturbs nothing."""

import functools

import pytest
from tensors import assert_near, torch
from tiny_models import accelerated, autoencoder, diffusers

import gpurt.torch as ops
from gpurt.torch.accelerate import blocks
from gpurt.torch.accelerate.blocks import proof

pytestmark = pytest.mark.full


@pytest.fixture
def resnet():
    return autoencoder("wan").decoder.mid_block.resnets[0]


def patch(monkeypatch, kind, change):
    """Change a class's forward, as a new release of its library might."""
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *a, **k: change(forward(*a, **k), *a)))


def spoil_the_cache(result, block, x, cache=None, counter=None):
    if cache:
        cache[1] = cache[1].flip(2)
    return result


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda result, *_: 1.01 * result, "other results"),
        (lambda result, block, x, *_: result.flip(2) if x.shape[2] == 3 else result, "other results"),
        (spoil_the_cache, "other results"),
        (lambda result, *_: result[9], "IndexError"),
    ],
)
def test_a_changed_block_is_left_with_a_reason(monkeypatch, resnet, change, reason):
    accelerated(resnet)
    patch(monkeypatch, type(resnet), change)
    assert reason in ops.accelerate(resnet).left[""]


def test_a_change_after_accelerate_is_noticed(monkeypatch, resnet):
    fast, x = accelerated(resnet), torch.randn(1, 16, 2, 4, 6)
    patch(monkeypatch, type(resnet.norm1), lambda result, *_: result + 1)
    with torch.no_grad():
        assert_near(fast(x), resnet(x), 2e-5)


@pytest.mark.parametrize("part", ["", "conv1"])
@torch.no_grad()
def test_a_layer_may_be_given_another_way_to_convolve(resnet, part):
    """Scripts for seamless tiling do this."""
    stock, x = resnet.get_submodule(part), torch.randn(1, 16, 2, 4, 6)
    (fast := accelerated(stock))(x)
    for model in (fast, stock):
        layer = getattr(model, "conv1", model)
        layer._conv_forward = lambda *operands: torch.conv3d(*operands).roll(1, -1)
    assert_near(fast(x), stock(x), 2e-5)


def test_other_arguments_are_refused(monkeypatch, resnet):
    forward = type(resnet).forward

    def longer(self, x, feat_cache=None, feat_idx=(0,), strength=1):
        return strength * forward(self, x, feat_cache, feat_idx)

    longer.__module__ = forward.__module__
    monkeypatch.setattr(type(resnet), "forward", longer)
    assert "other arguments" in ops.accelerate(resnet).left[""]


def test_an_adapter_that_is_switched_off_is_refused(resnet):
    class Adapted(type(resnet.conv1)):
        strength = 0

        def forward(self, x, cache_x=None):
            return (1 + self.strength) * super().forward(x, cache_x)

    resnet.conv1.__class__ = Adapted
    assert "holds conv1, whose class Adapted" in ops.accelerate(resnet).left[""]


@pytest.mark.parametrize("target", ["meta", torch.float8_e4m3fn])
def test_the_proof_needs_no_weights_and_leaves_no_trace(target):
    model, calls, matmul = accelerated(autoencoder("ltx_noisy").decoder), [], torch.backends.mkldnn.matmul
    model.to(target).train().conv_in.conv.register_forward_hook(lambda *_: calls.append(1))
    state, before, matmul.fp32_precision = torch.get_rng_state(), matmul.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            assert proof.refusal(model, blocks.find(type(model))) is None
        assert matmul.fp32_precision == "bf16"
    finally:
        matmul.fp32_precision = before
    assert torch.equal(state, torch.get_rng_state())
    assert model.training
    assert not calls


def test_equal_blocks_are_proven_once(monkeypatch, resnet):
    accelerated(resnet)
    monkeypatch.delattr(proof, "refusal")
    accelerated(resnet)


@pytest.mark.parametrize("kind", ["Wan", "HunyuanVideo", "CogVideoX", "LTXVideo"])
def test_the_default_autoencoders_are_proven(kind):
    with torch.device("meta"):
        model = getattr(diffusers, f"AutoencoderKL{kind}")()
    report = ops.accelerate(model)
    assert {"encoder", "decoder"} <= set(report.changed)
    assert not report.left
