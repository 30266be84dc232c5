"""transformers' architectures equal eager, or are refused by name. The models are shrunken defaults."""

import collections
import contextlib
import copy
import inspect
import re

import pytest
from tensors import assert_near, names, recorded_ops, torch

import gpurt.torch as ops

transformers = pytest.importorskip("transformers", reason="needs transformers, which --full installs")
ops.register_transformers()

CAUSAL, SEQ2SEQ = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM
MULTIMODAL = transformers.AutoModelForImageTextToText

VOCABULARY, HEADS, WIDTH = 96, 4, 64
WINDOWS = "sliding_window sliding_window_size attention_chunk_size window_size"
_NAMES = {
    VOCABULARY: """vocab_size decoder_vocab_size encoder_vocab_size src_vocab_size tgt_vocab_size
        vocab_size_per_layer_input""",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers
        num_decoder_layers depth num_key_value_heads swa_num_key_value_heads num_global_key_value_heads
        num_experts_per_tok top_k_experts moe_k moe_topk num_experts_per_token o_groups""",
    HEADS: """num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads
        attention_heads num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads index_n_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads block_size index_topk num_global_tokens""",
    WIDTH: """hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim out_hidden_size
        cross_attention_hidden_size""",
    WIDTH // HEADS: """head_dim d_kv kv_channels global_head_dim swa_head_dim v_head_dim swa_v_head_dim index_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim""",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    32: """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim d_ff
        n_inner dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp
        dense_intermediate_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_n_heads n_mamba_heads
        mamba_num_heads mamba_d_state ssm_state_size mamba_chunk_size chunk_size""",
    5: WINDOWS,  # shorter than the tests' sequences
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZES = {name: size for size, listed in _NAMES.items() for name in listed.split()}
SPECIAL = {
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
        "index_topk": 2,
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    """The arguments that make a small configuration of the same class."""
    fields = vars(config)
    depth = getattr(config, "num_hidden_layers", None)
    options = {}
    for name in inspect.signature(type(config)).parameters.keys() & fields.keys():
        value = fields[name]
        if hasattr(value, "sub_configs"):
            options[name] = type(value)(**_shrunk(value))
        elif name in SIZES and not isinstance(value, (list, tuple)):
            options[name] = SIZES[name]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int):
            options[name] = value if value < 3 else 1 if name.startswith("pad") else 2
        elif isinstance(value, (list, tuple)) and len(value) == depth:  # keep two different kinds of layer
            options[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif name == "attn_logit_softcapping":  # so low that it shows
            options[name] = 1.0
    if re.match("qwen2.*(vl|omni)_text|paddleocr_vl_text|glm4v_text", config.model_type):  # they rotate in three parts
        options["rope_parameters"] = config.rope_parameters | {"mrope_section": [2, 3, 3]}
    if "kv_lora_rank" in options:  # latent attention has a key for each head, and rotates only a part of it
        options["num_key_value_heads"] = HEADS
        options.pop("head_dim", None)
    return options


def tiny_config(kind, **options):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    default = transformers.AutoConfig.for_model(kind)
    if hasattr(default, "add_cross_attention") and not default.is_encoder_decoder:  # BERT and its kin
        options = {"is_decoder": True} | options
    return type(default)(**_shrunk(default) | SPECIAL.get(kind, {}) | options)


def build(auto_class, config, experts, attention=None):
    """One configuration always gets the same weights. They are large, so that a wrong mask or a skipped norm shows."""
    torch.manual_seed(0)
    implementations = {"experts_implementation": experts, "attn_implementation": attention or experts}
    model = auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, **implementations)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.3)
        elif parameter.is_floating_point():
            parameter.detach().normal_(std=WIDTH**-0.5)
    return model.eval()


def both(auto_class, config):
    """The eager model, and ours with the same weights."""
    return [build(auto_class, config, each) for each in ("eager", "gpurt")]


def batch(model, padded):
    """The model's inputs, and which positions of its logits are not padding."""
    tokens = torch.randint(3, VOCABULARY, (3, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    if padded:
        mask[0, :3] = mask[2, 8:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if model.config.is_encoder_decoder:
        mask = mask.roll(1, 0)[:, :10]
        inputs |= {"decoder_input_ids": tokens.flip(1)[:, :10], "decoder_attention_mask": mask}
    return inputs, mask.bool()


def name_of(parameter):
    return getattr(parameter, "__name__", parameter)


@torch.no_grad()
def logits(model, padded):
    inputs, real = batch(model, padded)
    return model(**inputs, use_cache=False).logits[real]


def generated_logits(model, padded):
    """The logits of three steps with a cache. The tokens are forced, so that a near tie cannot change the next step."""
    inputs = {name: value for name, value in batch(model, padded)[0].items() if not name.startswith("decoder")}
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"decoder_start_token_id": 3, "forced_eos_token_id": None, "disable_compile": True}
    inputs = {name: value[:2] for name, value in inputs.items()}  # the last row is padded on the right
    return torch.stack(model.generate(**inputs, **options, prefix_allowed_tokens_fn=lambda *_: [7]).logits)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("auto_class", "kind"),
    [
        (SEQ2SEQ, "pegasus_x"),
        (SEQ2SEQ, "nllb-moe"),
        (SEQ2SEQ, "umt5"),
        (CAUSAL, "deepseek_v4"),
        (CAUSAL, "ergo"),
        (MULTIMODAL, "paligemma"),
    ],
    ids=name_of,
)
def test_models_that_need_more_than_sdpa_gives(auto_class, kind, padded):
    stock, ours = both(auto_class, tiny_config(kind))
    with recorded_ops() as calls:
        assert_near(logits(ours, padded), logits(stock, padded), 1e-4)
    assert "attention" in names(calls)
    assert_near(generated_logits(ours, padded), generated_logits(stock, padded), 1e-4)


@pytest.mark.parametrize(("auto_class", "kind"), [(SEQ2SEQ, "pegasus_x"), (CAUSAL, "deepseek_v4")], ids=name_of)
def test_a_float_mask_gives_eagers_gradients_even_in_padding(auto_class, kind):
    stock, ours = both(auto_class, tiny_config(kind))
    for model in (stock, ours):
        model(**batch(model, padded=True)[0], use_cache=False).logits.square().mean().backward()
    got, expected = (
        torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
        for model in (ours, stock)
    )
    assert_near(got, expected, 1e-4)


def test_a_decoder_stays_causal_when_it_is_switched_after_loading():
    model = build(SEQ2SEQ, tiny_config("pegasus_x"), "eager")
    model.set_attn_implementation("gpurt")
    inputs = batch(model, padded=False)[0]
    before = model(**inputs).logits
    inputs["decoder_input_ids"][:, 1] = 2
    with recorded_ops() as calls:
        after = model(**inputs).logits
    assert names(calls) == {"attention"}
    assert torch.equal(after[:, 0], before[:, 0])
    assert not torch.equal(after[:, 1], before[:, 1])


@pytest.mark.parametrize(
    ("auto_class", "kind"),
    [(CAUSAL, "llama"), (CAUSAL, "gpt_oss"), (SEQ2SEQ, "bart"), (MULTIMODAL, "llava")],
    ids=name_of,
)
def test_masks_hide_only_keys_or_are_left_out_where_that_is_safe(auto_class, kind):
    model = build(auto_class, tiny_config(kind, sliding_window=64), "gpurt")
    for padded, expected in ((False, None), (True, (torch.bool, 1))):
        with recorded_ops() as calls:
            logits(model, padded)
        masks = [arguments[3] for op in calls if op._opname == "attention" for arguments in calls[op]]
        assert {mask if mask is None else (mask.dtype, mask.shape[2]) for mask in masks} == {expected}


def test_queries_that_are_dropped_before_shared_layers_keep_their_diagonal():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    models = both(CAUSAL, tiny_config("gemma4_text", num_kv_shared_layers=2, **layers))
    expected, got = (model(**batch(model, padded=False)[0], logits_to_keep=3).logits for model in models)
    assert_near(got, expected, 1e-4)


def test_a_window_that_eager_ignores_is_ignored():
    stock, ours = both(CAUSAL, tiny_config("olmoe", sliding_window=5))
    assert_near(logits(ours, padded=False), logits(stock, padded=False), 1e-4)


def test_an_encoder_that_does_not_say_so_is_not_causal():
    stock, ours = both(transformers.AutoModel, tiny_config("splinter", is_decoder=False))
    tokens = batch(stock, padded=False)[0]["input_ids"]
    assert_near(ours(tokens)[0], stock(tokens)[0], 1e-4)


def test_a_vision_tower_that_claims_to_be_causal_is_not():
    config = tiny_config("phi4_multimodal").vision_config
    stock, ours = (
        transformers.Phi4MultimodalVisionModel._from_config(copy.deepcopy(config), attn_implementation=each).eval()
        for each in ("eager", "gpurt")
    )
    ours.load_state_dict(stock.state_dict())
    pixels = torch.randn(1, 3, 42, 42)
    assert_near(ours(pixels)[0], stock(pixels)[0], 1e-4)


def test_layers_that_look_their_class_up_are_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"Git\w+ has its own attention"):
        build(CAUSAL, tiny_config("git"), "gpurt")


def compare(auto_class, kind):
    """Say how an architecture fares. Only a fault of gpurt's raises."""
    cases = [(run, padded) for run in (logits, generated_logits) for padded in (False, True)]
    expected = {}
    with contextlib.suppress(Exception):  # some defaults cannot be shrunk, and some models need more than text
        config = tiny_config(kind)
        with torch.device("meta"):
            size = auto_class.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
        if size < 2 * 10**7:
            stock = build(auto_class, config, "eager")
            for run, padded in cases:
                expected[run, padded] = run(stock, padded)
    expected = {case: value for case, value in expected.items() if value.isfinite().all()}
    if not expected:
        return "not built"
    for outcome, attention in (("equal", "gpurt"), ("attention refused", "eager")):  # the experts are still compared
        try:
            ours = build(auto_class, config, "gpurt", attention)
            for (run, padded), value in expected.items():
                assert_near(run(ours, padded), value, 1e-3, f"{run.__name__} differ, with {padded=}")
            return outcome
        except NotImplementedError as error:
            if not re.search(r'"gpurt" does not implement \w|\w has its own attention', str(error)):
                raise
    return "experts refused"


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("auto_class", "least"), [(CAUSAL, 125), (SEQ2SEQ, 20), (MULTIMODAL, 35)], ids=["causal", "seq2seq", "multimodal"]
)
@pytest.mark.parametrize("window", [5, 64], ids=["short window", "long window"])  # a short one always needs a mask
def test_every_architecture_equals_eager_or_is_refused(auto_class, least, window, monkeypatch):
    for name in WINDOWS.split():
        monkeypatch.setitem(SIZES, name, window)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some defaults name a checkpoint
    outcomes = collections.defaultdict(list)
    for kind in auto_class._model_mapping._model_mapping:
        try:
            outcomes[compare(auto_class, kind)].append(kind)
        except Exception as error:
            outcomes["wrong"].append(f"{kind}: {error!r:.200}")
    for outcome, kinds in outcomes.items():
        print(len(kinds), outcome, *kinds)
    assert not outcomes["wrong"]
    assert len(outcomes["equal"]) >= least
