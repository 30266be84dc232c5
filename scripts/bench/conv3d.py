"""The conv3d workloads, against cuDNN through PyTorch."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact, torch

import gpurt as rt

_TO_NCDHW, _TO_NDHWC = (0, 4, 1, 2, 3), (0, 2, 3, 4, 1)
_MOST_TUNED = 2**31  # elements; on more, cuDNN's search takes minutes


def _error(x: rt.Array, w: rt.Array, stride: list[int], pad: list[int], result: Any) -> float:
    """Over some pixels on the diagonal, the first and last included. ``result`` is indexed NCDHW."""
    out, filters, got, expected = rt.asarray(result).transpose(_TO_NDHWC), exact(w), [], []
    for sample, *pixel in np.linspace(0, np.subtract(out.shape[:4], 1), 24).round().astype(int).tolist():
        first = np.multiply(pixel, stride) - pad
        low, high = np.maximum(first, 0), np.minimum(first + w.shape[1:4], x.shape[1:4])
        window = exact(x, sample, *map(slice, low.tolist(), high.tolist()))
        expected.append(np.tensordot(filters[:, *map(slice, low - first, high - first)], window, 4))
        got.append(exact(out, sample, *pixel))
    return distance(np.array(got), np.array(expected))


def _forward(
    track: Track, n: int, c: int, k: int, dhw: list[int], kernel: list[int], stride: list[int], pad: list[int]
) -> dict[str, Contestant]:
    """With the channels last in memory, and both sides autotuned."""
    x, w = track.normal((n, *dhw, c), "bfloat16"), track.normal((k, *kernel, c), "bfloat16")
    operands, options = [each.transpose(_TO_NCDHW) for each in (x, w)], {"stride": stride, "padding": pad}
    plan = rt.plan(rt.conv3d, *operands, **options, layout="NCDHW")
    runs = {"gpurt": functools.partial(plan.autotune() if x.size < _MOST_TUNED else plan, *operands)}
    if torch:
        torch.backends.cudnn.benchmark = x.size < _MOST_TUNED
        runs["cuDNN"] = functools.partial(torch.conv3d, *map(torch.from_dlpack, operands), **options)
    return {name: Contestant(run, functools.partial(_error, x, w, stride, pad)) for name, run in runs.items()}


SUITES = {"conv3d": Suite("conv3d in bf16", "conv3d", _forward, [("gpurt", "cuDNN")])}
