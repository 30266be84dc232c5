"""accelerate gives diffusers' transformers gpurt's attention. The CPU stands in for Hopper."""

import copy
import pickle
import types

import pytest
from tensors import assert_near, names, recorded_ops, torch

import gpurt.torch as ops
from gpurt.torch.accelerate import attention

diffusers = pytest.importorskip("diffusers", reason="needs diffusers, which --full installs")

F = torch.nn.functional
SHARED = {"num_attention_heads": 2, "attention_head_dim": 64, "in_channels": 4, "out_channels": 4, "num_layers": 1}
HUNYUAN = {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 8, "pooled_projection_dim": 8}
MODELS = {
    "wan": ("WanTransformer3DModel", {"text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 8}),
    "hunyuan": ("HunyuanVideoTransformer3DModel", HUNYUAN | {"guidance_embeds": False, "rope_axes_dim": (16, 24, 24)}),
    "cogvideo": (
        "CogVideoXTransformer3DModel",
        {"text_embed_dim": 8, "time_embed_dim": 8, "max_text_seq_length": 5, "use_rotary_positional_embeddings": True},
    ),
    "ltx": ("LTXVideoTransformer3DModel", {"cross_attention_dim": 128, "caption_channels": 8}),
}


@pytest.fixture(autouse=True)
def _serves_anywhere(monkeypatch, gpurt_wins):
    monkeypatch.setattr(attention, "FEWEST_TOKENS", 4)
    monkeypatch.setattr(attention, "is_hopper", lambda device: True)


def build(name, device="cpu", **more):
    kind, options = MODELS[name]
    model = getattr(diffusers, kind)(**SHARED | options | more)
    return torch.nn.Module.to(model, device, torch.bfloat16).eval().requires_grad_(False)


def inputs(name, device="cpu"):
    video, text, pooled = (
        torch.randn(*shape, device=device).bfloat16() for shape in ((2, 4, 2, 4, 6), (2, 5, 8), (2, 8))
    )
    mask = (torch.arange(5) < torch.tensor([[5], [3]])).to(device)
    own = {
        "hunyuan": {"encoder_attention_mask": mask, "pooled_projections": pooled},
        "cogvideo": {"hidden_states": video.transpose(1, 2)},
        "ltx": {"hidden_states": video.flatten(2).mT, "encoder_attention_mask": mask}
        | {"num_frames": 2, "height": 4, "width": 6},
    }
    shared = {"hidden_states": video, "encoder_hidden_states": text, "timestep": torch.ones(2, device=device)}
    return shared | own.get(name, {}) | {"return_dict": False}


def run(model, given):
    """The result, and how many times gpurt's attention ran."""
    with recorded_ops() as calls:
        result = model(**given)[0]
    return result, sum(len(calls[op]) for op in calls if op._opname == "attention")


# Hunyuan's refiner has a dense mask, and LTX's cross-attention a float one. Both stay with PyTorch.
@pytest.mark.parametrize(
    ("name", "layers", "served"), [("wan", 2, 2), ("hunyuan", 3, 2), ("cogvideo", 1, 1), ("ltx", 2, 1)]
)
def test_a_pipelines_transformer_is_switched_and_restored(torch_device, name, layers, served):
    model, given = build(name, torch_device), inputs(name, torch_device)
    other, kinds = copy.deepcopy(model), list(map(type, model.modules()))
    report = ops.accelerate(types.SimpleNamespace(components={"transformer": model, "tokenizer": None}))
    assert (
        len([key for key, how in report.changed.items() if key.startswith("transformer.") and "attention" in how])
        == layers
    )
    (got, count), (expected, none) = run(model, given), run(other, given)
    assert (count, none) == (served, 0)
    assert_near(got, expected, 2e-2)
    assert_near(model(**given)[0], expected, 2e-2)  # Unrecorded calls take the shortcut round the dispatcher.
    report.undo()
    assert list(map(type, model.modules())) == kinds
    assert run(model, given)[1] == 0


def test_copies_and_new_processors_stay_switched():
    model, given = build("wan"), inputs("wan")
    ops.accelerate(model)
    model.set_attn_processor(type(model.blocks[0].attn1.processor)())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert run(each, given)[1] == 2
    assert ops.accelerate(model).left["blocks.0.attn1"] == "is switched already"


@pytest.mark.parametrize("name", ["wan", pytest.param("hunyuan", marks=pytest.mark.full)])
def test_it_compiles_whole(torch_device, name):
    model, given, graphs = build(name, torch_device), inputs(name, torch_device), []
    expected = model(**given)[0]
    ops.accelerate(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_near(compiled(**given)[0], expected, 2e-2)
    assert [str(node.target) for node in graphs[0].graph.nodes].count("gpurt.attention.default") == 2


@pytest.mark.full
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_only_pytorchs_ops(strict):
    layer = build("wan").blocks[0].attn1
    ops.accelerate(layer)
    assert "gpurt" not in str(torch.export.export(layer, (torch.ones(1, 6, 128).bfloat16(),), strict=strict).graph)


def test_what_the_kernel_would_not_serve_stays_with_pytorch(monkeypatch):
    layer, x = build("wan").blocks[0].attn1, torch.randn(1, 6, 128).bfloat16()
    ops.accelerate(layer)

    def runs_gpurt(model, *arguments):
        with recorded_ops() as calls:
            model(*arguments)
        return names(calls) == {"attention"}

    assert runs_gpurt(layer, x)
    assert not runs_gpurt(layer, x[:, :3])
    assert not runs_gpurt(layer, x.clone().requires_grad_())
    assert not runs_gpurt(layer, x, None, torch.ones(6, 6, dtype=torch.bool))
    assert not runs_gpurt(wide := copy.deepcopy(layer).float(), x.float())
    with torch.autocast("cpu", torch.bfloat16):
        assert runs_gpurt(wide, x.float())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert not runs_gpurt(layer, x)
    monkeypatch.setattr(attention, "is_hopper", lambda device: False)
    assert not runs_gpurt(layer, x)


def test_other_head_sizes_are_left_and_named():
    assert "heads of 24" in ops.accelerate(build("wan", attention_head_dim=24)).left["blocks.0.attn1"]


def test_a_layer_that_loses_its_race_runs_pytorch(torch_gpu, monkeypatch):
    monkeypatch.setattr(attention.layer_tuning, "measure_gain", lambda *arguments: -1.0)
    model, given = build("wan", "cuda"), inputs("wan", "cuda")
    ops.accelerate(model)
    model(**given)
    assert run(model, given)[1] == 0


def test_a_second_call_switches_nothing_more():
    model = torch.nn.Sequential(build("wan").blocks[0].attn1)
    report = ops.accelerate(model)
    ops.accelerate(model)
    report.undo()
    assert type(model) is torch.nn.Sequential
