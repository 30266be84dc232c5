"""The host's time for one call on small operands."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact, torch

import gpurt as rt

_AXPY = """
extern "C" __global__ void axpy(float* out, const float* x, float a, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = a * x[i] + 1;
}
"""


def _normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _ragged_dot() -> tuple[Any, Any, Any]:
    lhs, rhs, sizes = _normal(64, 256), _normal(8, 256, 256).mT, torch.full((8,), 8, device="cuda", dtype=torch.int32)
    out, ends = torch.empty_like(lhs), sizes.cumsum(0, dtype=torch.int32)
    expected = (lhs.double().view(8, 8, -1) @ rhs.double()).flatten(0, 1)
    return lambda: rt.ragged_dot(lhs, rhs, sizes, out=out), lambda: torch._grouped_mm(lhs, rhs, ends), expected


def _matmul() -> tuple[Any, Any, Any]:
    a, b, out = _normal(64, 256), _normal(256, 256).T, _normal(64, 256)
    return lambda: rt.matmul(a, b, out=out), lambda: torch.mm(a, b, out=out), a.double() @ b.double()


def _conv3d(order: Any) -> tuple[Any, Any, Any]:
    x, w = (_normal(*shape).contiguous(memory_format=order) for shape in ((1, 32, 4, 8, 8), (32, 32, 3, 3, 3)))
    out, conv3d = torch.empty_like(x), torch.nn.functional.conv3d
    expected = conv3d(x.double(), w.double(), padding=1)
    return lambda: rt.conv3d(x, w, padding=1, layout="NCDHW", out=out), lambda: conv3d(x, w, padding=1), expected


def _launch() -> tuple[Any, Any, Any]:
    cupy = importlib.import_module("cupy")
    ours, theirs = rt.compile(_AXPY)["axpy"], cupy.RawKernel(_AXPY, "axpy")
    x, out = (rt.asarray(np.arange(256), "float32", rt.device()) for _ in range(2))
    arguments = cupy.empty(256, "float32"), cupy.arange(256, dtype="float32"), np.float32(2), np.int32(256)
    return (
        lambda: ours.launch(1, 256, out, x, 2.0, 256) or out,
        lambda: theirs((1,), (256,), arguments) or arguments[0],
        2.0 * np.arange(256) + 1,
    )


def _contestants(track: Track, call: str, channels_last: bool = True) -> dict[str, Contestant]:
    order = torch.channels_last_3d if channels_last else torch.contiguous_format
    cases = {
        "ragged_dot": _ragged_dot,
        "matmul": _matmul,
        "conv3d": functools.partial(_conv3d, order),
        "launch": _launch,
    }
    ours, peer, expected = cases[call]()

    def error(result: Any) -> float:
        return distance(exact(rt.asarray(result)), exact(rt.asarray(expected)))

    return {"gpurt": Contestant(ours, error), "peer": Contestant(peer, error)}


SUITES = {}
if torch:
    _omits = () if importlib.util.find_spec("cupy") else ("launch",)
    SUITES["host"] = Suite("the host's time", "calls", _contestants, [("gpurt", "peer")], omits=_omits, clock="host")
