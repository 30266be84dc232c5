import copy
import types

import pytest
from tensors import assert_near, leaf, names, recorded_ops, torch

import gpurt.torch as ops

transformers = pytest.importorskip("transformers", reason="needs transformers, which --full installs")
ops.register_transformers()

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}
MODELS = {
    "qwen3_moe": ("qwen3_moe", {"num_experts": 5, "moe_intermediate_size": 24}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "sliding_window": 5}),
    "unfused": ("mixtral", {"num_local_experts": 4, "hidden_act": "tanh"}),
}
OURS = {"experts_implementation": "gpurt", "attn_implementation": "gpurt"}


def pair(name, device):
    """The stock model, and ours with the same weights."""
    kind, options = MODELS[name]
    stock, ours = (
        transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SMALL, **options), **each
        )
        for each in (dict.fromkeys(OURS, "eager"), OURS)
    )
    for key, parameter in stock.named_parameters():
        if "bias" in key:  # they start as zeros
            parameter.detach().normal_()
    ours.load_state_dict(stock.state_dict())
    return stock.to(device), ours.to(device)


def batch(device, padded=True):
    mask = torch.ones(3, 20, dtype=torch.int64, device=device)
    if padded:
        mask[0, :6] = mask[2, 13:] = 0
    return {"input_ids": torch.randint(3, 64, mask.shape, device=device), "attention_mask": mask}


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_the_stock_logits_and_gradients(torch_device, name, padded):
    (stock, ours), inputs = pair(name, torch_device), batch(torch_device, padded)
    real = inputs["attention_mask"].bool()
    expected = stock(**inputs).logits[real]
    with recorded_ops() as calls:
        got = ours(**inputs).logits[real]
    assert names(calls) == {"attention", "ragged_dot" if name == "unfused" else "moe_forward"}
    assert_near(got, expected, 1e-4)
    incoming = torch.randn_like(got)
    got.backward(incoming)
    expected.backward(incoming)
    for (key, mine), theirs in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert_near(mine.grad, theirs.grad, 1e-3, key)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_generation(torch_device, name, cache):
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    models = pair(name, torch_device)
    for inputs in ({key: value[rows] for key, value in batch(torch_device).items()} for rows in ([0, 1], [1])):
        assert torch.equal(*(model.generate(**inputs, **options) for model in models))


def test_a_model_compiles_whole(torch_device):
    (stock, ours), tokens = pair("gpt_oss", torch_device), batch(torch_device)["input_ids"]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_near(compiled(tokens, use_cache=False).logits, stock(tokens).logits, 1e-4)


@pytest.mark.parametrize("name", ["gpt_oss", "unfused"])
def test_ids_past_the_last_expert_are_skipped(torch_device, name):
    stock, ours = (model.model.layers[0].mlp.experts for model in pair(name, torch_device))
    x, weights = leaf(torch_device, 9, 32), torch.rand(9, 2, device=torch_device)
    ids = torch.randint(0, 6, (9, 2), device=torch_device)
    assert_near(ours(x, ids, weights), stock(x, ids.clamp(max=3), weights * (ids < 4)), 1e-5)


def test_a_changed_gate_is_honoured(torch_device):
    both = [model.model.layers[0].mlp.experts for model in pair("gpt_oss", torch_device)]
    inputs = leaf(torch_device, 9, 32), torch.randint(0, 4, (9, 2), device=torch_device), leaf(torch_device, 9, 2)
    for experts in both:
        experts.limit = 0.5
    assert_near(both[1](*inputs), both[0](*inputs), 1e-5)


class Experts(torch.nn.Module):
    """The weights of four gated experts."""

    def __init__(self, config):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.randn(4, 12, 8))
        self.down_proj = torch.nn.Parameter(torch.randn(4, 8, 6))
        self.act_fn = torch.nn.SiLU()


def products(experts, x, ids):
    hidden = experts._apply_gate(torch.einsum("tkoi,ti->tko", experts.gate_up_proj[ids], x))
    return torch.einsum("tkoi,tki->tko", experts.down_proj[ids], hidden)


def experts_pair(forward=None, **attributes):
    """An eager module and one of ours, of a class with these attributes, and then their inputs."""

    def plain(self, x, ids, weights):
        return (products(self, x, ids) * weights[..., None]).sum(1)

    body = {"forward": forward or plain, **attributes}
    kind = transformers.integrations.use_experts_implementation(type("Custom", (Experts,), body))
    stock, ours = (kind(types.SimpleNamespace(_experts_implementation=each)) for each in ("eager", "gpurt"))
    ours.load_state_dict(stock.state_dict())
    return stock, ours, (leaf("cpu", 9, 8), torch.randint(0, 4, (9, 2)), leaf("cpu", 9, 2))


def test_unfused_float16_experts_are_weighted_before_they_are_rounded(torch_device):
    _, ours, _ = experts_pair()
    ours.act_fn = torch.nn.Identity()  # which moe lacks
    ours.to(torch_device, torch.float16)
    torch.nn.init.ones_(ours.gate_up_proj)
    torch.nn.init.constant_(ours.down_proj, 2**10)
    x, ids = ours.down_proj.new_ones(3, 8), torch.zeros(3, 1, dtype=torch.int64, device=torch_device)
    got = ours(x, ids, x[:, :1] / 2**8)  # Before its weight, each result is 6 * 8 * 8 * 2**10, which overflows.
    assert got.dtype is torch.float16
    assert got.unique().tolist() == [6 * 8 * 8 * 4]


def test_a_norm_after_each_expert_is_applied():
    def norm(self, rows, ids):
        return torch.nn.functional.rms_norm(rows, [8]) + self.shifts[ids]

    def forward(self, x, ids, weights):
        rows = self._apply_post_expert_norm(products(self, x, ids).flatten(0, 1), ids.flatten())
        return (rows.unflatten(0, ids.shape) * weights[..., None]).sum(1)

    stock, ours, (x, ids, weights) = experts_pair(forward, _apply_post_expert_norm=norm, shifts=torch.randn(4, 8))
    ours.has_post_expert_norm = True
    skipped = torch.rand(ids.shape) < 0.3
    got, expected = ours(x, ids.masked_fill(skipped, 4), weights), stock(x, ids, weights * ~skipped)
    assert_near(got, expected, 1e-5)
    gradients = (torch.autograd.grad(each.square().sum(), (x, weights)) for each in (got, expected))
    for mine, theirs in zip(*gradients, strict=True):
        assert_near(mine, theirs, 1e-4)


@pytest.mark.parametrize(
    ("flag", "value"),
    [("has_invented", True), ("is_invented", 1), ("has_post_expert_norm", True), ("is_concatenated", False)],
)
def test_an_experts_flag_that_we_lack_is_refused_by_name(flag, value):
    stock, ours, inputs = experts_pair()
    setattr(ours, flag, not value)
    assert_near(ours(*inputs), stock(*inputs), 1e-5)
    setattr(ours, flag, value)
    with pytest.raises(NotImplementedError, match=flag):
        ours(*inputs)


def test_a_flag_of_the_class_is_refused_too():
    _, ours, inputs = experts_pair(has_invented=True)
    with pytest.raises(NotImplementedError, match="has_invented of Custom"):
        ours(*inputs)


def test_an_attribute_that_only_eager_would_use_is_refused():
    def forward(self, x, ids, weights):
        return (products(self, x, ids) * weights[..., None]).sum(1) * self.gain

    _, ours, inputs = experts_pair(forward, gain=2.0)
    with pytest.raises(NotImplementedError, match="gain of Custom"):
        ours(*inputs)


def test_an_activation_is_not_known_by_its_short_name():
    stock, ours, inputs = experts_pair()
    stock.act_fn = ours.act_fn = type("SiLU", (torch.nn.Tanh,), {})()
    assert_near(ours(*inputs), stock(*inputs), 1e-5)


def test_a_position_bias_is_added_but_never_trained():
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    stock, ours = (
        transformers.T5EncoderModel._from_config(copy.deepcopy(config), attn_implementation=each).eval()
        for each in ("eager", "gpurt")
    )
    ours.load_state_dict(stock.state_dict())
    inputs = batch("cpu")
    with torch.no_grad(), recorded_ops() as calls:
        assert_near(ours(**inputs)[0], stock(**inputs)[0], 1e-5)
    assert names(calls) == {"attention"}
    with pytest.raises(ValueError, match="position_bias requires a gradient"):
        ours(**inputs)


@pytest.mark.parametrize(
    "option", [{"output_attentions": True}, {"cu_seq_lens_q": [0, 2, 4], "is_causal": False}, {"invented": 1}], ids=min
)
def test_an_option_that_we_lack_is_refused_by_name(option):
    with pytest.raises(NotImplementedError, match=min(option)):
        transformers.AttentionInterface()["gpurt"](None, *[torch.ones(1, 1, 4, 8)] * 3, None, **option)


def test_a_model_with_attention_of_its_own_is_refused():
    ops.register_transformers()  # again
    config = transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1)
    with pytest.raises(NotImplementedError, match="BloomModel has its own attention"):
        transformers.AutoModel.from_config(config, attn_implementation="gpurt")


@pytest.mark.full
def test_pretrained_gpt2_writes_the_same():
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(["The fastest way to multiply two matrices is", "Once"], padding=True, return_tensors="pt")

    def text(attention):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention)
        return tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=16, do_sample=False))

    with recorded_ops() as calls:
        assert text("gpurt") == text("eager")
    assert len(*calls.values()) == 12 * 16


def test_a_flag_that_the_constructor_sets_is_refused_when_compiled_too():
    ours = pair("gpt_oss", "cpu")[1].model.layers[0].mlp.experts

    class Flagged(type(ours)):
        def __init__(self, config):
            super().__init__(config)
            self.use_more = True

    x, ids = torch.ones(2, 32), torch.zeros(2, 2, dtype=torch.int64)
    with pytest.raises(NotImplementedError, match="use_more"):
        torch.compile(Flagged(ours.config), backend="eager")(x, ids, torch.ones(2, 2))
