"""Attention inside whole models: transformers' ``generate``, and a denoising step of a diffusers transformer."""

from __future__ import annotations

import copy
import functools
import importlib.util
import itertools
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, torch

if torch:
    import gpurt.torch

_ROUNDS = 6
_QWEN3_30B = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 151936}


def _distance(expected: Any, got: Any) -> float:
    return float((got.float() - expected.float()).norm() / expected.float().norm())


@functools.lru_cache(maxsize=1)
def _qwen3(device: str, layers: int) -> dict[str, Any]:
    """Two models with the same weights and gpurt's experts, so that only their attention differs."""
    import transformers

    gpurt.torch.register_transformers()
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**_QWEN3_30B, num_hidden_layers=layers, norm_topk_prob=True)
    options = {"dtype": torch.bfloat16, "experts_implementation": "gpurt", "attn_implementation": "sdpa"}
    with torch.device(device):
        theirs = transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    ours = copy.deepcopy(theirs, {id(each): each for each in theirs.parameters()})
    ours.set_attn_implementation("gpurt")
    return {"gpurt": ours, "sdpa": theirs}


def generating(device: str, layers: int, batch: int, prompt: list[int], tokens: int, **options: Any) -> Any:
    """Each call has prompts of new lengths, padded on the left, and both contestants get the same ones in turn."""
    models, rng = _qwen3(device, layers), np.random.default_rng(batch)
    options |= {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0, "disable_compile": True}

    def prompts() -> dict[str, Any]:
        lengths = torch.tensor(rng.integers(*prompt, batch), device=device)
        mask = torch.arange(int(lengths.max()), device=device).flip(0) < lengths[:, None]
        ids = torch.randint(1, _QWEN3_30B["vocab_size"], mask.shape, device=device)
        return {"input_ids": ids * mask, "attention_mask": mask.long()}

    def first_logits(model: Any) -> Any:
        more = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**inputs[0], **options | more).logits[0]

    def contestant(model: Any) -> Contestant:
        coming = itertools.cycle(inputs)
        return Contestant(
            lambda: model.generate(**next(coming), **options), lambda _: _distance(expected, first_logits(model))
        )

    inputs = [prompts() for _ in range(8 * _ROUNDS)]
    expected = first_logits(models["sdpa"])
    found = {name: contestant(model) for name, model in models.items()}
    # sdpa prefers cuDNN on Hopper, which plans again at every length.
    kinds, unplanned = torch.nn.attention.SDPBackend, contestant(models["sdpa"])

    def without_cudnn() -> Any:
        with torch.nn.attention.sdpa_kernel([kinds.FLASH_ATTENTION, kinds.EFFICIENT_ATTENTION, kinds.MATH]):
            return unplanned.run()

    return found | {"sdpa, no cuDNN": unplanned._replace(run=without_cudnn)}


def denoising(device: str, latent: list[int], **options: Any) -> dict[str, Contestant]:
    import diffusers

    torch.manual_seed(0)
    with torch.device(device):
        theirs = diffusers.WanTransformer3DModel(**options)
        torch.nn.Module.to(theirs.eval(), torch.bfloat16)  # diffusers' own method warns of every cast.
        x, text = (torch.randn(shape).bfloat16() for shape in (latent, (latent[0], 512, theirs.config.text_dim)))
        timestep = torch.full(latent[:1], 500)
    gpurt.torch.accelerate(ours := copy.deepcopy(theirs))

    @torch.no_grad()
    def step(model: Any) -> Any:
        return model(x, timestep, text, return_dict=False)[0]

    def on_flash() -> Any:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return step(theirs)

    runs = {"gpurt": functools.partial(step, ours), "PyTorch": functools.partial(step, theirs), "FA2": on_flash}
    error = functools.partial(_distance, step(theirs))
    return {name: Contestant(run, error) for name, run in runs.items()}


def _suite(title: str, section: str, contestants: Any, peers: list[str], **options: Any) -> Suite:
    def on_track(track: Track, **workload: Any) -> dict[str, Contestant]:
        found: dict[str, Contestant] = contestants(f"cuda:{track.device.index}", **workload)
        return found

    return Suite(title, section, on_track, [("gpurt", peer) for peer in peers], clock="wall", rounds=_ROUNDS, **options)


SUITES = {}
if torch and importlib.util.find_spec("transformers"):
    # Rounding sends a few tokens to other experts, so the limit only stops nonsense.
    SUITES["generate"] = _suite("generate", "generate", generating, ["sdpa", "sdpa, no cuDNN"], worst_error=0.5)
if torch and importlib.util.find_spec("diffusers"):
    SUITES["denoise"] = _suite("a denoising step", "denoising", denoising, ["PyTorch", "FA2"], worst_error=0.05)
