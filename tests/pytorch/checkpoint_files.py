"""Writes tiny checkpoints in the formats that people download. Neither gpurt nor transformers quantizes them."""

import json

import pytest
from tensors import torch

transformers = pytest.importorskip("transformers", reason="needs transformers, which --full installs")
safetensors = pytest.importorskip("safetensors.torch", reason="needs transformers, which --full installs")

# Every token takes every expert, so that no rounding can change a router's choice.
SMALL = {
    "vocab_size": 64,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
OPTIONS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 32},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "intermediate_size": 192,  # This and the ranks leave partial blocks, as DeepSeek's 576 rows do.
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 64,
        "kv_lora_rank": 144,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 96, "head_dim": 32, "sliding_window": 8},
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_fp8(n, k, scale_type=torch.float32):
    """The codes, their scales in blocks of 128 x 128, and the values that they stand for."""
    codes = (100 * torch.randn(n, k)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (2 ** (2 * torch.rand(-(-n // 128), -(-k // 128)) - 1.5) / 100 / k**0.5).to(scale_type)
    return codes, scales, codes.float() * torch.kron(scales.float(), torch.ones(128, 128))[:n, :k]


def random_mxfp4(*shape):
    """The blocks [..., k/32, 16], their scales, and the values [..., k] that they stand for."""
    codes = torch.randint(16, (*shape[:-1], shape[-1] // 32, 32))
    scales = torch.randint(120, 123, codes.shape[:-1])
    values = E2M1[codes] * 2.0 ** (scales[..., None] - 127)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales.to(torch.uint8), values.flatten(-2)


def write(folder, kind, scale_type=torch.float32, **options):
    """Save a random checkpoint, and return the same model dequantized, in float32 and with eager experts."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | OPTIONS[kind] | options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    tensors = {}
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):  # They start as zeros.
            tensor.normal_(std=0.1)
        if key.endswith("embed_tokens.weight"):  # As in a trained model, one layer does not swamp its input.
            tensor.normal_(std=0.7)
        if kind == "gpt_oss" and key.endswith("_proj"):
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"], values = random_mxfp4(*tensor.mT.shape)
            tensor.copy_(values.mT)
        elif kind != "gpt_oss" and "_proj" in key:
            for name, matrix in _matrices(key, tensor):
                tensors[name], tensors[f"{name}_scale_inv"], values = random_fp8(*matrix.shape, scale_type)
                matrix.copy_(values)
        else:
            tensors[key] = tensor.clone() if key.endswith("correction_bias") else tensor.bfloat16()
            tensor.copy_(tensors[key])
    config.save_pretrained(folder)
    change_config(folder, dtype="bfloat16", quantization_config=MXFP4 if kind == "gpt_oss" else FP8)
    write_tensors(folder, tensors)
    return model


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_tensors(folder, tensors):
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def read_tensors(folder):
    files = folder.glob("*.safetensors")
    return {key: tensor.clone() for path in files for key, tensor in safetensors.load_file(path).items()}


def _matrices(key, tensor):
    """The keys on disk and views of their matrices. Experts are stored one by one, with the gate apart."""
    if tensor.ndim == 2:
        return [(key, tensor)]
    path, name = key.rsplit(".", 1)
    parts = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    return [
        (f"{path}.{index}.{part}.weight", matrix)
        for index, expert in enumerate(tensor)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    ]
