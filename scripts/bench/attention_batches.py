"""Attention over real batches: packed sequences, paged and uneven caches, and training at odd lengths."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, torch

if torch:
    import gpurt.torch

_WORST = 8e-3  # The weights are rounded too.
_BACKENDS = {"torch cuDNN": "CUDNN_ATTENTION", "FA2": "FLASH_ATTENTION"}


def _normal(device: str, batch: int, heads: int, seq: int, dim: int, by_token: bool = False) -> Any:
    """[batch, heads, seq, dim]. Models keep each token's heads together."""
    if by_token:
        return torch.randn(batch, seq, heads, dim, device=device, dtype=torch.bfloat16).transpose(1, 2)
    return torch.randn(batch, heads, seq, dim, device=device, dtype=torch.bfloat16)


def _sdpa(name: str, *operands: Any, **options: Any) -> Any:
    choices = torch.nn.attention
    with choices.sdpa_kernel(getattr(choices.SDPBackend, _BACKENDS[name])):
        return torch.nn.functional.scaled_dot_product_attention(*operands, **options, enable_gqa=True)


def _exact(q: Any, k: Any, v: Any, causal: bool) -> Any:
    """One head of one sequence, in float32."""
    scores = q.float() @ k.float().T * q.shape[1] ** -0.5
    return (scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf) if causal else scores).softmax(
        1
    ) @ v.float()


def _distance(got: Any, expected: Any) -> float:
    return float((got.detach().float() - expected).norm() / expected.norm())


def _causal(forwards: dict[str, Callable[..., Any]], operands: Sequence[Any], backward: bool) -> dict[str, Contestant]:
    """Each forward pass, or only its backward pass. The check is of the last sequence's last head."""
    dout = torch.randn_like(operands[0])
    last = [each[-1, -1].float().requires_grad_() for each in operands]
    expected = _exact(*last, causal=True)
    expected = torch.autograd.grad(expected, last[0], dout[-1, -1].float())[0] if backward else expected.detach()

    def contestant(forward: Callable[..., Any]) -> Contestant:
        if not backward:
            return Contestant(functools.partial(forward, *operands), lambda out: _distance(out[-1, -1], expected))
        leaves = [each.detach().requires_grad_() for each in operands]
        run = functools.partial(torch.autograd.grad, forward(*leaves), leaves, dout, retain_graph=True)
        return Contestant(run, lambda gradients: _distance(gradients[0][-1, -1], expected))

    return {name: contestant(forward) for name, forward in forwards.items()}


def packed(device: str, batch: int, heads: int, kv_heads: int, seq: int, dim: int, backward: bool) -> Any:
    """The packed row is a view of the dense batch."""
    totals = torch.arange(batch + 1, device=device, dtype=torch.int32) * seq

    def ours(*operands: Any) -> Any:
        rows = (each.transpose(1, 2).view(1, batch * seq, -1, dim).transpose(1, 2) for each in operands)
        out = gpurt.torch.attention(*rows, causal=True, cu_seqlens=(totals, totals))
        return out.transpose(1, 2).view(batch, seq, heads, dim).transpose(1, 2)

    operands = [_normal(device, batch, each, seq, dim, by_token=True) for each in (heads, kv_heads, kv_heads)]
    forwards = {"gpurt": ours, "torch cuDNN": functools.partial(_sdpa, "torch cuDNN", is_causal=True)}
    return _causal(forwards, operands, backward)


def odd_lengths(device: str, batch: int, heads: int, kv_heads: int, seq: int, dim: int, by_token: bool) -> Any:
    """A layer's first four shapes get exact plans, so other lengths use those up first."""

    def make(length: int) -> list[Any]:
        return [_normal(device, batch, each, length, dim, by_token) for each in (heads, kv_heads, kv_heads)]

    for length in range(301, 305):
        out = gpurt.torch.attention(*(each.requires_grad_() for each in make(length)), causal=True)
        out.backward(out.detach())
    operands = make(seq)
    forwards = {"gpurt": functools.partial(gpurt.torch.attention, causal=True)}
    forwards |= {name: functools.partial(_sdpa, name, is_causal=True) for name in _BACKENDS}
    return _causal(forwards, operands, backward=True)


def caches(
    device: str, lengths: list[int], heads: int, kv_heads: int, dim: int, page: int = 0, by_token: bool = False
) -> Any:
    """PyTorch reads as many keys as gpurt does, but from a dense cache in which all the lengths are equal."""
    batch, longest, mean = len(lengths), max(lengths), sum(lengths) // len(lengths)
    q, counts = _normal(device, batch, heads, 1, dim), torch.tensor(lengths, device=device, dtype=torch.int32)
    dense = [_normal(device, batch, kv_heads, longest, dim) for _ in range(2)]
    cache, table = dense, None
    if page:
        order = torch.tensor(np.random.default_rng(0).permutation(batch * longest // page), device=device)
        table = order.argsort().view(batch, -1).int()
        pages = (each.unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1)[order] for each in dense)
        cache = [each.transpose(1, 2).contiguous().transpose(1, 2) if by_token else each.contiguous() for each in pages]
    even = [each[:, :, :mean].contiguous() for each in dense]

    def error(counted: Sequence[int], out: Any) -> float:
        rows = [_exact(q[at, -1], *(each[at, -1, :n] for each in dense), causal=False) for at, n in enumerate(counted)]
        return _distance(out[:, -1], torch.stack(rows))

    ours = functools.partial(gpurt.torch.attention, q, *cache, lengths=(None, counts), page_table=table)
    theirs = functools.partial(_sdpa, "torch cuDNN", q, *even)
    return {
        "gpurt": Contestant(ours, functools.partial(error, lengths)),
        "torch cuDNN": Contestant(theirs, functools.partial(error, [mean] * batch)),
    }


def _suite(title: str, section: str, contestants: Callable[..., Any], peers: Sequence[str] = ("torch cuDNN",)) -> Suite:
    def on_track(track: Track, **workload: Any) -> dict[str, Contestant]:
        torch.manual_seed(0)
        found: dict[str, Contestant] = contestants(f"cuda:{track.device.index}", **workload)
        return found

    return Suite(title, section, on_track, [("gpurt", peer) for peer in peers], worst_error=_WORST)


SUITES = {}
if torch:
    SUITES = {
        "attention-packed": _suite("packed sequences against a dense batch", "packed", packed),
        "attention-caches": _suite("one query, against an even, dense cache", "caches", caches),
        "attention-lengths": _suite("the backward pass at odd lengths", "odd_lengths", odd_lengths, list(_BACKENDS)),
    }
