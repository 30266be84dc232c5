"""The ragged-dot workloads, and who runs them."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact, floor_ms, lattice, torch

import gpurt as rt


def group_sizes(groups: int, m: int, skew: float) -> Any:
    popularity = np.exp(skew * np.random.default_rng(0).normal(size=groups))
    return np.random.default_rng(0).multinomial(m, popularity / popularity.sum())


def forward_error(lhs: Any, rhs: Any, sizes: Any, result: Any) -> float:
    """The worst of any group, over a lattice that includes its last row and column."""
    out, errors = rt.asarray(result), []
    columns = lattice(out.shape[1])
    for group, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        if size:
            rows = slice(end - 1, end - size - 1 if end > size else None, lattice(size).step)
            errors.append(
                distance(exact(out, rows, columns), exact(lhs, rows) @ exact(rhs, group, slice(None), columns))
            )
    return float(np.max(errors))


def _forward(track: Track, groups: int, m: int, k: int, n: int, skew: float) -> dict[str, Contestant]:
    """The weights are stored [groups, n, k], as models store them."""
    sizes = group_sizes(groups, m, skew)
    operands = (
        track.normal((m, k), "bfloat16"),
        track.normal((groups, n, k), "bfloat16").mT,
        rt.asarray(sizes, "int32", track.device),
    )
    runs = {}
    for impl in ("hopper", "portable"):
        with contextlib.suppress(rt.UnsupportedError):
            runs[impl] = functools.partial(rt.plan(rt.ragged_dot, *operands, impl=impl), *operands)
    if torch:
        lhs, rhs, counts = map(torch.from_dlpack, operands)
        runs["torch"] = functools.partial(torch._grouped_mm, lhs, rhs, counts.cumsum(0, dtype=torch.int32))
    error = functools.partial(forward_error, *operands[:2], sizes)
    return {name: Contestant(run, error) for name, run in runs.items()}


def _floor(times: dict[str, float], groups: int, m: int, k: int, n: int, skew: float) -> dict[str, float]:
    return {
        "floor": floor_ms(2 * m * k * n, 2 * (m * k + m * n + np.count_nonzero(group_sizes(groups, m, skew)) * k * n))
    }


SUITES = {
    "ragged": Suite(
        "ragged_dot in bf16",
        "ragged",
        _forward,
        [("hopper", "torch"), ("portable", "torch"), ("hopper", "floor")],
        _floor,
    ),
}
