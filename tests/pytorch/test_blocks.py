"""Whole autoencoders and U-Nets, shrunken, give the same results with their blocks replaced, and copy less."""

import collections
import contextlib
import copy
import importlib
import operator
from unittest import mock

import pytest
from tensors import assert_near, names, recorded_ops, torch, wide
from tiny_models import (
    AUTOENCODERS,
    FAMILIES,
    VERSIONS,
    accelerated,
    autoencoder,
    decode,
    diffusers,
    encode,
    given,
    nn,
    nnunet,
    segresnet,
)

import gpurt.torch as ops
from gpurt import private
from gpurt.torch.accelerate import layer_tuning
from gpurt.torch.accelerate.blocks import copies, ltx

pytestmark = pytest.mark.full


def quickly(device):
    """The CPU compiles for each kind of layer, so most tests run the replacements there on PyTorch's kernels."""
    return (
        mock.patch.object(layer_tuning, "can_serve", return_value=False)
        if device.type == "cpu"
        else contextlib.nullcontext()
    )


def outcome(call, model, x, has_gradients=False):
    """The result, and perhaps the gradients of the input and of all the parameters together."""
    with torch.set_grad_enabled(has_gradients):
        result = call(model, x := x.detach().requires_grad_(has_gradients))
    if not has_gradients:
        return [result]
    incoming = torch.randn(result.shape, generator=torch.Generator().manual_seed(2)).to(result)
    first, *rest = torch.autograd.grad(result, [x, *model.parameters()], incoming, materialize_grads=True)
    return [result, first, torch.cat([each.flatten() for each in rest])]


def assert_same(call, model, x, device, has_gradients=False, context=None):
    model, x = model.to(device), x.to(device)
    expected, fast = outcome(call, model, x, has_gradients), accelerated(model)
    with context or quickly(device):
        found = outcome(call, fast, x, has_gradients)
    for position, pair in enumerate(zip(found, expected, strict=True)):
        assert_near(*pair, 2e-4, f"output {position}")
    return found[0], expected[0]


def assert_as_accurate(call, model, x, dtype, is_autocast, has_gradients=False, context=None):
    exact = outcome(call, copy.deepcopy(model).double(), x.double(), has_gradients)
    if not is_autocast:
        model, x = model.to(dtype), x.to(dtype)
    fast, cast = accelerated(model), torch.autocast(x.device.type, dtype, enabled=is_autocast)
    eager = outcome(cast(call), model, x, has_gradients)
    with context or quickly(x.device):
        found = outcome(cast(call), fast, x, has_gradients)
    for ours, theirs, truth in zip(found, eager, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (wide(ours) - wide(truth)).norm() <= 1.5 * (wide(theirs) - wide(truth)).norm()


@pytest.fixture
def place(torch_device, gpurt_wins, monkeypatch):
    """A device on which gpurt runs even these tiny layers."""
    monkeypatch.setattr(layer_tuning, "FEWEST_ELEMENTS", 0)
    return torch_device


@pytest.mark.parametrize("name", FAMILIES)
def test_a_decoder_runs_on_gpurts_kernels(place, name):
    model, latent = autoencoder(name).to(place), given(name, decode).to(place)
    found, expected = assert_same(decode, model, latent, place, context=contextlib.nullcontext())
    assert found.is_contiguous() or not expected.is_contiguous()
    fast = accelerated(model)
    outcome(decode, fast, latent)
    with recorded_ops() as calls:
        outcome(decode, fast, latent)
    assert any("conv3d" in each for each in names(calls))
    assert any("norm" in each for each in names(calls))


@pytest.mark.parametrize("call", [decode, encode])
@pytest.mark.parametrize("name", AUTOENCODERS)
def test_results_and_gradients_are_the_same(place, name, call):
    assert_same(call, autoencoder(name), given(name, call, batch=2), place, has_gradients=True)


@pytest.mark.parametrize("call", [decode, encode])
@pytest.mark.parametrize("name", FAMILIES)
def test_tiling_and_slicing_keep_working(place, name, call):
    model, x = autoencoder(name), given(name, call, batch=2).repeat(1, 1, 1, 2, 1)
    whole, (height, _) = outcome(call, model, x)[0], AUTOENCODERS[name][3][2:]
    if name == "cogvideo":
        model.enable_tiling(height, 2 * height, 0.5, 0.5)
    else:
        sizes = {
            "min_height": height,
            "min_width": 2 * height,
            "stride_height": height // 2,
            "stride_width": 2 * height,
        }
        model.enable_tiling(**{f"tile_sample_{key}": size for key, size in sizes.items()})
    model.enable_slicing()
    tiled, _ = assert_same(call, model, x, place)
    assert tiled.shape != whole.shape or not torch.allclose(tiled.cpu(), whole, atol=1e-3)


@pytest.mark.parametrize("is_autocast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("call", [decode, encode])
@pytest.mark.parametrize("name", VERSIONS)
def test_sixteen_bits_are_as_accurate_as_eager(place, name, call, is_autocast):
    assert_as_accurate(call, autoencoder(name).to(place), given(name, call).to(place), torch.bfloat16, is_autocast)


@pytest.mark.parametrize(("build", "channels"), [(segresnet, 4), (nnunet, 1)])
def test_a_u_net_trains_on_gpurts_kernels(place, build, channels):
    x, dtype = torch.randn(2, channels, 8, 12, 16, device=place), torch.half if place.type == "cuda" else torch.bfloat16
    assert_as_accurate(operator.call, build().to(place), x, dtype, True, True, contextlib.nullcontext())


@pytest.mark.parametrize("options", [{}, {"norm": "batch", "act": "prelu"}, {"norm": "instance"}, {"spatial_dims": 2}])
def test_other_segresnets_are_the_same(place, options):
    x = torch.randn(2, 4, *(4, 6, 8)[: options.get("spatial_dims", 3)])
    assert_same(operator.call, segresnet(**options), x, place, has_gradients=True)


@pytest.mark.parametrize("name", ["hunyuan", "cogvideo", "ltx"])
def test_gradient_checkpointing_still_recomputes(place, name):
    model = autoencoder(name)
    model.enable_gradient_checkpointing()
    assert_same(decode, model, given(name, decode), place, has_gradients=True)
    fast, saved = accelerated(model), []
    for switch in (fast.enable_gradient_checkpointing, fast.disable_gradient_checkpointing):
        switch()
        saved.append([])
        with torch.autograd.graph.saved_tensors_hooks(saved[-1].append, lambda _: None), quickly(place):
            decode(fast, given(name, decode).to(place))
    assert len(saved[0]) < len(saved[1]) / 2


@pytest.mark.parametrize("name", FAMILIES)
def test_dropout_acts_in_training(place, name):
    model = autoencoder(name).train()
    for each in model.modules():
        if isinstance(each, nn.Dropout):
            each.p = 1.0  # Any other mask would depend on the memory order.
    assert_same(decode, model, given(name, decode), place)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_users_circular_padding_is_kept(place, name):
    """Panoramas are made so. Wan and HunyuanVideo pad for themselves, and the last layer then pads on top of that."""
    model = autoencoder(name)
    last = next(each for each in model.decoder.conv_out.modules() if isinstance(each, nn.Conv3d))
    for layer in model.decoder.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d) and (any(layer.padding) or layer is last):
            padding = (0, 1, 1) if layer is last else layer.padding
            layer.padding, layer.padding_mode = padding, "circular"
            layer._reversed_padding_repeated_twice = [each for each in reversed(padding) for _ in range(2)]
    assert_same(decode, model, given(name, decode), place)


def test_wan_pads_for_itself_without_its_private_name(monkeypatch):
    assert private.causal_padding(nn.Conv3d(1, 1, 1)) is None
    monkeypatch.setattr(private, "causal_padding", lambda layer: None)
    for call in (decode, encode):
        assert_same(call, autoencoder("wan"), given("wan", call), torch.device("cpu"))


@pytest.mark.parametrize(("batch", "residual"), [(1, False), (2, True)])
def test_a_large_upsampler_writes_straight_into_its_result(place, monkeypatch, batch, residual):
    kind = importlib.import_module("diffusers.models.autoencoders.autoencoder_kl_ltx").LTXVideoUpsampler3d
    layer, x = kind(16, (2, 2, 2), False, residual, 2).to(place), torch.randn(batch, 16, 3, 4, 6, device=place)
    fast = accelerated(layer)
    monkeypatch.setattr(ltx, "SLICED_PIXELS", 72)
    if not residual:
        monkeypatch.delattr(copies, "depth_to_space")
    with torch.no_grad():
        assert_near(fast(x), layer(x), 2e-5)


def traffic(model, call, x, least):
    """How often each of PyTorch's ops writes at least so many elements, outside gpurt's own."""
    counts = collections.Counter()

    class Counter(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            is_free = op.is_view or "empty" in op._opname or "view" in op._opname
            if isinstance(result, torch.Tensor) and result.numel() >= least and not is_free:
                counts[op._opname if op.namespace == "gpurt" else f"aten.{op._opname}"] += 1
            return result

    outcome(call, model, x)
    with Counter():
        outcome(call, model, x)
    return counts


@pytest.mark.parametrize(
    ("name", "largest", "remaining"),
    [
        ("wan", (8, 4, 16, 24), {}),
        ("hunyuan", (8, 9, 16, 24), {}),
        ("cogvideo", (8, 8, 16, 24), {}),
        ("ltx", (8, 9, 16, 24), {"aten.clone": 2}),  # depth to space, in an upsampler too small to slice and at the end
    ],
)
def test_pytorch_no_longer_touches_a_full_size_activation(place, name, largest, remaining):
    model, latent = autoencoder(name).to(place), given(name, decode).to(place)
    least = torch.Size(largest).numel()
    assert sum(traffic(model, decode, latent, least).values()) > 15
    counts = traffic(accelerated(model), decode, latent, least)
    assert {op: count for op, count in counts.items() if op.startswith("aten.") or op == "relayout"} == remaining


@pytest.mark.parametrize("name", ["wan", "cogvideo"])
def test_caches_keep_no_more_memory_alive(name):
    def kept(decoder):
        latent, cache = given(name, decode)[:, :, :2], [None] * 99
        with torch.no_grad(), quickly(torch.device("cpu")):
            for _ in range(2):
                cache = decoder(latent)[1] if name == "cogvideo" else (decoder(latent, cache, [0]), cache)[1]
        return sum(
            each.untyped_storage().nbytes() for each in torch.utils._pytree.tree_leaves(cache) if torch.is_tensor(each)
        )

    decoder = autoencoder(name).decoder
    assert 0 < kept(accelerated(decoder)) <= kept(decoder)


@pytest.mark.parametrize(
    ("kind", "latent"),
    [
        ("Wan", (16, 3, 32, 48)),
        ("HunyuanVideo", (16, 3, 16, 24)),
        ("CogVideoX", (16, 5, 16, 24)),
        ("LTXVideo", (128, 3, 16, 24)),
    ],
)
def test_a_real_decoder_is_as_accurate_in_no_more_memory(torch_gpu, most_of_the_gpu, kind, latent):
    with torch_gpu:
        model, latent = getattr(diffusers, f"AutoencoderKL{kind}")().eval(), torch.randn(1, *latent)
    exact = outcome(decode, model, latent)[0].cpu()
    model, latent = model.bfloat16(), latent.bfloat16()

    def measured():
        outcome(decode, model, latent)  # The first call times both kinds of kernel.
        torch.cuda.reset_peak_memory_stats()
        error = (outcome(decode, model, latent)[0].cpu().float() - exact).norm()
        return error, torch.cuda.max_memory_allocated()

    eager_error, eager_bytes = measured()
    assert not ops.accelerate(model).left
    error, peak_bytes = measured()
    assert error <= 1.5 * eager_error
    assert peak_bytes <= eager_bytes
