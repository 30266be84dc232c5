"""Whole mixture-of-experts layers, against transformers' experts and vLLM's kernels, and quantized against bfloat16."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import moe_peers
import numpy as np
from method import Contestant, Suite, Track, copy_bandwidth, distance, exact, torch

import gpurt as rt

E4M3 = "float8_e4m3fn"


def _swiglu(inputs: Any) -> Any:
    gate, up = np.split(inputs, 2)
    return gate / (1 + np.exp(-gate)) * up


def _gpt_oss(inputs: Any) -> Any:
    gate, up = np.minimum(inputs[::2], 7), np.clip(inputs[1::2], -7, 7)
    return gate / (1 + np.exp(-1.702 * gate)) * (up + 1)


_GATES = {"swiglu": _swiglu, "gpt_oss": _gpt_oss}


def _times(row: Any, matrices: rt.Array, expert: int) -> Any:
    """A row times one expert's matrix, in float64. The host takes seconds for a large one, so PyTorch is preferred."""
    if not torch:
        return row @ exact(matrices, expert)
    matrix = torch.from_dlpack(matrices)[expert].double()
    return (matrix.new_tensor(row) @ matrix).cpu().numpy()


def error(x: Any, w_up: Any, w_down: Any, ids: Any, weights: Any, result: Any, activation: str = "swiglu") -> float:
    errors = []
    for token in {0, len(x) - 1}:
        expected = 0
        for expert, weight in zip(ids[token].numpy().tolist(), exact(weights, token), strict=True):
            hidden = _GATES[activation](_times(exact(x, token), w_up, expert))
            expected += weight * _times(hidden, w_down, expert)
        errors.append(distance(exact(rt.asarray(result), token), expected))
    return float(np.max(errors))


def in_transformers(implementation: str, w_up: Any, w_down: Any) -> Any:
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    experts, width, hidden = w_down.shape
    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=width, num_experts=experts)
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = modeling_qwen3_moe.Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(torch.from_dlpack(w.mT), False) for w in (w_up, w_down))
    return module


def _routing(tokens: int, choices: int, experts: int, skew: float) -> tuple[Any, Any]:
    """The ids and weights. Each token draws its experts without replacement, by the ragged workloads' popularity."""
    rng = np.random.default_rng(0)
    scores = skew * rng.normal(size=experts) + rng.gumbel(size=(tokens, experts))
    return np.ascontiguousarray(np.argsort(-scores)[:, :choices]), rng.dirichlet(np.ones(choices), tokens)


def layer(
    track: Track, tokens: int, choices: int, experts: int, hidden: int, width: int, skew: float
) -> tuple[Any, ...]:
    """Random operands for ``rt.moe``."""
    ids, weights = _routing(tokens, choices, experts, skew)
    return (
        track.normal((tokens, hidden), "bfloat16"),
        track.normal((experts, 2 * width, hidden), "bfloat16", hidden**-0.5).mT,
        track.normal((experts, hidden, width), "bfloat16", width**-0.5).mT,
        rt.asarray(ids, device=track.device),
        rt.asarray(weights, "bfloat16", track.device),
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


def _graphs(track: Track, activation: str, **shape: Any) -> dict[str, Contestant]:
    operands = layer(track, **shape)
    runs = {"gpurt": _in_a_graph(track, functools.partial(rt.moe, *operands, activation=activation))}
    runs |= {name: peer(*operands, activation) for name, peer in moe_peers.installed("bfloat16").items()}
    wrong = functools.partial(error, *operands, activation=activation)
    return {name: Contestant(run, wrong) for name, run in runs.items()}


def _quantized(track: Track, dtype: str, activation: str, **shape: Any) -> dict[str, Contestant]:
    """The bfloat16 layer has the same values, as far as it can hold them."""
    x, *weights, ids, shares = layer(track, **shape)
    stored = [rt.quantize(each.mT, dtype, block=(1, 128, 128) if dtype == E4M3 else None).mT for each in weights]
    wide, narrow = [each.dequantize("bfloat16") for each in stored], [each.prepack() for each in stored]
    moe = functools.partial(rt.moe, expert_ids=ids, weights=shares, activation=activation)
    calls = {"quantized": lambda: moe(x, *narrow), "bf16": lambda: moe(x, *wide)}
    if dtype == E4M3:
        calls["x too"] = lambda: moe(rt.quantize(x, E4M3, block=(1, 128)), *narrow)
    wrong = functools.partial(error, x, *wide, ids, shares, activation=activation)
    ours = {name: Contestant(_in_a_graph(track, call), lambda y: {"error": wrong(y)}) for name, call in calls.items()}
    peers = {name: peer(x, *stored, ids, shares, activation) for name, peer in moe_peers.installed(dtype).items()}
    return ours | {name: Contestant(run, wrong) for name, run in peers.items()}


def _best_peer(times: dict[str, float], **shape: Any) -> dict[str, float]:
    rivals = [times[name] for name in ("vLLM", "Marlin", "triton_kernels") if name in times]
    return {"best peer": min(rivals)} if rivals else {}


def _floor(times: dict[str, float], hidden: int, width: int, activation: str, **routing: Any) -> dict[str, float]:
    """The floor is the time to read each chosen expert's three bfloat16 matrices once."""
    chosen = len(np.unique(_routing(**routing)[0]))
    return _best_peer(times) | {"floor": 1e3 * chosen * 3 * hidden * width * 2 / copy_bandwidth()}


_GRAPH_RATIOS = [
    *(("gpurt", peer) for peer in ("vLLM", "triton_kernels", "best peer")),
    *((name, "floor") for name in ("gpurt", "vLLM", "triton_kernels")),
]
_QUANTIZED_RATIOS = [
    ("quantized", "bf16"),
    ("x too", "bf16"),
    *(("quantized", peer) for peer in ("Marlin", "triton_kernels", "best peer")),
]
_GRAPH_TITLE = "moe in bf16 in a graph, with the floor at a copy's measured bandwidth"

SUITES = {
    "moe": Suite("moe in bf16", "moe", _forward, [("gpurt", "transformers")], worst_error=1e-2),
    "moe-graph": Suite(_GRAPH_TITLE, "graph_moe", _graphs, _GRAPH_RATIOS, _floor, worst_error=1e-2),
    # Rounding x and the hidden layer to e4m3 gives an error near 0.05. The table shows each of gpurt's errors.
    "moe-quantized": Suite(
        "quantized moe in a graph", "quantized_moe", _quantized, _QUANTIZED_RATIOS, _best_peer, worst_error=0.08
    ),
}
