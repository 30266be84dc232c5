"""The attention workloads, against PyTorch's cuDNN, FlashAttention-2 and default paths."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact, lattice, torch

import gpurt as rt

_PEERS = {"torch cuDNN": "CUDNN_ATTENTION", "FA2": "FLASH_ATTENTION"}


class _Layer:
    def __init__(
        self, track: Track, batch: int, heads: int, kv_heads: int, seq: int, dim: int, causal: bool, queries: int = 0
    ) -> None:
        self.q, self.dout = (track.normal((batch, heads, queries or seq, dim), "bfloat16") for _ in range(2))
        self.k, self.v = (track.normal((batch, kv_heads, seq, dim), "bfloat16") for _ in range(2))
        self.causal, self._rows = causal, lattice(queries or seq)

    def error(self, backward: bool, result: Any) -> float:
        """Of the result or of dq, for some queries of the last head."""
        q, dout = (exact(each, -1, -1, self._rows) for each in (self.q, self.dout))
        k, v, scale = exact(self.k, -1, -1), exact(self.v, -1, -1), q.shape[1] ** -0.5
        hidden = self.causal & (np.arange(len(k)) > np.arange(self.q.shape[2])[self._rows, None])
        weights = np.where(hidden, 0, np.exp(scale * q @ k.T))
        weights /= weights.sum(1, keepdims=True)
        slopes = weights * (dout @ v.T - (dout * (weights @ v)).sum(1, keepdims=True))
        got = exact(
            rt.asarray(result[0] if backward else result.detach() if hasattr(result, "detach") else result),
            -1,
            -1,
            self._rows,
        )
        return distance(got, scale * slopes @ k if backward else weights @ v)

    def ours(self, impl: str | None, backward: bool) -> Callable[[], Any]:
        inputs, options = (self.q, self.k, self.v), {"causal": self.causal, "impl": impl}
        if not backward:
            return functools.partial(rt.attention, *inputs, **options)
        forward = rt.attention(*inputs, **options, return_stats=True)
        return functools.partial(rt.attention_backward, self.dout, *inputs, *forward, **options)

    def theirs(self, backend: str | None, backward: bool) -> Callable[[], Any]:
        inputs = [torch.from_dlpack(each).requires_grad_(backward) for each in (self.q, self.k, self.v)]
        choices = torch.nn.attention

        def forward() -> Any:
            with choices.sdpa_kernel(getattr(choices.SDPBackend, backend)) if backend else contextlib.nullcontext():
                return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=self.causal, enable_gqa=True)

        if not backward:
            return forward
        return functools.partial(
            torch.autograd.grad, forward(), inputs, torch.from_dlpack(self.dout), retain_graph=True
        )


def _long(track: Track, backward: bool, **shape: Any) -> dict[str, Contestant]:
    layer, ours = _Layer(track, **shape), ["cudnn"] * (track.device.backend == "cuda") + ["portable"]
    if not backward and track.device.info.arch.startswith("sm_90"):
        ours.insert(0, "hopper")
    runs = {impl: layer.ours(impl, backward) for impl in ours}
    runs |= {name: layer.theirs(backend, backward) for name, backend in _PEERS.items() if torch}
    return {name: Contestant(run, functools.partial(layer.error, backward)) for name, run in runs.items()}


def _decoding(track: Track, **shape: Any) -> dict[str, Contestant]:
    layer = _Layer(track, **shape)
    runs = {"gpurt": layer.ours(None, False)} | ({"torch": layer.theirs(None, False)} if torch else {})
    return {name: Contestant(run, functools.partial(layer.error, False)) for name, run in runs.items()}


_RATIOS = [("hopper", "torch cuDNN"), ("cudnn", "torch cuDNN"), ("portable", "FA2")]
_WORST = 8e-3  # the weights are rounded too
SUITES = {
    "attention": Suite("attention", "attention", functools.partial(_long, backward=False), _RATIOS, worst_error=_WORST),
    "attention-backward": Suite(
        "attention's backward pass", "attention", functools.partial(_long, backward=True), _RATIOS, worst_error=_WORST
    ),
    "attention-decode": Suite("one query", "decoding", _decoding, [("gpurt", "torch")], worst_error=_WORST),
}
