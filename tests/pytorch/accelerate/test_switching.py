"""The report, undoing, copies, and other libraries' hooks."""

import copy
import gc
import io
import lzma
import pickle
import weakref
from pathlib import Path

import pytest
from accelerate_support import Causal, UNet, assert_same, chain, conv, nn, pair, volume
from support import run_python
from tensors import assert_near, torch

import gpurt.torch as ops

pytestmark = pytest.mark.usefixtures("gpurt_wins")


def classes(model):
    return [type(each) for each in model.modules()]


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


def test_the_state_dict_is_untouched():
    model = nn.Sequential(UNet(), Causal(8, 8, 3))
    before, text = {name: (each.data_ptr(), each.stride()) for name, each in model.state_dict().items()}, str(model)
    ops.accelerate(model)
    assert {name: (each.data_ptr(), each.stride()) for name, each in model.state_dict().items()} == before
    assert str(model) == text
    assert isinstance(model[1], Causal)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved])
def test_a_copy_stays_switched_when_its_original_is_undone(torch_device, duplicate):
    stock, x = nn.Sequential(UNet(), Causal(8, 8, 3)).to(torch_device), volume(torch_device)
    report = ops.accelerate(ours := copy.deepcopy(stock))
    assert_same(ours, stock, x, layers=8)
    twin, copied_report = duplicate((ours, report))
    for _ in range(2):
        report.undo()
        assert classes(ours) == classes(stock)
    assert_same(ours, stock, x, layers=0)
    assert_same(twin, stock, x, layers=8)
    assert copied_report == report
    with pytest.raises(ValueError, match="this is a copy"):
        copied_report.undo()


def test_a_report_undoes_only_its_own_call():
    model = chain()
    first, second = ops.accelerate(model[0]), ops.accelerate(model)
    second.undo()
    assert classes(model)[2:] == classes(chain())[2:]
    assert type(model[0]) is not nn.Conv3d
    first.undo()
    ops.accelerate(model)
    first.undo()
    assert type(model[0]) is not nn.Conv3d


@pytest.mark.parametrize("is_early", [False, True], ids=["after", "before"])
def test_a_parametrization_outlives_undo_and_can_be_removed(is_early):
    stock = nn.utils.parametrizations.weight_norm(conv()) if is_early else conv()
    report = ops.accelerate(layer := copy.deepcopy(stock))
    if not is_early:
        nn.utils.parametrizations.weight_norm(layer)
    assert_same(stock, stock, volume(), layers=0)
    twin = copy.deepcopy(layer)
    report.undo()
    assert_same(layer, stock, volume(), layers=0)
    assert_same(twin, stock, volume(), layers=1)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Conv3d


def test_nothing_keeps_a_model_alive(torch_device):
    report = ops.accelerate(model := UNet().to(torch_device))
    with torch.no_grad():
        model(volume(torch_device))
        gc.collect()
        model(volume(torch_device))
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    assert not [each for each in references if each() is not None]
    report.undo()


def test_a_replica_uses_its_own_weights(torch_device):
    def replicate(module):
        """As DataParallel does it."""
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(child) for name, child in module.named_children()}
        for name, parameter in module.named_parameters(recurse=False):
            setattr(replica, name, 2 * parameter)
        return replica

    ours, stock = pair(UNet(), torch_device)
    assert len(assert_same(replicate(ours), replicate(stock), volume(torch_device), layers=7)) == 1


def offload_each_layer(model, device):
    pytest.importorskip("accelerate", reason="--full installs it").cpu_offload(model, device)


def offload_groups(model, device):
    hooks = pytest.importorskip("diffusers.hooks", reason="--full installs it")
    hooks.apply_group_offloading(model, device, offload_type="leaf_level")


def cast_each_layer(model, device):
    hooks = pytest.importorskip("diffusers.hooks", reason="--full installs it")
    hooks.apply_layerwise_casting(model.to(device), torch.float8_e4m3fn, torch.float32, skip_modules_pattern=())


@pytest.mark.full
@pytest.mark.parametrize("is_early", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("hook", [offload_each_layer, offload_groups, cast_each_layer])
@torch.no_grad()
def test_other_libraries_hooks_work_with_it_and_after_undo(torch_device, hook, is_early):
    ours, x = copy.deepcopy(stock := UNet()), volume(torch_device)
    hook(stock, torch_device)
    if is_early:
        hook(ours, torch_device)
    report = ops.accelerate(ours)
    if not is_early:
        hook(ours, torch_device)
    assert not report.left
    assert_same(ours, stock, x, layers=7)
    report.undo()
    assert_same(ours, stock, x, layers=0)


@pytest.mark.full
@pytest.mark.parametrize("hook", [offload_each_layer, offload_groups, cast_each_layer])
@torch.no_grad()
def test_a_known_autoencoder_works_under_those_hooks(torch_device, hook):
    from tiny_models import autoencoder, decode, given

    ours, x = copy.deepcopy(stock := autoencoder("hunyuan")), given("hunyuan", decode).to(torch_device)
    for each in (ours, stock):
        hook(each, torch_device)
    assert not ops.accelerate(ours).left
    assert_near(decode(ours, x), decode(stock, x), 2e-4)


@pytest.mark.full
def test_a_pipeline_is_switched_and_undone(torch_device):
    from tiny_models import autoencoder, diffusers

    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    transformer = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **sizes)
    vae, scheduler = autoencoder("wan"), diffusers.FlowMatchEulerDiscreteScheduler()
    vae.register_to_config(latents_mean=[0.0] * 4, latents_std=[1.0] * 4)
    parts = {"tokenizer": None, "text_encoder": None, "vae": vae, "scheduler": scheduler, "transformer": transformer}
    pipeline, prompt = diffusers.WanPipeline(**parts).to(torch_device), torch.randn(1, 2, 8, device=torch_device)
    pipeline.set_progress_bar_config(disable=True)

    def generate():
        options = {"height": 16, "width": 32, "num_frames": 5, "guidance_scale": 1, "output_type": "pt"}
        return pipeline(prompt_embeds=prompt, num_inference_steps=1, generator=torch.manual_seed(0), **options).frames

    before, expected, report = classes(vae), generate(), ops.accelerate(pipeline)
    assert {"vae.decoder", "transformer.patch_embedding"} <= set(report.changed)
    assert_same(generate, lambda: expected)
    report.undo()
    assert classes(vae) == before


@pytest.mark.full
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
