"""The top-k workloads, and who runs them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact, floor_ms, lattice, torch

import gpurt as rt


def _contestants(track: Track, rows: int, cols: int, k: int) -> dict[str, Contestant]:
    x, some = track.normal((rows, cols), "float32"), lattice(rows, 4)
    sample = exact(x, some)
    expected = np.sort(sample)[:, ::-1][:, :k]

    def error(result: Any) -> float:
        """Indices are judged by what they point at, since PyTorch breaks ties in no fixed way."""
        values, indices = (exact(rt.asarray(each), some) for each in result)
        return distance(values, expected) + distance(np.take_along_axis(sample, indices.astype(int), 1), expected)

    found = {"gpurt": Contestant(functools.partial(rt.top_k, x, k), error)}
    if torch:
        found["torch"] = Contestant(functools.partial(torch.topk, torch.from_dlpack(x), k), error)
    return found


def _floor(times: dict[str, float], rows: int, cols: int, k: int) -> dict[str, float]:
    return {"floor": floor_ms(0, rows * (4 * cols + 12 * k))}


SUITES = {"top-k": Suite("top_k in float32", "top_k", _contestants, [("gpurt", "torch")], _floor, worst_error=1e-12)}
