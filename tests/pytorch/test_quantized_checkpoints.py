"""fp8 and MXFP4 checkpoints, loaded by transformers as a user would."""

import copy
import gc
import io
import json
import pickle
import re
import runpy
import shutil
import sys

import pytest
from pytorch import checkpoint_files as files
from pytorch.checkpoint_files import transformers
from support import ROOT
from tensors import assert_near, names, recorded_ops, torch

import gpurt as rt
import gpurt.torch as ops
from gpurt.operands import mxfp4
from gpurt.torch.transformers import quantizer

ops.register_transformers()

every_model = pytest.mark.parametrize("kind", files.OPTIONS)
both_formats = pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
SHORT, LONG = (2, 6), (6, 50)  # The tokens of a long batch are quantized.


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each kind's folder, and its dequantized model. Qwen's scales are bfloat16, as in some of its releases."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in files.OPTIONS}
    types = {"qwen3_moe": torch.bfloat16}
    return {kind: (path, files.write(path, kind, types.get(kind, torch.float32))) for kind, path in folders.items()}


@pytest.fixture
def qwen_copy(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["qwen3_moe"][0], tmp_path / "copy")


def load(folder, device_map=None, experts="gpurt", **options):
    options["use_kernels"] = False  # transformers 5.27 would download kernels for its norms.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=experts, device_map=device_map, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


@torch.no_grad()
def assert_same_logits(model, reference, device="cpu", shape=SHORT, tolerance=0.02):
    tokens = torch.randint(64, shape)
    assert_near(model(tokens.to(device), use_cache=False).logits, reference(tokens).logits, tolerance)


def assert_same_files(folder, original, was_fnuz=False):
    got, expected = files.read_tensors(folder), files.read_tensors(original)
    assert got.keys() == expected.keys()
    for key, tensor in expected.items():
        if key.endswith("mlp.gate.weight"):  # transformers 5.27 widens DeepSeek's router.
            tensor = tensor.to(got[key].dtype)
        assert (got[key].dtype, got[key].shape) == (tensor.dtype, tensor.shape), key
        if was_fnuz and tensor.dtype is torch.float8_e4m3fn:
            tensor = (tensor.float() + 0.0).to(tensor.dtype)  # fnuz has no negative zero.
        assert torch.equal(got[key].view(torch.uint8), tensor.view(torch.uint8)), key


def has_fnuz(device):
    return "float8_e4m3fnuz" in rt.asarray(torch.ones(1, device=device)).device.info.fp8_types


def nbytes(tensors):
    return sum(each.nbytes for each in tensors)


@every_model
def test_the_logits_are_those_of_the_dequantized_model(checkpoints, torch_device, kind):
    folder, reference = checkpoints[kind]
    model = load(folder, torch_device)
    assert nbytes(model.parameters()) < 1.01 * nbytes(files.read_tensors(folder).values())
    assert_same_logits(model, reference, torch_device)
    assert_same_logits(model, reference, torch_device, LONG, 0.02 if kind == "gpt_oss" else 0.08)


@pytest.mark.parametrize(
    ("shape", "mode", "is_quantized"),
    [(LONG, "inference", True), ((64, 1), "inference", False), (LONG, "gradients", False), (LONG, "training", False)],
)
def test_only_a_prefill_without_gradients_quantizes_its_tokens(checkpoints, shape, mode, is_quantized):
    model = load(checkpoints["qwen3_moe"][0]).train(mode == "training")
    with torch.set_grad_enabled(mode == "gradients"), recorded_ops() as calls:
        model(torch.randint(64, shape))
    layer = "moe_forward" if mode == "gradients" else "moe"
    assert names(calls) - {"quantize"} == {layer, "matmul"}
    products = calls[getattr(torch.ops.gpurt, layer).default] + calls[torch.ops.gpurt.matmul.default]
    assert {x.dtype for x, *_ in products} == {torch.float8_e4m3fn if is_quantized else torch.bfloat16}


@pytest.mark.parametrize(
    "options",
    [
        {"hidden_act": "tanh"},  # moe lacks it, so the experts are two ragged dots.
        {"scale_type": torch.float8_e8m0fnu},
        {"scale_type": torch.float16},
    ],
)
def test_other_activations_and_scales(tmp_path, torch_device, options):
    reference = files.write(tmp_path / "original", "qwen3_moe", **options)
    model = load(tmp_path / "original", torch_device)
    assert_same_logits(model, reference, torch_device)
    model.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", tmp_path / "original", has_fnuz(torch_device))


@both_formats
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(checkpoints, torch_device, kind, cache):
    folder, reference = checkpoints[kind]
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    prompt = torch.randint(3, 64, SHORT, device=torch_device)
    out = load(folder, torch_device).generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
    assert_near(torch.stack(out.logits, 1), reference(out.sequences.cpu()).logits[:, -5:-1], 0.02)


@both_formats
def test_a_model_compiles_whole(checkpoints, torch_device, kind):
    folder, reference = checkpoints[kind]
    compiled = torch.compile(load(folder, torch_device), fullgraph=True, backend="aot_eager")
    assert_same_logits(compiled, reference, torch_device, LONG, 0.02 if kind == "gpt_oss" else 0.08)


@both_formats
@pytest.mark.parametrize("shape", [(2, 1), LONG])
@torch.no_grad()
def test_a_cuda_graph_replays_on_new_tokens(checkpoints, torch_gpu, kind, shape):
    folder, reference = checkpoints[kind]
    model, tokens = load(folder, torch_gpu), torch.randint(64, shape, device=torch_gpu)
    # Given the masks, transformers has no reason to look at a tensor from the host.
    future = torch.full((shape[1], shape[1]), -1e4, dtype=torch.bfloat16, device=torch_gpu).triu(1)[None, None]
    window = future + future.mT.tril(-files.OPTIONS["gpt_oss"]["sliding_window"])
    mask = {"full_attention": future, "sliding_attention": window} if kind == "gpt_oss" else future
    with torch.cuda.device(torch_gpu):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            model(tokens, attention_mask=mask, use_cache=False)
        with torch.cuda.graph(graph, stream=stream):
            logits = model(tokens, attention_mask=mask, use_cache=False).logits
        tokens.copy_(torch.randint(64, shape))
        graph.replay()
    assert_near(logits, reference(tokens.cpu()).logits, 0.08 if (kind, shape) == ("qwen3_moe", LONG) else 0.02)


@both_formats
def test_loading_never_holds_a_layer_of_experts_in_16_bits(tmp_path, torch_gpu, kind):
    experts = {"num_experts" if kind == "qwen3_moe" else "num_local_experts": 16}
    reference = files.write(tmp_path, kind, num_hidden_layers=3, **experts)
    one_layer = 2 * sum(each.numel() for each in reference.model.layers[0].mlp.experts.parameters())
    gc.collect()
    torch.cuda.synchronize(torch_gpu)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(torch_gpu)
    # These count the bytes that were asked for, which the allocator's rounding would swamp in so small a model.
    before = torch.cuda.memory_stats(torch_gpu).get("requested_bytes.all.current", 0)
    model = load(tmp_path, torch_gpu)
    peak = torch.cuda.memory_stats(torch_gpu)["requested_bytes.all.peak"] - before
    assert {each.device for each in model.parameters()} == {torch_gpu}
    assert peak < nbytes(files.read_tensors(tmp_path).values()) + one_layer


@every_model
def test_gradients_reach_the_layers_that_are_not_quantized(checkpoints, torch_device, kind):
    (folder, reference), tokens = checkpoints[kind], torch.randint(64, SHORT)
    model = load(folder, torch_device).train()
    model(tokens.to(torch_device), labels=tokens.to(torch_device)).loss.backward()
    (expected,) = torch.autograd.grad(reference(tokens, labels=tokens).loss, reference.model.embed_tokens.weight)
    assert_near(model.model.embed_tokens.weight.grad, expected, 0.04)
    assert model.hf_quantizer.is_trainable  # Trainer asks.


@every_model
def test_saving_writes_the_original_bytes(checkpoints, torch_device, tmp_path, kind):
    folder, reference = checkpoints[kind]
    load(folder, torch_device).save_pretrained(tmp_path, max_shard_size="300KB")
    assert_same_files(tmp_path, folder, has_fnuz(torch_device))
    assert_same_logits(load(tmp_path), reference)


def test_where_fnuz_is_native_the_weights_convert_once(checkpoints, torch_device, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizer, "_prefers_fnuz", lambda device: True)
    folder, reference = checkpoints["qwen3_moe"]
    model = load(folder, torch_device)
    assert {each.dtype for each in model.parameters() if each.itemsize == 1} == {torch.float8_e4m3fnuz}
    assert_same_logits(model, reference, torch_device)
    assert_same_logits(model, reference, torch_device, LONG, 0.08)
    model.save_pretrained(tmp_path)
    assert_same_files(tmp_path, folder, was_fnuz=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fnuz], ids=str)
@pytest.mark.parametrize("ending", ["q_proj.weight", "experts.down_proj"])
def test_fp8_codes_of_another_type_are_not_loaded(checkpoints, dtype, ending):
    folder, reference = checkpoints["qwen3_moe"]
    state = (model := load(folder)).state_dict()
    model.load_state_dict(state)
    key = next(each for each in state if each.endswith(ending))
    with pytest.raises(TypeError, match=f"{key} is {dtype}, but this model keeps it in torch.float8_e4m3fn"):
        model.load_state_dict({key: torch.ones(state[key].shape).to(dtype)}, strict=False)
    assert_same_logits(model, reference, "cpu")


@both_formats
def test_a_cast_moves_codes_and_scales_but_keeps_their_types(checkpoints, torch_device, kind):
    folder, reference = checkpoints[kind]
    model = load(folder)
    before = {key: each.clone() for key, each in model.named_parameters() if not each.requires_grad}
    model.to(torch_device, torch.float16)
    assert before
    for key, tensor in before.items():
        assert torch.equal(model.state_dict()[key].cpu().view(torch.uint8), tensor.view(torch.uint8)), key
    assert model.dtype is torch.float16
    assert_same_logits(model, reference, torch_device)


@both_formats
def test_copies_and_pickles_stay_quantized(checkpoints, kind):
    folder, reference = checkpoints[kind]
    assert_same_logits(copy.deepcopy(model := load(folder)), reference)
    mlp = model.model.layers[0].mlp
    assert type(pickle.loads(pickle.dumps(mlp.to("meta"))).experts) is type(mlp.experts)


@both_formats
def test_a_layer_may_be_offloaded(checkpoints, torch_device, tmp_path, kind):
    folder, reference = checkpoints[kind]
    kept = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(kept, torch_device.index if torch_device.type == "cuda" else "cpu")
    model = load(folder, places | {"model.layers.1": "disk"}, offload_folder=tmp_path)
    assert_same_logits(model, reference, torch_device)


def code_types(model):
    return {each.dtype for key, each in model.named_parameters() if key.endswith("_blocks")}


@pytest.fixture
def prepacked(checkpoints, torch_device, prepacks_here):
    model = load(checkpoints["gpt_oss"][0], torch_device)
    assert code_types(model) == {torch.int8}
    return model


def test_prepacked_experts_run_compile_and_pass_gradients_on(checkpoints, torch_device, prepacked):
    (folder, reference), tokens = checkpoints["gpt_oss"], torch.randint(64, SHORT)
    assert sum(each.untyped_storage().nbytes() for each in prepacked.parameters()) == nbytes(load(folder).parameters())
    assert_same_logits(prepacked, reference, torch_device)
    assert_same_logits(torch.compile(prepacked, fullgraph=True, backend="aot_eager"), reference, torch_device)
    prepacked(tokens.to(torch_device), labels=tokens.to(torch_device)).loss.backward()
    (expected,) = torch.autograd.grad(reference(tokens, labels=tokens).loss, reference.model.embed_tokens.weight)
    assert_near(prepacked.model.embed_tokens.weight.grad, expected, 0.04)


def test_prepacked_experts_are_saved_as_they_were_stored(checkpoints, torch_device, prepacked, tmp_path):
    (folder, reference), state = checkpoints["gpt_oss"], prepacked.state_dict()
    for key, stored in files.read_tensors(folder).items():
        if key.endswith("_blocks"):
            torch.testing.assert_close(state[key], stored)  # in type and device too
    prepacked.save_pretrained(tmp_path, max_shard_size="300KB")
    assert_same_files(tmp_path, folder)
    assert code_types(prepacked) == {torch.int8}
    assert_same_logits(prepacked, reference, torch_device)


@pytest.mark.parametrize("assign", [False, True])
def test_a_prepacked_model_loads_a_checkpoints_bytes(checkpoints, torch_device, prepacked, assign):
    folder, reference = checkpoints["gpt_oss"]
    state = {key: each for key, each in files.read_tensors(folder).items() if key.endswith("_blocks")}
    for key in state:
        prepacked.get_parameter(key).zero_()
    prepacked.load_state_dict(state, strict=False, assign=assign)
    assert (code_types(prepacked), {each.dtype for each in state.values()}) == ({torch.int8}, {torch.uint8})
    assert_same_logits(prepacked, reference, torch_device)


def test_bytes_in_another_order_or_shape_do_not_load(prepacked):
    key = "model.layers.0.mlp.experts.down_proj_blocks"
    with pytest.raises(TypeError, match=r"down_proj_blocks is torch\.int8"):
        prepacked.load_state_dict({key: prepacked.get_parameter(key)}, strict=False)
    with pytest.raises(ValueError, match=r"\(4, 256, 48\), but .* \(4, 256, 3, 16\)"):
        prepacked.load_state_dict({key: prepacked.state_dict()[key].flatten(-2)}, strict=False)


def test_accelerate_cannot_cast_stored_bytes_into_prepacked_ones(torch_device, prepacked):
    utils, key = pytest.importorskip("accelerate.utils"), "model.layers.0.mlp.experts.down_proj_blocks"
    with pytest.raises(ValueError, match="shape"):
        utils.set_module_tensor_to_device(prepacked, key, torch_device, prepacked.state_dict()[key])


def test_codes_take_the_order_of_the_device_that_they_move_to(checkpoints, torch_device, prepacked, monkeypatch):
    reference = checkpoints["gpt_oss"][1]
    with monkeypatch.context() as patch:
        if torch_device.type == "cpu":
            patch.setattr(mxfp4, "PREPACKING_ARCH", "another")
        assert code_types(prepacked.cpu()) == {torch.uint8}
        assert_same_logits(prepacked, reference)
    assert code_types(prepacked.to(torch_device, torch.float16)) == {torch.int8}
    assert_same_logits(prepacked, reference, torch_device)
    assert code_types(prepacked.to("meta")) == {torch.uint8}


def test_a_copy_stays_prepacked_and_a_pickle_does_not(checkpoints, torch_device, prepacked):
    folder, reference = checkpoints["gpt_oss"]
    twin, layer, key = copy.deepcopy(prepacked), prepacked.model.layers[0], "mlp.experts.down_proj_blocks"
    torch.save(layer.mlp, file := io.BytesIO())
    assert code_types(twin) == code_types(prepacked) == {torch.int8}
    layer.get_parameter(key).zero_()
    assert_same_logits(twin, reference, torch_device)
    layer.mlp = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(layer.get_parameter(key).cpu(), files.read_tensors(folder)[f"model.layers.0.{key}"])
    assert_same_logits(prepacked, reference, torch_device)
    prepacked.to(torch_device).load_state_dict(twin.state_dict())  # The hooks of both have survived.
    assert code_types(prepacked) == {torch.int8}
    assert_same_logits(prepacked, reference, torch_device)


def test_offloaded_experts_are_not_prepacked(checkpoints, torch_device, prepacks_here, tmp_path):
    folder, reference = checkpoints["gpt_oss"]
    kept = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(kept, torch_device.index if torch_device.type == "cuda" else "cpu")
    model = load(folder, places | {"model.layers.1": "disk"}, offload_folder=tmp_path)
    assert [code_types(layer) for layer in model.model.layers] == [{torch.int8}, {torch.uint8}]
    assert_same_logits(model, reference, torch_device)


def test_prepacking_and_a_state_dict_keep_no_second_copy_on_the_gpu(checkpoints, torch_gpu, monkeypatch):
    monkeypatch.setattr(mxfp4, "PREPACKING_ARCH", rt.asarray(torch.ones(1, device=torch_gpu)).device.info.arch)
    gc.collect()
    before = torch.cuda.memory_stats(torch_gpu).get("requested_bytes.all.current", 0)
    model = load(checkpoints["gpt_oss"][0], torch_gpu)
    state = model.state_dict()
    gc.collect()
    held = torch.cuda.memory_stats(torch_gpu)["requested_bytes.all.current"] - before
    smallest = state["model.layers.0.mlp.experts.down_proj_blocks"].nbytes
    assert held < nbytes([*model.parameters(), *model.buffers()]) + smallest


@both_formats
def test_dequantize_is_honoured(checkpoints, kind):
    folder, reference = checkpoints[kind]
    config = transformers.Mxfp4Config if kind == "gpt_oss" else transformers.FineGrainedFP8Config
    model = load(folder, quantization_config=config(dequantize=True))
    assert all(each.itemsize > 1 for each in model.parameters())
    with recorded_ops() as calls:
        assert_same_logits(model, reference)
    assert names(calls) == {"moe"}


@pytest.mark.parametrize("experts", [None, "eager"])
def test_other_experts_are_left_to_transformers(checkpoints, monkeypatch, experts):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Without a GPU, transformers dequantizes fp8.
    assert all(each.itemsize > 1 for each in load(checkpoints["qwen3_moe"][0], experts=experts).parameters())


def test_quantized_experts_cannot_be_switched(checkpoints):
    model = load(checkpoints["qwen3_moe"][0])
    model.set_experts_implementation("eager")
    with pytest.raises(NotImplementedError, match="'eager' cannot run experts that gpurt keeps quantized"):
        model(torch.randint(64, SHORT))


def test_the_fp8_experts_of_transformers_cannot_be_switched_to_gpurt(checkpoints):
    model = copy.deepcopy(checkpoints["qwen3_moe"][1])
    transformers.integrations.replace_with_fp8_linear(model, quantization_config=transformers.FineGrainedFP8Config())
    model.set_experts_implementation("gpurt")
    with pytest.raises(NotImplementedError, match="pass it to from_pretrained"):
        model.model.layers[0].mlp.experts(torch.ones(1, 256), torch.zeros(1, 4, dtype=torch.int64), torch.ones(1, 4))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ({"quantization_config": {"quant_method": "unheard-of"}}, "unheard-of"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": files.FP8 | {"activation_scheme": "static"}}, 'activation_scheme="static"'),
        ({"quantization_config": files.FP8 | {"weight_block_size": None}}, "weight_block_size=None"),
        ({"expert_dtype": "fp4"}, 'expert_dtype="fp4"'),
    ],
)
def test_other_quantizations_are_refused_by_name(qwen_copy, changes, name):
    files.change_config(qwen_copy, **changes)
    with pytest.raises(NotImplementedError, match=name):
        load(qwen_copy)


def test_scales_that_do_not_fit_the_block_size_are_named(qwen_copy):
    files.change_config(qwen_copy, quantization_config=files.FP8 | {"weight_block_size": [64, 64]})
    with pytest.raises(ValueError, match=r"q_proj.weight is \[64, 256\], .* its scales cannot be \[1, 2\]"):
        load(qwen_copy)


def test_a_block_that_would_span_the_gate_and_the_up_projection_is_refused(tmp_path):
    files.write(tmp_path, "qwen3_moe", moe_intermediate_size=224)  # Joined, the scales would have the right shape.
    with pytest.raises(NotImplementedError, match="224 rows are not whole blocks of 128"):
        load(tmp_path)


def test_quantizing_while_loading_is_refused(qwen_copy):
    config = json.loads((qwen_copy / "config.json").read_text())
    del config["quantization_config"]
    (qwen_copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(NotImplementedError, match="quantizing to fp8 while loading"):
        load(qwen_copy, quantization_config=transformers.FineGrainedFP8Config())


def test_quantizing_only_the_linear_layers_while_loading_is_left_to_transformers():
    from gpurt.torch.transformers import quantizer

    config, requested = transformers.Qwen3MoeConfig(experts_implementation="gpurt"), {"load_in_4bit": True}
    assert quantizer.taking_over(lambda *given: given)(config, requested, None) == (config, requested, None)


@pytest.mark.parametrize(
    ("key", "dtype", "message"),
    [
        ("model.layers.1.mlp.experts.2.up_proj.weight_scale_inv", None, "lacks its scales, .*2.up_proj"),
        ("model.layers.1.self_attn.o_proj.weight", torch.float8_e5m2, "fp8 in F8_E5M2"),
        ("model.embed_tokens.weight", torch.float8_e4m3fn, "a quantized Embedding"),
    ],
)
def test_a_tensor_that_would_be_misread_is_named(qwen_copy, key, dtype, message):
    tensors = files.read_tensors(qwen_copy)
    tensor = tensors.pop(key)
    files.write_tensors(qwen_copy, tensors | ({key: tensor.to(dtype)} if dtype else {}))
    with pytest.raises((NotImplementedError, ValueError), match=message):
        load(qwen_copy)


def test_the_example_prints_tokens_a_second(qwen_copy, monkeypatch, capsys):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(qwen_copy)
    monkeypatch.setattr(sys, "argv", ["generate.py", str(qwen_copy), "--prompt", "w5 w6", "--tokens", "3"])
    runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert re.match(r"w5 w6( w\d+){3}\n", out)
    assert re.search(r"3 tokens in [\d.]+ s: [\d.]+ tokens a second", out)
