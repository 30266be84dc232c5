"""The ragged-dot workloads, and who runs them."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
from method import Track, floor_ms

import gpurt as rt

Contestant = Callable[[], Any]  # returns its result, for checking

OURS = ("hopper", "portable")
_SAMPLES = 24  # rows and columns checked in every group


class Workload:
    """bf16 operands, with the weights stored [groups, n, k] as models store them."""

    def __init__(self, track: Track, groups: int, m: int, k: int, n: int, skew: float) -> None:
        popularity = np.exp(skew * np.random.default_rng(0).normal(size=groups))
        self.sizes = np.random.default_rng(0).multinomial(m, popularity / popularity.sum())
        self.device_sizes = rt.asarray(self.sizes, "int32", track.device)
        self.lhs, self.rhs = track.normal((m, k), "bfloat16"), track.normal((groups, n, k), "bfloat16").mT
        self.floor_ms = floor_ms(2 * m * k * n, 2 * (m * k + m * n + np.count_nonzero(self.sizes) * k * n))

    def contestants(self) -> dict[str, Contestant]:
        found = {}
        for impl in OURS:
            try:
                plan = rt.plan(rt.ragged_dot, self.lhs, self.rhs, self.device_sizes, impl=impl)
            except rt.UnsupportedError:
                continue
            found[impl] = lambda plan=plan: plan(self.lhs, self.rhs, self.device_sizes)
        if importlib.util.find_spec("torch"):
            found["torch"] = self._torch()
        return found

    def _torch(self) -> Contestant:
        import torch

        lhs, rhs = torch.from_dlpack(self.lhs), torch.from_dlpack(self.rhs)
        ends = torch.from_dlpack(self.device_sizes).cumsum(0, dtype=torch.int32)
        return lambda: torch._grouped_mm(lhs, rhs, ends)

    def error(self, result: Any) -> float:
        """The worst of any group, over a lattice that includes its last row and column, against float64."""
        out, worst = rt.asarray(result), 0.0
        columns = slice(None, None, -max(1, out.shape[1] // _SAMPLES))
        for group, (size, end) in enumerate(zip(self.sizes, np.cumsum(self.sizes), strict=True)):
            if size:
                rows = slice(None, None, -max(1, size // _SAMPLES))
                lhs, got = (array[end - size : end][rows] for array in (self.lhs, out))
                expected = np.asarray(lhs, np.float64) @ np.asarray(self.rhs[group, :, columns], np.float64)
                error = np.linalg.norm(np.asarray(got[:, columns], np.float64) - expected) / np.linalg.norm(expected)
                worst = np.maximum(worst, error)
        return float(worst)
