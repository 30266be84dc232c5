import copy
import lzma
import pickle
from pathlib import Path

import pytest
from support import run_python
from tensors import assert_alike, assert_near, leaf, names, recorded_ops, torch

import gpurt.torch as ops
from gpurt.torch.accelerate import layer_tuning

nn, F = torch.nn, torch.nn.functional


class Causal(nn.Conv3d):
    def forward(self, x, frames=2):
        return super().forward(F.pad(x, (0, 0, 0, 0, frames, 0)))


class Direct(nn.Conv3d):
    def forward(self, x):
        return F.conv3d(x, 2 * self.weight, self.bias, padding=[1, 1, 1])


class Cropped(nn.ConvTranspose3d):
    def forward(self, x):
        return super().forward(x, output_size=[2 * size for size in x.shape[2:]])[:, :, 1:]


LAYERS = {
    "plain": lambda: nn.Conv3d(8, 8, 3, (1, 2, 1), 1, groups=2),
    "replicate": lambda: nn.Conv3d(8, 8, (2, 3, 3), padding="same", padding_mode="replicate"),
    "circular": lambda: nn.Conv3d(8, 8, 3, padding=1, padding_mode="circular", bias=False),
    "reflect": lambda: nn.Conv3d(8, 8, (2, 3, 4), padding="same", padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose3d(8, 8, 2, 2),
    "causal": lambda: Causal(8, 8, 3),
    "direct": lambda: Direct(8, 8, 3),
    "cropped": lambda: Cropped(8, 8, 3, 2, 1),
    "normed": lambda: nn.utils.parametrizations.weight_norm(nn.Conv3d(8, 8, 3)),
}


def network():
    layers = (
        nn.Conv3d(8, 8, 3, padding=1),
        nn.GroupNorm(2, 8),
        Causal(8, 8, 3),
        nn.InstanceNorm3d(8),
        LAYERS["cropped"](),
    )
    return nn.Sequential(*layers)


def as_function(model):
    """Of its input and its parameters."""
    named = dict(model.named_parameters())
    return lambda x, *values: torch.func.functional_call(model, dict(zip(named, values, strict=True)), x)


@pytest.mark.usefixtures("gpurt_wins")
@pytest.mark.parametrize("kind", LAYERS)
def test_a_switched_layer_runs_gpurt_and_gives_the_same(torch_device, kind):
    layer, stock, x = LAYERS[kind]().to(torch_device), LAYERS[kind](), leaf(torch_device, 2, 8, 4, 5, 6)
    assert list(ops.accelerate(layer).changed) == [""]
    assert_alike(as_function(layer), as_function(stock), x, *layer.parameters())
    with recorded_ops() as calls:
        assert layer(x).stride(1) == 1
    assert names(calls) & {"conv3d", "conv3d_backward_data"}


@pytest.mark.usefixtures("gpurt_wins")
def test_norms_get_their_channels_first(torch_device):
    model, x = network().to(torch_device), leaf(torch_device, 2, 8, 4, 5, 6)
    assert list(ops.accelerate(model).changed) == ["0", "2", "4", "1", "3"]
    weights = [leaf(torch_device, *each.shape) for each in model.parameters()]
    unbiased = [each.detach() for each in weights[1:]]  # a norm leaves a bias no gradient to compare
    ours, stock = as_function(model), as_function(network())
    assert_alike(
        lambda x, w: ours(x, w, *unbiased),
        lambda x, w: stock(x, w, *(each.double().cpu() for each in unbiased)),
        x,
        weights[0],
        tolerance=1e-4,
    )
    with recorded_ops() as calls:
        model(x)
    assert ("relayout" in names(calls)) == x.is_cuda


def test_a_batch_norm_trains_as_before(torch_device):
    stock = nn.Sequential(nn.BatchNorm3d(8), nn.ReLU(inplace=True), nn.Conv3d(8, 8, 1)).to(torch_device)
    ours, x = copy.deepcopy(stock), leaf(torch_device, 2, 3, 4, 5, 8).movedim(4, 1)
    assert "as images" in ops.accelerate(ours).changed["0"]
    assert_alike(ours, stock.cpu().double(), x)
    assert_near(ours[0].running_var, stock[0].running_var, 1e-6)
    assert ours[0](x).stride() == x.stride()
    with pytest.raises(ValueError, match="expected 5D"):
        ours[0](x[:, :, 0])


def test_the_state_dict_is_untouched_and_copies_stay_switched():
    model, x = network(), torch.randn(1, 8, 4, 5, 6)
    before = {name: (each.data_ptr(), each.stride()) for name, each in model.state_dict().items()}
    text, expected = str(model), model(x)
    ops.accelerate(model)
    assert {name: (each.data_ptr(), each.stride()) for name, each in model.state_dict().items()} == before
    assert str(model) == text
    assert isinstance(model[2], Causal)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model[:2]))):
        with recorded_ops() as calls:
            assert_near(twin(x), expected if len(twin) > 2 else model[:2](x), 1e-4)
        assert twin[0].weight is not model[0].weight
        assert "conv3d" in names(calls)


def test_the_release_s_pickle_loads_and_accelerate_stays_the_function():
    """The file holds a model that commit 6879687 accelerated, its report, an input and that model's result."""
    path = Path(__file__).with_name("released_model.pickle.xz")
    assert b"gpurt.torch.layers" in lzma.decompress(path.read_bytes())
    run_python(f"""
        import importlib, inspect, lzma, pickle, pkgutil, sys
        def unpickle():
            with lzma.open({str(path)!r}) as file:
                return pickle.load(file)

        model, report, x, expected = unpickle()  # before gpurt is imported
        import torch, gpurt.torch
        torch.testing.assert_close(model(x), expected)
        assert len(report.changed) == len(model) == 5
        assert list(gpurt.torch.accelerate(model).left.values()) == ["is switched already"] * 2
        again = pickle.dumps(model)
        names = [each.name for each in pkgutil.walk_packages(gpurt.torch.__path__, "gpurt.torch.")]
        assert "gpurt.torch.accelerate.switching" in names

        # The ops are registered already, so their modules stay.
        reloaded = [name for name in names if "accelerate" in name or name.endswith(".layers")]
        for first in [lambda: pickle.loads(again), *(lambda name=name: __import__(name) for name in reloaded)]:
            for name in ("gpurt.torch", *reloaded):
                del sys.modules[name]
            first()
            assert inspect.isfunction(gpurt.torch.accelerate)
            for name in names:
                importlib.import_module(name)
            assert inspect.isfunction(gpurt.torch.accelerate)
    """)


def test_function_transforms_stay_on_pytorch(torch_device):
    stock, x = network().to(torch_device), torch.randn(2, 1, 8, 4, 5, 6, device=torch_device)
    ops.accelerate(ours := copy.deepcopy(stock))
    for transform in (
        lambda model: torch.vmap(model)(x),
        lambda model: torch.func.jvp(model, (x[0],), (x[1],))[1],
        lambda model: torch.func.grad(lambda x: model(x).square().sum())(x[0]),
    ):
        assert_near(transform(ours), transform(stock), 1e-4)


def test_timing_under_autocast_keeps_nothing(torch_gpu):
    layer, x = nn.Conv3d(8, 8, 1, device=torch_gpu), leaf(torch_gpu, 1, 8, 64, 64, 64)
    ops.accelerate(layer)
    with torch.autocast("cuda", torch.bfloat16):
        before = torch.cuda.memory_allocated()
        layer(x + 1)
        assert torch.cuda.memory_allocated() - before < x.numel()


def test_a_parametrization_can_still_be_removed():
    layer = LAYERS["normed"]()
    ops.accelerate(layer)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert ops.accelerate(layer).left == {"": "is switched already"}


def test_the_report_says_what_is_left_and_why():
    hooked = nn.Conv3d(1, 1, 1)
    hooked.forward = print
    model = nn.ModuleDict({"wide": nn.Conv3d(1, 1, 1).double(), "lazy": nn.LazyConv3d(1, 1), "hooked": hooked})
    model.update({"fine": nn.Conv3d(1, 1, 1), "flat": nn.Conv2d(1, 1, 1)})
    report = ops.accelerate(model)
    assert list(report.changed) == ["fine"]
    for words in ("changed 1 modules and left 3", "wide: is torch.float64", "lazy: is lazy", "hooked: has had its"):
        assert words in str(report)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        ops.accelerate(model.state_dict())


def test_a_switched_model_compiles_whole(torch_device):
    model, x = network().to(torch_device, torch.bfloat16), leaf(torch_device, 2, 8, 4, 5, 6, dtype=torch.bfloat16)
    expected, graphs = model(x), []
    ops.accelerate(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    assert_near(compiled(x), expected, 3e-2)
    tuned = not x.is_cuda or torch.cuda.get_device_capability() == (9, 0)
    assert graphs[0].count("ops.gpurt.conv3d") == 3 * tuned


@pytest.mark.parametrize("slow", ["ours", "theirs"])
def test_the_faster_side_runs_and_a_checkpoint_does_not_notice_the_timing(torch_gpu, slow, monkeypatch):
    monkeypatch.setattr(layer_tuning, "CHOICES", {})
    calls = []

    def side(name):
        def layer(x, w, bias):
            calls.append(name)
            torch.cuda._sleep(20_000_000 * (name == slow))
            return x * w

        return layer

    def run(x, w):
        return layer_tuning.run(side("ours"), side("theirs"), (x, w, None), ())

    x, w = leaf(torch_gpu, 4, 4), leaf(torch_gpu, 4, 4)
    torch.utils.checkpoint.checkpoint(run, x, w, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, w)
    calls.clear()
    run(x, w)
    assert calls == [({"ours", "theirs"} - {slow}).pop()]


VAES = {
    "AutoencoderKLWan": {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1},
    "AutoencoderKLHunyuanVideo": {
        "latent_channels": 4,
        "block_out_channels": (8, 8, 16, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    },
}


@pytest.mark.usefixtures("gpurt_wins")
@pytest.mark.parametrize("name", VAES)
@torch.no_grad()
def test_video_vaes_give_the_same(torch_device, name):
    diffusers = pytest.importorskip("diffusers", reason="needs diffusers, which --full installs")
    vae, latents = (
        getattr(diffusers, name)(**VAES[name]).to(torch_device),
        torch.randn(1, 4, 3, 3, 4, device=torch_device),
    )
    video = vae.decode(latents).sample
    codes, report = vae.encode(video).latent_dist.mean, ops.accelerate(vae)
    assert not report.left
    assert report.changed.keys() >= {name for name, each in vae.named_modules() if isinstance(each, nn.Conv3d)}
    with recorded_ops() as calls:
        assert_near(vae.decode(latents).sample, video, 1e-4)
    assert "conv3d" in names(calls)
    assert_near(vae.encode(video).latent_dist.mean, codes, 1e-4)
