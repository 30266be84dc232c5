"""The conv3d workloads, against cuDNN through PyTorch."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import numpy as np
from method import Contestant, Suite, Track, distance, exact, lattice, torch

import gpurt as rt
from gpurt.ops import conv3d as ops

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


def _choices(track: Track) -> dict[str, str | None]:
    """The one to tune goes by name, so that it has a plan of its own."""
    return {"gpurt": None, "tuned": "hopper" if track.device.info.arch == "sm_90a" else "portable"} | _on_cudnn(track)


def _on_cudnn(track: Track) -> dict[str, str | None]:
    """The column "cudnn" is gpurt's call of the library, and "cuDNN" is PyTorch's. Both are tuned."""
    return {"cudnn": "cudnn"} if track.device.backend == "cuda" else {}


def _forward(track: Track, first: bool = False, **shape: Any) -> dict[str, Contestant]:
    layer = _Layer(track, first, **shape)
    return {name: layer.ours(impl, tuned=bool(impl)) for name, impl in _choices(track).items()} | layer.cudnn()


def _sustained(track: Track, part: int, **shape: Any) -> dict[str, Contestant]:
    """One large batch, against as much work in small ones back to back. Neither allocates its result."""
    whole, small = (_Layer(track, False, **shape | {"n": n}).ours(None, tuned=False) for n in (shape["n"], part))
    whole, small = (each._replace(run=functools.partial(each.run, out=each.run())) for each in (whole, small))

    def in_parts() -> Any:
        for _ in range(shape["n"] // part - 1):
            small.run()
        return small.run()

    return {"whole": whole, "parts": small._replace(run=in_parts)}


def _gradient(track: Track, of_weights: bool, **shape: Any) -> dict[str, Contestant]:
    layer = _Layer(track, False, **shape)
    x, w, options = layer.x, layer.w, layer.options | {"layout": "NCDHW"}
    y = rt.conv3d(x, w, **options)
    dy = track.normal(y.transpose(_TO_NDHWC).shape, "bfloat16").transpose(_TO_NCDHW)
    op, operands, like = (
        (rt.conv3d_backward_weight, (x, dy), w) if of_weights else (rt.conv3d_backward_data, (dy, w), x)
    )
    plans = {name: rt.plan(op, *operands, like.shape, **options, impl=impl) for name, impl in _choices(track).items()}
    for name in plans.keys() - {"gpurt"}:
        plans[name].autotune()
    runs = {name: functools.partial(plan, *operands) for name, plan in plans.items()}
    if torch:
        torch.backends.cudnn.benchmark = True
        tensors, wanted = map(torch.from_dlpack, (dy, x, w)), [not of_weights, of_weights, False]
        arguments = *tensors, None, shape["stride"], shape["pad"], [1] * 3, False, [0] * 3, 1, wanted
        runs["cuDNN"] = lambda: torch.ops.aten.convolution_backward(*arguments)[of_weights]

    # Each channel's gradient depends on no other channel, so `naive` need only compute the last.
    last, part = np.s_[:, -1:], (w[-1:] if of_weights else x[-1:])[:, -1:].shape
    expected = op(*((x[last], dy[last]) if of_weights else (dy[-1:], w[last])), part, **options, impl="naive")

    def error(result: Any) -> float:
        return distance(exact(rt.asarray(result)[-1:, -1:].astype("float32")), exact(expected))

    return {name: Contestant(run, error) for name, run in runs.items()}


def _passes(x: rt.Array, w: rt.Array, dy: rt.Array) -> dict[str, tuple[Any, ...]]:
    """By its result's name, each op's declaration, its function and its arguments."""
    return {
        "y": (ops.CONV3D, rt.conv3d, x, w),
        "dx": (ops.CONV3D_BACKWARD_DATA, rt.conv3d_backward_data, dy, w, x.shape),
        "dw": (ops.CONV3D_BACKWARD_WEIGHT, rt.conv3d_backward_weight, x, dy, w.shape),
    }


def _shapes(n: int, c: int, k: int, dhw: Any, kernel: Any, stride: Any, pad: Any) -> list[tuple[int, ...]]:
    """Those of x, w and y, with the channels last."""
    outputs = (np.add(dhw, np.multiply(pad, 2)) - kernel) // stride + 1
    return [(n, *dhw, c), (k, *kernel, c), (n, *outputs.tolist(), k)]


def _without_hopper(track: Track, **shape: Any) -> dict[str, Contestant]:
    """Both are untuned. Their kernels are independent, so each is checked against the other."""
    names = "portable", *(_on_cudnn(track) or ["naive"])
    operands, contestants = [track.normal(each, "bfloat16") for each in _shapes(**shape)], {}

    def sample(result: rt.Array) -> Any:
        return exact(result, -1, *(lattice(size, 8) for size in result.shape[1:]))

    for result, (_, function, *arguments) in _passes(*operands).items():
        run = functools.partial(function, *arguments, stride=shape["stride"], padding=shape["pad"])
        for impl, other in (names, names[::-1]):
            error = functools.partial(lambda expected, got: distance(sample(got), expected), sample(run(impl=other)))
            contestants[f"{result} {impl}"] = Contestant(functools.partial(run, impl=impl), error)
    return {name: each for name, each in contestants.items() if not name.endswith("naive")}


def _shares(times: dict[str, float], **shape: Any) -> dict[str, float]:
    """The speed of the implementation that is the default where hopper cannot serve, as a share of the faster one's."""
    operands, shares = [rt.empty(each, "bfloat16") for each in _shapes(**shape)], {}
    for result, (op, function, *arguments) in _passes(*operands).items():
        with mock.patch.object(op, "automatic", tuple(name for name in op.automatic if name != "hopper")):
            op.plan.cache_clear()
            default = rt.plan(function, *arguments, stride=shape["stride"], padding=shape["pad"]).impl
        op.plan.cache_clear()
        fastest = min(ms for name, ms in times.items() if name.startswith(f"{result} "))
        shares[f"{result} default share"] = fastest / times[f"{result} {default}"]
    return shares


_RATIOS = [("gpurt", "cuDNN"), ("tuned", "cuDNN"), ("cudnn", "cuDNN")]
SUITES = {
    "conv3d": Suite("conv3d in bf16", "conv3d", _forward, _RATIOS),
    "conv3d-ncdhw": Suite("conv3d with the channels first", "conv3d", functools.partial(_forward, first=True), _RATIOS),
    "conv3d-portable": Suite(
        "the portable conv3d, and the default without hopper", "conv3d", _without_hopper, [], _shares, 8e-3, rounds=4
    ),
    "conv3d-sustained": Suite("a large batch", "conv3d_in_parts", _sustained, [("whole", "parts")], rounds=24),
    **{
        f"conv3d-{name}": Suite(
            f"conv3d's {name} gradient",
            "conv3d",
            functools.partial(_gradient, of_weights=name == "weight"),
            _RATIOS,
            worst_error=8e-3,  # both sides are rounded
            omits=("big_batch", "big_sample"),
        )
        for name in ("data", "weight")
    },
    "conv2d": Suite("conv3d of depth 1, against conv2d", "conv2d", _forward, _RATIOS),
}
