"""The benchmarks of attention in batches and in models run on tiny shapes, and pass their own checks."""

import importlib
import tomllib

import pytest
from support import ROOT

pytestmark = pytest.mark.full

BENCH = ROOT / "scripts" / "bench"
SECTIONS = tomllib.loads((BENCH / "workloads.toml").read_text())
HEADS = {"heads": 4, "kv_heads": 2, "dim": 16}
WAN = {"latent": [1, 16, 2, 4, 4], "num_layers": 1, "num_attention_heads": 1, "ffn_dim": 8, "text_dim": 8}
CASES = [
    ("attention_batches", "packed", "attention-packed", HEADS | {"seq": 9}),
    ("attention_batches", "caches", "attention-caches", HEADS | {"lengths": [32, 3, 20]}),
    ("attention_batches", "odd_lengths", "attention-lengths", HEADS | {"seq": 9}),
    ("generation", "generating", "generate", {"layers": 1, "prompt": [3, 9], "tokens": 2}),
    ("generation", "denoising", "denoise", WAN),
]


@pytest.mark.parametrize(("file", "function", "name", "smaller"), CASES, ids=[each[2] for each in CASES])
def test_each_workload_passes_its_check(torch, monkeypatch, file, function, name, smaller):
    monkeypatch.syspath_prepend(BENCH)
    module = importlib.import_module(file)
    if not (suite := module.SUITES.get(name)):
        pytest.skip("needs transformers and diffusers, which --full installs")
    if file == "generation":
        tiny = {"hidden_size": 32, "num_attention_heads": 4, "num_experts": 8, "moe_intermediate_size": 8}
        monkeypatch.setattr(module, "_QWEN3_30B", module._QWEN3_30B | tiny | {"head_dim": 16, "vocab_size": 64})
    else:
        monkeypatch.setitem(module._BACKENDS, "torch cuDNN", "MATH")
    for workload in SECTIONS[suite.section].values():
        for run, error, _ in getattr(module, function)("cpu", **workload | smaller).values():
            assert error(run()) < suite.worst_error
