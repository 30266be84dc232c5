"""Whole mixture-of-experts layers, against transformers' own experts, and quantized against bfloat16."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact, lattice, torch

import gpurt as rt

E4M3 = "float8_e4m3fn"


def _swiglu(inputs: Any) -> Any:
    gate, up = np.split(inputs, 2)
    return gate / (1 + np.exp(-gate)) * up


def _gpt_oss(inputs: Any) -> Any:
    gate, up = np.minimum(inputs[::2], 7), np.clip(inputs[1::2], -7, 7)
    return gate / (1 + np.exp(-1.702 * gate)) * (up + 1)


def error(x: Any, w_up: Any, w_down: Any, ids: Any, weights: Any, result: Any, activate: Any = _swiglu) -> float:
    errors, columns = [], lattice(x.shape[1])
    for token in (0, len(x) - 1):
        expected = 0
        for expert, weight in zip(ids[token].numpy().tolist(), exact(weights, token), strict=True):
            hidden = activate(exact(x, token) @ exact(w_up, expert))
            expected += weight * hidden @ exact(w_down, expert, slice(None), columns)
        errors.append(distance(exact(rt.asarray(result), token, columns), expected))
    return max(errors)


def in_transformers(implementation: str, w_up: Any, w_down: Any) -> Any:
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    experts, width, hidden = w_down.shape
    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=width, num_experts=experts)
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = modeling_qwen3_moe.Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(torch.from_dlpack(w.mT), False) for w in (w_up, w_down))
    return module


def layer(
    track: Track, tokens: int, choices: int, experts: int, hidden: int, width: int, skew: float
) -> tuple[Any, ...]:
    """Each token draws its experts without replacement, by the ragged workloads' popularity."""
    rng = np.random.default_rng(0)
    scores = skew * rng.normal(size=experts) + rng.gumbel(size=(tokens, experts))
    return (
        track.normal((tokens, hidden), "bfloat16"),
        track.normal((experts, 2 * width, hidden), "bfloat16", hidden**-0.5).mT,
        track.normal((experts, hidden, width), "bfloat16", width**-0.5).mT,
        rt.asarray(np.ascontiguousarray(np.argsort(-scores)[:, :choices]), device=track.device),
        rt.asarray(rng.dirichlet(np.ones(choices), tokens), "bfloat16", track.device),
    )


def _forward(track: Track, **shape: Any) -> dict[str, Contestant]:
    operands = layer(track, **shape)
    runs = {"gpurt": functools.partial(rt.moe, *operands)}
    if torch and importlib.util.find_spec("transformers"):
        x, w_up, w_down, *routing = operands
        stock = in_transformers("grouped_mm", w_up, w_down)
        runs["transformers"] = functools.partial(stock, *map(torch.from_dlpack, (x, *routing)))
    return {name: Contestant(run, functools.partial(error, *operands)) for name, run in runs.items()}


def _in_a_graph(track: Track, call: Callable[[], Any]) -> Callable[[], Any]:
    call()
    with track.stream.capture() as graph:
        result = call()
    return lambda: graph.launch() or result


def _quantized(track: Track, dtype: str, activation: str, **shape: Any) -> dict[str, Contestant]:
    """The bfloat16 layer has the same values, as far as it can hold them."""
    x, *weights, ids, shares = layer(track, **shape)
    narrow = [rt.quantize(each.mT, dtype, block=(1, 128, 128) if dtype == E4M3 else None).mT for each in weights]
    wide, narrow = [each.dequantize("bfloat16") for each in narrow], [each.prepack() for each in narrow]
    moe = functools.partial(rt.moe, expert_ids=ids, weights=shares, activation=activation)
    calls = {"quantized": lambda: moe(x, *narrow), "bf16": lambda: moe(x, *wide)}
    if dtype == E4M3:
        calls["x too"] = lambda: moe(rt.quantize(x, E4M3, block=(1, 128)), *narrow)
    wrong = functools.partial(error, x, *wide, ids, shares, activate=_gpt_oss if activation == "gpt_oss" else _swiglu)
    return {name: Contestant(_in_a_graph(track, call), lambda y: {"error": wrong(y)}) for name, call in calls.items()}


_AGAINST_BF16 = [("quantized", "bf16"), ("x too", "bf16")]

SUITES = {
    "moe": Suite("moe in bf16", "moe", _forward, [("gpurt", "transformers")], worst_error=1e-2),
    # Rounding x and the hidden layer to e4m3 gives an error near 0.05. The table shows each.
    "moe-quantized": Suite("quantized moe in a graph", "quantized_moe", _quantized, _AGAINST_BF16, worst_error=0.08),
}
