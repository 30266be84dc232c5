"""Padding, windows, caches and packed rows reach attention without a dense mask, and mean what that mask would."""

import copy
import itertools

import numpy as np
import pytest
from tensors import assert_near, torch

import gpurt.torch as ops

transformers = pytest.importorskip("transformers", reason="needs transformers, which --full installs")
ops.register_transformers()

from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from transformers import masking_utils  # noqa: E402

from gpurt.torch.transformers import attention, masks  # noqa: E402
from gpurt.torch.transformers.patterns import LazyMask, Pattern  # noqa: E402

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": None}
MODELS = {
    "qwen3": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
PADDING = {
    "none": [[1] * 12] * 2,
    "left": [[0] * 4 + [1] * 8, [1] * 12],
    "right": [[1] * 7 + [0] * 5, [1] * 12],
    "holes": [[1, 0, 1] * 4, [1] * 12],
}
POSITIONS = [[*range(3), *range(9)], [*range(7), 0, *range(4)]]
TOTALS = [0, 3, 12, 19, 20, 24]


def pair(kind, device="cpu"):
    """The eager model, and ours with the same weights."""
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind])
    stock, ours = (
        transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=each, experts_implementation="eager"
        )
        for each in ("eager", "gpurt")
    )
    ours.load_state_dict(stock.state_dict())
    return stock.to(device), ours.to(device)


def batch(padding, device="cpu"):
    mask = torch.tensor(PADDING[padding], device=device)
    return {"input_ids": torch.randint(3, 64, mask.shape, device=device), "attention_mask": mask}


@pytest.fixture
def given(monkeypatch):
    """The names of the options of each call of attention. A mask with a row for each query is "dense"."""
    calls = []

    def spy(*operands, **options):
        used = {name for name in ("window", "lengths", "cu_seqlens", "softcap", "sinks") if options[name] is not None}
        if (mask := options["mask"]) is not None:
            used.add("key mask" if mask.shape[1:3] == (1, 1) else "dense")
        calls.append(used)
        return ops.attention(*operands, **options)

    monkeypatch.setattr(attention, "attention", spy)
    return calls


def assert_same_gradients(got, ours, expected, stock):
    assert_near(got, expected, 1e-4)
    got.backward(incoming := torch.randn_like(got))
    expected.backward(incoming)
    for (name, mine), theirs in zip(ours.named_parameters(), stock.parameters(), strict=True):
        if "router" not in name:  # With one expert for a token, it has no gradient but noise.
            assert_near(mine.grad, theirs.grad, 1e-3, name)


def our_mask(**options):
    attention.TAKES_SDPA_MASKS[object] = True
    return masks.make_mask(config=object(), allow_is_causal_skip=False, **options)


def test_every_pattern_is_sdpas_mask(torch_device):
    functions = [masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function]
    functions += [masking_utils.sliding_window_causal_mask_function(size) for size in (1, 3, 5)]
    functions += [masking_utils.sliding_window_bidirectional_mask_function(size) for size in (0, 4)]
    paddings = [None, *(torch.tensor(rows, device=torch_device).bool()[:, 2:8] for rows in PADDING.values())]
    offsets = [(0, 0), (2, 0), (5, 0), (4, 2), (torch.tensor(2, device=torch_device), 0)]
    lazy = 0
    for function, padding, queries, (first, kv_offset) in itertools.product(functions, paddings, (1, 3, 6), offsets):
        options = {"batch_size": 2, "q_length": queries, "kv_length": 6, "q_offset": first, "kv_offset": kv_offset}
        options |= {"mask_function": function, "attention_mask": padding, "device": torch_device}
        got, expected = our_mask(**options), masking_utils.sdpa_mask(allow_is_causal_skip=False, **options)
        lazy += isinstance(got, LazyMask)
        assert torch.equal(got, expected), options
    assert lazy > 250


@pytest.mark.parametrize(
    "pattern",
    [
        Pattern((2, 4, 6), "bottom_right", (1, 0), kv_lengths=torch.tensor([5, 5])),
        Pattern((2, 4, 6), True, (2, 0), kv_lengths=torch.tensor([1, 3])),
        Pattern((2, 4, 6), False, (1, 1), key_mask=torch.arange(12).view(2, 1, 1, 6) % 3 > 0),
        Pattern((2, 4, 4), False, (1, 1), cu_seqlens=torch.tensor([0, 3, 4, 8])),
    ],
)
def test_attention_reads_a_pattern_as_its_dense_mask(torch_device, pattern):
    pattern = pattern.to(torch_device)
    q, k, v = (torch.randn(2, 2, pattern.sizes[axis], 16, device=torch_device) for axis in (1, 2, 2))
    both = LazyMask.of(pattern, torch_device), pattern.dense(torch_device)
    assert_near(*(attention.forward(None, q, k, v, mask)[0] for mask in both), 1e-5)
    assert both[0].made is None


@pytest.mark.parametrize(("padding", "passed"), [("none", None), ("left", "key mask"), ("right", "lengths")])
@pytest.mark.parametrize(("kind", "option"), [("gemma2", "softcap"), ("gpt_oss", "sinks")])
def test_logits_and_gradients_are_eagers(torch_device, given, kind, option, padding, passed):
    (stock, ours), inputs = pair(kind, torch_device), batch(padding, torch_device)
    real = inputs["attention_mask"].bool()
    assert_same_gradients(ours(**inputs).logits[real], ours, stock(**inputs).logits[real], stock)
    assert given == [{option, passed, "window"} - {None}, {option, passed} - {None}]


@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens"])
def test_packed_rows_are_kept_apart(torch_device, given, by):
    stock, ours = pair("gemma2", torch_device)
    inputs = {"input_ids": batch("none", torch_device)["input_ids"]}
    inputs["position_ids"] = torch.tensor(POSITIONS, device=torch_device)
    totals = torch.tensor(TOTALS, dtype=torch.int32, device=torch_device)
    # With a cache, transformers takes no notice of positions that start again.
    more = {"use_cache": False} if by == "position_ids" else {"cu_seq_lens_q": totals, "cu_seq_lens_k": totals}
    if by == "position_ids":
        ours.gradient_checkpointing_enable()
    assert_same_gradients(ours(**inputs, **more).logits, ours, stock(**inputs, use_cache=False).logits, stock)
    assert given[:2] == [{"softcap", "cu_seqlens", "window"}, {"softcap", "cu_seqlens"}]
    assert not any("dense" in each for each in given)


def test_totals_apply_beside_a_boolean_mask_if_they_count_the_whole_batch():
    q, padded = torch.randn(2, 1, 4, 8), Pattern((2, 4, 4), True, kv_lengths=torch.tensor([4, 3]))
    for totals, applied in (([0, 2, 4, 8], [0, 2, 4, 8]), ([0, 2, 4], [0, 4, 8]), ([0, 3, 7], [0, 3, 4, 8])):
        expected = attention.forward(None, q, q, q, padded._replace(cu_seqlens=torch.tensor(applied)).dense("cpu"))
        for mask in (LazyMask.of(padded, "cpu"), padded.dense("cpu")):
            got = attention.forward(None, q, q, q, mask, is_causal=True, cu_seq_lens_q=torch.tensor(totals))
            assert_near(got[0], expected[0], 1e-5)


@torch.no_grad()
def test_totals_may_leave_out_left_padding(torch_device):
    (stock, ours), inputs = pair("qwen3", torch_device), batch("left", torch_device)
    tokens, padding = (each[:1] for each in inputs.values())
    positions = torch.tensor([[0] * 4 + [*range(3), *range(5)]], device=torch_device)
    totals = torch.tensor([0, 3, 8], dtype=torch.int32, device=torch_device)
    got = ours(tokens, padding, positions, cu_seq_lens_q=totals).logits[:, 4:]
    assert_near(got, stock(tokens[:, 4:], None, positions[:, 4:], use_cache=False).logits, 1e-4)


@torch.no_grad()
def test_totals_yield_to_positions_that_start_again():
    inputs = {"input_ids": batch("none")["input_ids"], "position_ids": torch.tensor(POSITIONS[:1]), "use_cache": False}
    inputs["cu_seq_lens_q"] = torch.tensor(TOTALS[:3])  # The rows share them, as they share their positions.
    assert_near(*(model(**inputs).logits for model in pair("qwen3")), 1e-4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_both_passes_of_a_checkpoint_drop_the_same_weights(torch_device, reentrant):
    q, v = (torch.randn(2, 2, 8, 16, device=torch_device, requires_grad=True) for _ in range(2))
    mask = LazyMask.of(Pattern((2, 8, 8), True, cu_seqlens=torch.tensor([0, 3, 8, 16])).to(q.device), q.device)

    def layer(v, mask):
        return attention.forward(None, q, q, v, mask, dropout=0.5)[0]

    (total := checkpoint(layer, v, mask, use_reentrant=reentrant).sum()).backward()
    assert_near((v.grad * v).sum(), total, 1e-3)  # The result is linear in v.


def generated_logits(model, inputs, **options):
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    return torch.stack(model.generate(**inputs, **options, prefix_allowed_tokens_fn=lambda *_: [7]).logits)


@pytest.mark.parametrize("chunk", [None, 5])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(torch_device, given, cache, chunk):
    models, inputs = pair("gemma2", torch_device), batch("left", torch_device)
    options = {"cache_implementation": cache, "prefill_chunk_size": chunk, "disable_compile": True}
    assert_near(*(generated_logits(model, inputs, **options) for model in models), 1e-4)
    assert not any("dense" in each for each in given)
    assert ("lengths" in given[-1]) == (cache == "static")


@pytest.mark.parametrize("outside", [True, False], ids=["as generate does", "in the graph"])
@torch.no_grad()
def test_decoding_compiles_once_with_its_lengths_on_the_device(torch_device, outside):
    (stock, ours), inputs, graphs = pair("qwen3", torch_device), batch("left", torch_device), []
    tokens, padding = inputs.values()
    cache, expected = transformers.StaticCache(ours.config, max_cache_len=12), stock(**inputs).logits
    ours(tokens[:, :8], padding, past_key_values=cache)
    step = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for at in range(8, 11):
        embeddings = torch.empty(2, 1, 0, device=torch_device)
        mask = masking_utils.create_causal_mask(ours.config, embeddings, padding, cache) if outside else padding
        assert_near(step(tokens[:, at, None], mask, past_key_values=cache).logits[:, 0], expected[:, at], 1e-4)
    (graph,) = graphs
    calls = [node for node in graph.graph.nodes if str(node.target) == "gpurt.attention.default"]
    assert [node.args[5] is not None for node in calls] == [True, True]
    assert not any(isinstance(node.meta.get("example_value"), LazyMask) for node in graph.graph.nodes if outside)


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.full
def test_training_compiles_whole_with_checkpoints(torch_device, padding):
    (stock, ours), inputs = pair("gemma2", torch_device), batch(padding, torch_device)
    ours.gradient_checkpointing_enable()
    real, compiled = inputs["attention_mask"].bool(), torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(**inputs, use_cache=False).logits[real], ours, stock(**inputs).logits[real], stock)


@pytest.mark.full
@torch.no_grad()
def test_generate_compiles_with_cuda_graphs(torch_gpu):
    (stock, ours), inputs = pair("qwen3", "cuda"), batch("left", "cuda")
    expected = generated_logits(stock, inputs)
    for _ in range(2):
        assert_near(generated_logits(ours, inputs, cache_implementation="static"), expected, 1e-3)


@torch.no_grad()
def test_a_captured_step_follows_its_cache(torch_gpu):
    (stock, ours), inputs = pair("qwen3", "cuda"), batch("left", "cuda")
    tokens, padding = inputs.values()
    cache, expected = transformers.StaticCache(ours.config, max_cache_len=12), stock(**inputs).logits
    ours(tokens[:, :8], padding, past_key_values=cache)
    ours(token := tokens[:, 8:9].clone(), padding, past_key_values=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = ours(token, padding, past_key_values=cache).logits
    for at in range(9, 12):
        token.copy_(tokens[:, at, None])
        graph.replay()
        assert_near(logits[:, 0], expected[:, at], 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_passes_into_a_graph_and_over_a_break(given, dynamic):
    q, pattern = torch.randn(2, 1, 4, 8), Pattern((2, 4, 4), True, (1, 0))

    def layers(outer, third):
        inner = LazyMask.of(pattern, "cpu")
        torch._dynamo.graph_break()
        return [attention.forward(None, q, q, q, each)[0] for each in (outer, inner, third[:, :1])]

    given_masks = [LazyMask.of(pattern, "cpu") for _ in range(2)]
    *got, expected = torch.compile(layers, backend="aot_eager", dynamic=dynamic)(*given_masks)
    for each in got:
        assert_near(each, expected, 1e-5)
    assert given == [{"window"}, {"window"}, {"dense"}]


@pytest.mark.full
def test_an_export_takes_its_padding():
    (stock, ours), inputs = pair("gemma2"), batch("left") | {"use_cache": False}
    exported = torch.export.export(ours, (), batch("none") | {"use_cache": False}).module()
    real = inputs["attention_mask"].bool()
    assert_near(exported(**inputs).logits[real], stock(**inputs).logits[real], 1e-4)


def test_a_mask_that_is_used_or_changed_becomes_dense(given):
    q, pattern = torch.randn(2, 1, 4, 8), Pattern((2, 4, 4), True)
    mask = LazyMask.of(pattern, "cpu")
    assert (mask.shape, mask.ndim, mask.size(-1), mask.dtype) == ((2, 1, 4, 4), 4, 4, torch.bool)
    assert mask.contiguous().to("cpu", non_blocking=True) is mask
    assert mask.to("meta").pattern == pattern
    attention.forward(None, q, q, q, mask)
    mask[:, 0][..., 0] = False
    (expected := pattern.dense("cpu"))[..., 0] = False
    assert torch.equal(*(attention.forward(None, q, q, q, each)[0] for each in (mask, expected)))
    assert given == [set(), {"dense"}, {"dense"}]
    for use in (lambda m: torch.cat([m, m], -1), lambda m: q[..., :4].where(m, 0), lambda m: m.to(q), copy.deepcopy):
        assert type(got := use(LazyMask.of(pattern, "cpu"))) is torch.Tensor
        assert torch.equal(got, use(pattern.dense("cpu")))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "use",
    [
        torch.tensor,
        lambda mask: torch.as_tensor(mask, dtype=torch.float32),
        lambda mask: torch.asarray(mask, copy=True),
        lambda mask: mask.as_subclass(torch.Tensor).sum(),
        torch.vmap(torch.sum),
    ],
)
def test_what_bypasses_the_lazy_mask_never_reads_undefined_values(monkeypatch, torch_device, use):
    monkeypatch.undo()
    pattern = Pattern((2, 4, 4), True)
    mask = LazyMask.of(pattern, torch_device)
    if isinstance(mask, LazyMask):
        with pytest.raises(RuntimeError, match=r"pass mask\.clone\(\)"):
            use(mask)
        mask = mask.clone()
    assert torch.equal(use(mask), use(pattern.dense(torch_device)))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("change", ["nowhere", "in the graph", "afterwards"])
def test_a_mask_that_leaves_a_graph_has_its_values(torch_device, backend, change):
    def hide_first_key(mask):
        mask[..., 0] = False

    def make(lengths):
        mask = LazyMask.of(Pattern((2, 4, 4), True, kv_lengths=lengths), torch_device)
        if change == "in the graph":
            hide_first_key(mask)
        return mask

    mask = torch.compile(make, backend=backend, fullgraph=True)(torch.tensor([4, 2], device=torch_device))
    expected = np.tri(4, dtype=bool) & (np.arange(4) < np.reshape([4, 2], (2, 1, 1, 1)))
    if change == "afterwards":
        hide_first_key(mask)
    if change != "nowhere":
        hide_first_key(expected)
    assert torch.tensor(mask).tolist() == mask.tolist() == expected.tolist()


@pytest.mark.full
@torch.no_grad()
def test_a_mask_that_stays_in_a_graph_is_never_computed():
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    torch.compile(pair("qwen3")[1], backend=backend, fullgraph=True)(**batch("left"), use_cache=False)
    (graph,) = graphs
    values = [node.meta.get("val") for node in graph.graph.nodes]
    assert {each.shape for each in values if getattr(each, "dtype", None) is torch.bool} == {(2, 12), (2, 1, 1, 12)}


def test_other_masks_stay_dense(given):
    (stock, ours), tokens = pair("qwen3"), batch("none")["input_ids"]
    own = torch.where(torch.rand(2, 1, 12, 12) < 0.5, 0.0, -1e9)
    own[..., 0] = 0
    assert_near(ours(tokens, own).logits, stock(tokens, own).logits, 1e-4)
    assert given == [{"dense"}] * 2
    causal, sizes = masking_utils.causal_mask_function, {"batch_size": 1, "q_length": 4, "kv_length": 4}
    for function in (
        masking_utils.and_masks(causal, lambda batch, head, query, key: key > 0),
        masking_utils.or_masks(masking_utils.sliding_window_overlay(2), causal),
        masking_utils.chunked_causal_mask_function(2, torch.zeros(1, dtype=torch.int64)),
        masking_utils.and_masks(causal, masking_utils.packed_sequence_mask_function(torch.tensor([[0, 1, 0, 1]]))),
    ):
        assert type(our_mask(mask_function=function, **sizes)) is torch.Tensor
