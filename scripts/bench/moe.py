"""Whole mixture-of-experts layers, against transformers' own experts."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact, lattice, torch

import gpurt as rt


def error(x: Any, w_up: Any, w_down: Any, ids: Any, weights: Any, result: Any) -> float:
    errors, columns = [], lattice(x.shape[1])
    for token in (0, len(x) - 1):
        expected = 0
        for expert, weight in zip(ids[token].numpy().tolist(), exact(weights, token), strict=True):
            gate, up = np.split(exact(x, token) @ exact(w_up, expert), 2)
            expected += weight * (gate / (1 + np.exp(-gate)) * up) @ exact(w_down, expert, slice(None), columns)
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


SUITES = {"moe": Suite("moe in bf16", "moe", _forward, [("gpurt", "transformers")], worst_error=1e-2)}
