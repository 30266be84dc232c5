"""Which activations of transformers' experts run fused, and that each gives what eager gives."""

import importlib
import inspect
import types

import pytest
from tensors import assert_near, leaf, names, recorded_ops, torch

import gpurt.torch as ops
from gpurt.torch.transformers.gates import fused_activation
from gpurt.torch.transformers.quantized import Format, make_room

transformers = pytest.importorskip("transformers", reason="needs transformers, which --full installs")
ops.register_transformers()
F = torch.nn.functional


def clamped_before(self, x):
    gate, up = x.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(min=-self.limit, max=self.limit)


def spelled_otherwise(self, x):
    gate, up = torch.chunk(x.float(), 2, -1)
    return (torch.clamp(up, -self.limit, self.limit) * F.silu(torch.clamp(gate, None, self.limit))).to(x.dtype)


def clamped_after(self, x):
    gate, up = x.chunk(2, dim=-1)
    if self.limit is None:
        return self.act_fn(gate) * up
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(min=-self.limit, max=self.limit)


def gpt_oss_in_halves(self, x):
    gate, up = x.chunk(2, dim=-1)
    gate = gate.clamp(max=self.limit)
    return gate * torch.sigmoid(gate * 1.702) * (up.clamp(-self.limit, self.limit) + 1)


def with_two_limits(self, x):
    gate, up = x.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-2 * self.limit, 2 * self.limit)


def with_swapped_halves(self, x):
    up, gate = x.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def clamped_if_it_can(self, x):
    gate, up = x.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=getattr(self, "limit")) if hasattr(self, "limit") else gate) * up  # noqa: B009


def clamped_by_type(self, x):
    gate, up = x.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit) if x.dtype == torch.float32 else gate) * up


def experts(device, implementation, gate=None, has_gate=True, **attributes):
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            torch.manual_seed(0)
            setattr(
                self, "gate_up_proj" if has_gate else "up_proj", torch.nn.Parameter(torch.randn(4, 8 << has_gate, 8))
            )
            self.down_proj = torch.nn.Parameter(torch.randn(4, 8, 8))

        def forward(self, x, ids, weights):
            inputs = (self.gate_up_proj if self.has_gate else self.up_proj)[ids] @ x[:, None, :, None]
            hidden = (self._apply_gate if self.has_gate else self.act_fn)(inputs.squeeze(-1))
            return ((self.down_proj[ids] @ hidden.unsqueeze(-1)).squeeze(-1) * weights[..., None]).sum(1)

    if gate:
        Experts._apply_gate = gate
    kind = transformers.integrations.use_experts_implementation(Experts, has_gate=has_gate)
    module = kind(types.SimpleNamespace(_experts_implementation=implementation))
    for name, value in ({"act_fn": torch.nn.SiLU()} | attributes).items():
        setattr(module, name, value.to(device) if torch.is_tensor(value) else value)
    return module.to(device)


def inputs(device, tokens=9):
    return leaf(device, tokens, 8), torch.randint(0, 4, (tokens, 2), device=device), leaf(device, tokens, 2)


def assert_like_eager(ours, stock, given, is_fused):
    with recorded_ops() as calls:
        got = ours(*given)
    assert ("ragged_dot" not in names(calls)) == is_fused
    expected = stock(*given)
    assert_near(got, expected, 1e-5)
    found, wanted = (
        torch.autograd.grad(out.square().sum(), (*given[::2], *module.parameters()))
        for out, module in ((got, ours), (expected, stock))
    )
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"gate": clamped_before, "limit": 2.5}, ("swiglu", 2.5)),
        ({"gate": spelled_otherwise, "limit": 2.5}, ("swiglu", 2.5)),
        ({"gate": clamped_before, "limit": 2.5, "act_fn": torch.nn.ReLU()}, None),
        ({"gate": clamped_before, "limit": -1}, None),
        ({"gate": clamped_before, "limit": torch.tensor(2.5)}, None),
        ({"gate": clamped_after, "limit": 2.5}, None),
        ({"gate": clamped_after, "limit": 100}, None),  # No sample in float32 could tell this one apart.
        ({"gate": clamped_after, "limit": None}, "swiglu"),
        ({"gate": gpt_oss_in_halves, "limit": 7}, None),
        ({"gate": with_two_limits, "limit": 2.5}, None),
        ({"gate": with_swapped_halves, "limit": 2.5}, None),
        ({"gate": clamped_if_it_can, "limit": 2.5}, None),
        ({"gate": clamped_by_type, "limit": 2.5}, None),
        ({"_apply_gate": lambda x: x[..., :8]}, None),
        ({"act_fn": F.silu}, "swiglu"),
        ({"act_fn": F.gelu}, None),  # It is not the tanh form.
        ({"has_gate": False, "act_fn": transformers.activations.ACT2FN["relu2"]}, "relu2"),
        ({"has_gate": False, "act_fn": F.relu}, "relu"),
        ({"has_gate": False, "act_fn": F.silu}, None),
    ],
)
def test_a_gate_is_fused_only_if_moe_has_its_formula(torch_device, options, activation):
    ours, stock = (experts(torch_device, each, **options) for each in ("gpurt", "eager"))
    assert fused_activation(ours) == activation
    assert_like_eager(ours, stock, inputs(torch_device), activation is not None)


@pytest.mark.parametrize("tokens", [9, 300], ids=["decode", "prefill"])
@pytest.mark.parametrize(("gate", "op"), [(clamped_before, "moe"), (clamped_after, "ragged_dot")])
@torch.no_grad()
def test_quantized_experts_keep_their_gate(torch_device, gate, op, tokens):
    ours, stock = (experts(torch_device, each, gate, limit=2.5).eval() for each in ("gpurt", "eager"))
    for name, weight in stock.named_parameters():
        codes, stored = weight.to(torch.float8_e4m3fn), Format(name, f"{name}_scale", (128, 128), torch.float32)
        make_room(ours, name, stored, codes, weight.new_ones(4, 1, 1))
        weight.copy_(codes)
    x, ids, weights = inputs(torch_device, tokens)
    with recorded_ops() as calls:
        got = ours(x.bfloat16(), ids, weights)
    assert names(calls) - {"quantize"} == {op}
    assert_near(got, stock(x, ids, weights), 0.08 if "quantize" in names(calls) else 0.02)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("gate", [clamped_before, clamped_after])
def test_compiled_experts_follow_their_limit(gate, dynamic):
    torch.compiler.reset()
    ours, stock, given = experts("cpu", "gpurt", gate), experts("cpu", "eager", gate), inputs("cpu")
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for limit in (2.5, 1.5, 1, *[None] * (gate is clamped_after)):
        ours.limit = stock.limit = limit
        assert_near(compiled(*given), stock(*given), 1e-5)


@pytest.mark.parametrize(
    ("model", "name", "activation"),
    [
        ("beam", "BeamExperts", "swiglu"),
        ("lfm2_moe", "Lfm2MoeExperts", "swiglu"),
        ("nemotron_h", "NemotronHExperts", "relu2"),
        ("deepseek_v4", "DeepseekV4Experts", ("swiglu", 2.5)),
        ("glm5_next", "Glm5NextTextExperts", ("swiglu", 2.5)),
        ("hy_v4", "HYV4Experts", ("swiglu", 2.5)),
        ("hy_v4_vl", "HYV4VLExperts", ("swiglu", 2.5)),
        ("bailing_hybrid", "BailingHybridExperts", None),
        ("step3p7", "Step3p7Experts", None),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", None),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", None),
    ],
)
def test_the_gates_of_real_architectures(torch_device, model, name, activation):
    if not hasattr(transformers.models, model):
        pytest.skip(f"transformers {transformers.__version__} has no {model}")
    kind = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)
    options = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
    options |= dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 8)
    options |= {"hidden_act": "silu", "mlp_hidden_act": "relu2", "moe_latent_size": None}
    options |= {"swiglu_limit": 2.5, "swiglu_limits": [2.5], "swiglu_alpha": 1.702, "limit_after_act": True}
    extra = {"layer_idx": 0, "swiglu_limit": 2.5}
    extra = {key: extra[key] for key in extra.keys() & inspect.signature(kind).parameters.keys()}
    ours, stock = (
        kind(types.SimpleNamespace(**options, _experts_implementation=each), **extra) for each in ("gpurt", "eager")
    )
    if not hasattr(ours, "has_gate"):
        pytest.skip(f"{name} has no choice of implementations in transformers {transformers.__version__}")
    for parameter in stock.parameters():
        parameter.detach().normal_()
    ours.load_state_dict(stock.state_dict())
    assert fused_activation(ours) == activation
    assert_like_eager(ours.to(torch_device), stock.to(torch_device), inputs(torch_device), activation is not None)
