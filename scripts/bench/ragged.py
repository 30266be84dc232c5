"""The ragged-dot workloads, and who runs them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import peers
from method import Contestant, Suite, Track, distance, exact, floor_ms, lattice, torch

import gpurt as rt

E4M3 = "float8_e4m3fn"


def group_sizes(groups: int, m: int, skew: float) -> Any:
    popularity = np.exp(skew * np.random.default_rng(0).normal(size=groups))
    return np.random.default_rng(0).multinomial(m, popularity / popularity.sum())


def _some_groups(sizes: Any) -> Iterator[tuple[int, int]]:
    """Up to about 32 groups that have rows, the last included, and their sizes."""
    occupied = np.flatnonzero(sizes)
    return ((int(group), int(sizes[group])) for group in occupied[lattice(len(occupied), 16)])


def forward_error(lhs: Any, rhs: Any, sizes: Any, result: Any, starts: Any = None) -> float:
    """The worst of some groups, each over a lattice that includes its last row and column."""
    out, errors, unpadded = rt.asarray(result), [], np.cumsum(sizes) - sizes
    columns = lattice(out.shape[1])
    for group, size in _some_groups(sizes):
        step = -lattice(size).step
        mine, theirs = (
            slice(at[group] + (size - 1) % step, at[group] + size, step)
            for at in (unpadded, unpadded if starts is None else starts)
        )
        errors.append(distance(exact(out, theirs, columns), exact(lhs, mine) @ exact(rhs, group, slice(None), columns)))
    return float(np.max(errors))


def gradient_error(lhs: Any, rhs: Any, sizes: Any, result: Any) -> float:
    out, errors, ends = rt.asarray(result), [], np.cumsum(sizes)
    rows, columns = map(lattice, out.shape[1:])
    for group, size in _some_groups(sizes):
        span = slice(ends[group] - size, ends[group])
        errors.append(distance(exact(out, group, rows, columns), exact(lhs, rows, span) @ exact(rhs, span, columns)))
    return float(np.max(errors))


def _ours(*operands: Any, impl: str | None, tuned: bool = False) -> Callable[[], Any]:
    plan = rt.plan(rt.ragged_dot, *operands, impl=impl)
    return functools.partial(plan.autotune() if tuned else plan, *operands)


def _bf16(track: Track, groups: int, m: int, k: int, n: int, skew: float) -> tuple[Any, ...]:
    """The weights are stored [groups, n, k], as models store them."""
    sizes = group_sizes(groups, m, skew)
    lhs, rhs = track.normal((m, k), "bfloat16"), track.normal((groups, n, k), "bfloat16").mT
    return lhs, rhs, rt.asarray(sizes, "int32", track.device), sizes


def _forward(track: Track, **shape: Any) -> dict[str, Contestant]:
    *operands, sizes = _bf16(track, **shape)
    runs = {"gpurt": _ours(*operands, impl="fused"), "tuned": _ours(*operands, impl=None, tuned=True)}
    if torch:
        runs |= {"torch": peers.grouped_mm(*operands), "cuBLAS": peers.graph_of_matmuls(*operands[:2], sizes)}
    error = functools.partial(forward_error, *operands[:2], sizes)
    return {name: Contestant(run, error) for name, run in runs.items()} | _deep_gemm(*operands[:2], sizes)


def _deep_gemm(lhs: Any, rhs: Any, sizes: Any) -> dict[str, Contestant]:
    if not peers.has_deep_gemm():
        return {}
    run, starts = peers.deep_gemm(lhs, rhs, sizes)
    return {"DeepGEMM": Contestant(run, functools.partial(forward_error, lhs, rhs, sizes, starts=starts))}


def _portable(track: Track, **shape: Any) -> dict[str, Contestant]:
    *operands, sizes = _bf16(track, **shape)
    runs = {"portable": _ours(*operands, impl="portable")} | ({"torch": peers.grouped_mm(*operands)} if torch else {})
    return {name: Contestant(run, functools.partial(forward_error, *operands[:2], sizes)) for name, run in runs.items()}


def _gradient(track: Track, groups: int, m: int, k: int, n: int, skew: float) -> dict[str, Contestant]:
    """Of weights that are stored [groups, n, k]."""
    sizes = group_sizes(groups, m, skew)
    operands = (
        track.normal((m, n), "bfloat16").T,
        track.normal((m, k), "bfloat16"),
        rt.asarray(sizes, "int32", track.device),
    )
    runs = {"gpurt": _ours(*operands, impl="fused")} | ({"torch": peers.grouped_mm(*operands)} if torch else {})
    return {
        name: Contestant(run, functools.partial(gradient_error, *operands[:2], sizes)) for name, run in runs.items()
    }


def _fp8(track: Track, **shape: Any) -> dict[str, Contestant]:
    x, w, counts, sizes = _bf16(track, **shape)
    blocks = rt.quantize(x, E4M3, block=(1, 128)), rt.quantize(w, E4M3, block=(1, 128, 128))
    rows = rt.quantize(x, E4M3, block=(1, -1)), rt.quantize(w, E4M3, block=(1, -1, 1))
    found = {
        name: Contestant(_ours(*factors, counts, impl="fused"), functools.partial(forward_error, *factors, sizes))
        for name, factors in (("blocks", blocks), ("rows", rows))
    }
    with contextlib.suppress(AttributeError):  # there is no PyTorch, or it is too old
        found["torch rows"] = found["rows"]._replace(run=peers.scaled_grouped_mm(*rows, counts))
    return found | _deep_gemm(*blocks, sizes)


def _fp8_weights(track: Track, **shape: Any) -> dict[str, Contestant]:
    x, w, counts, sizes = _bf16(track, **shape)
    return {
        name: Contestant(_ours(x, weights, counts, impl="fused"), functools.partial(forward_error, x, weights, sizes))
        for name, weights in (("fp8", rt.quantize(w, E4M3, block=(1, 128, 128))), ("bf16", w))
    }


def _floor(times: dict[str, float], groups: int, m: int, k: int, n: int, skew: float) -> dict[str, float]:
    nbytes = 2 * (m * k + m * n + np.count_nonzero(group_sizes(groups, m, skew)) * k * n)
    rivals = [times[name] for name in ("torch", "cuBLAS", "DeepGEMM") if name in times]
    return {"floor": floor_ms(2 * m * k * n, nbytes)} | ({"best peer": min(rivals)} if rivals else {})


_FORWARD_RATIOS = [("gpurt", "torch"), ("gpurt", "best peer"), ("tuned", "best peer"), ("gpurt", "floor")]

SUITES = {
    "ragged": Suite("ragged_dot in bf16", "ragged", _forward, _FORWARD_RATIOS, _floor),
    "ragged-portable": Suite("the portable ragged_dot in bf16", "ragged", _portable, [("portable", "torch")]),
    "ragged-gradient": Suite("the weight gradient in bf16", "ragged", _gradient, [("gpurt", "torch")]),
    "ragged-fp8": Suite("ragged_dot in e4m3fn", "ragged", _fp8, [("blocks", "DeepGEMM"), ("rows", "torch rows")]),
    "ragged-fp8-weights": Suite("bf16 tokens with e4m3fn weights", "ragged", _fp8_weights, [("fp8", "bf16")]),
}
