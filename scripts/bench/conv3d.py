"""The conv3d workloads, against cuDNN through PyTorch."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact, torch

import gpurt as rt

_TO_NCDHW, _TO_NDHWC = (0, 4, 1, 2, 3), (0, 2, 3, 4, 1)
_MOST_TUNED = 2**31  # elements; on more, cuDNN's search takes minutes


def _error(x: rt.Array, w: rt.Array, result: Any, stride: list[int], pad: list[int]) -> float:
    """Over some pixels on the diagonal, the first and last included. ``result`` is indexed NCDHW."""
    out, filters, got, expected = rt.asarray(result).transpose(_TO_NDHWC), exact(w), [], []
    for sample, *pixel in np.linspace(0, np.subtract(out.shape[:4], 1), 24).round().astype(int).tolist():
        first = np.multiply(pixel, stride) - pad
        low, high = np.maximum(first, 0), np.minimum(first + w.shape[1:4], x.shape[1:4])
        window = exact(x, sample, *map(slice, low.tolist(), high.tolist()))
        expected.append(np.tensordot(filters[:, *map(slice, low - first, high - first)], window, 4))
        got.append(exact(out, sample, *pixel))
    return distance(np.array(got), np.array(expected))


class _Layer:
    """A workload's operands, indexed NCDHW, with the channels last in memory unless they are ``first``."""

    def __init__(self, track: Track, first: bool, n: int, c: int, k: int, dhw: Any, kernel: Any, **steps: Any) -> None:
        def normal(outer: int, channels: int, sizes: list[int]) -> rt.Array:
            if first:
                return track.normal((outer, channels, *sizes), "bfloat16")
            return track.normal((outer, *sizes, channels), "bfloat16").transpose(_TO_NCDHW)

        self.x, self.w = normal(n, c, dhw), normal(k, c, kernel)
        self.options, self._tunes = {"stride": steps["stride"], "padding": steps["pad"]}, self.x.size < _MOST_TUNED
        self.error = functools.partial(_error, *(each.transpose(_TO_NDHWC) for each in (self.x, self.w)), **steps)

    def ours(self, impl: str | None, tuned: bool) -> Contestant:
        plan = rt.plan(rt.conv3d, self.x, self.w, **self.options, layout="NCDHW", impl=impl)
        return Contestant(
            functools.partial(plan.autotune() if tuned and self._tunes else plan, self.x, self.w), self.error
        )

    def cudnn(self) -> dict[str, Contestant]:
        if not torch:
            return {}
        torch.backends.cudnn.benchmark = self._tunes
        x, w = map(torch.from_dlpack, (self.x, self.w))
        if x.shape[2] > 1:
            return {"cuDNN": Contestant(functools.partial(torch.conv3d, x, w, **self.options), self.error)}
        in_plane = {name: values[1:] for name, values in self.options.items()}
        return {"cuDNN": Contestant(lambda: torch.conv2d(x[:, :, 0], w[:, :, 0], **in_plane)[:, :, None], self.error)}


def _forward(track: Track, first: bool = False, **shape: Any) -> dict[str, Contestant]:
    layer = _Layer(track, first, **shape)
    best = "hopper" if track.device.info.arch == "sm_90a" else "portable"  # by name, so that it has a plan of its own
    return {"gpurt": layer.ours(None, tuned=False), "tuned": layer.ours(best, tuned=True)} | layer.cudnn()


def _portable(track: Track, **shape: Any) -> dict[str, Contestant]:
    layer = _Layer(track, False, **shape)
    return {"portable": layer.ours("portable", tuned=True)} | layer.cudnn()


def _sustained(track: Track, part: int, **shape: Any) -> dict[str, Contestant]:
    """One large batch, against as much work in small ones back to back."""
    whole = _Layer(track, False, **shape).ours(None, tuned=False)
    small = _Layer(track, False, **shape | {"n": part}).ours(None, tuned=False)

    def in_parts() -> Any:
        for _ in range(shape["n"] // part - 1):
            small.run()
        return small.run()

    return {"whole": whole, "parts": small._replace(run=in_parts)}


_RATIOS = [("gpurt", "cuDNN"), ("tuned", "cuDNN")]
SUITES = {
    "conv3d": Suite("conv3d in bf16", "conv3d", _forward, _RATIOS),
    "conv3d-ncdhw": Suite("conv3d with the channels first", "conv3d", functools.partial(_forward, first=True), _RATIOS),
    "conv3d-portable": Suite("the portable conv3d", "conv3d", _portable, [("portable", "cuDNN")]),
    "conv3d-sustained": Suite("a large batch", "conv3d_in_parts", _sustained, [("whole", "parts")]),
    "conv2d": Suite("conv3d of depth 1, against conv2d", "conv2d", _forward, _RATIOS),
}
