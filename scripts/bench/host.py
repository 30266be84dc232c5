"""The host's time for one call on small operands: repeated, and at a size that it has never seen."""

import functools
import importlib
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from method import BURST, HOST_ROUNDS, Contestant, Suite, Track, distance, exact, torch

import gpurt as rt

_ROUNDS = 2
_SIZES = 3 * (_ROUNDS * HOST_ROUNDS * BURST + 1)  # Each of three contestants has its own, and the check takes one.

_AXPY = """
extern "C" __global__ void axpy(float* out, const float* x, float a, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = a * x[i] + 1;
}
"""


def _normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


class _Case(NamedTuple):
    operands: Sequence[Any]  # a tensor that varies for each call, the repeated one first
    ours: Callable[[Any, Any], Any]  # given gpurt or gpurt.torch, and that tensor
    peer: Callable[[Any], Any]
    expected: Callable[[Any], Any]


def _prefixes(tensor: Any, axis: int = 0) -> list[Any]:
    return [tensor.narrow(axis, 0, 64 + more) for more in range(_SIZES + 1)]


def _ragged_dot() -> _Case:
    rhs, sizes = _normal(8, 256, 256).mT, torch.full((8,), 8, device="cuda", dtype=torch.int32)
    ends = sizes.cumsum(0, dtype=torch.int32)
    return _Case(
        _prefixes(_normal(65 + _SIZES, 256)),
        lambda module, lhs: module.ragged_dot(lhs, rhs, sizes),
        lambda lhs: torch._grouped_mm(lhs, rhs, ends),
        lambda lhs: (lhs[:64].double().view(8, 8, -1) @ rhs.double()).flatten(0, 1),
    )


def _moe() -> _Case:
    """The peer is only two grouped products. Every token goes to expert 0, with a weight of 1."""
    up, down = (_normal(8, 64, 64).mT / 8 for _ in range(2))
    ids = torch.zeros(65 + _SIZES, 1, device="cuda", dtype=torch.int32)
    routing = {len(each): (each, torch.ones_like(each, dtype=torch.float32)) for each in _prefixes(ids)}
    ends = torch.full((8,), 64, device="cuda", dtype=torch.int32)
    up = up.abs()  # With positive tokens too, relu then changes nothing.
    return _Case(
        _prefixes(_normal(65 + _SIZES, 64).abs()),
        lambda module, x: module.moe(x, up, down, *routing[x.shape[0]], activation="relu"),
        lambda x: torch._grouped_mm(torch._grouped_mm(x, up, ends), down, ends),
        lambda x: x[:64].double() @ up[0].double() @ down[0].double(),
    )


def _decoding() -> _Case:
    q, functional = _normal(1, 8, 1, 128), torch.nn.functional
    flash = torch.ops.aten._scaled_dot_product_flash_attention  # The default, cuDNN, builds a plan for each length.
    return _Case(
        _prefixes(_normal(1, 8, 65 + _SIZES, 128), axis=2),
        lambda module, kv: module.attention(q, kv, kv),
        lambda kv: flash(q, kv, kv)[0],
        lambda kv: functional.scaled_dot_product_attention(q.double(), kv.double(), kv.double()),
    )


def _prefill() -> _Case:
    """It has one small head, so that the device keeps up."""
    flash, functional = torch.ops.aten._scaled_dot_product_flash_attention, torch.nn.functional
    return _Case(
        _prefixes(_normal(1, 1, 65 + _SIZES, 64), axis=2),
        lambda module, x: module.attention(x, x, x, causal=True),
        lambda x: flash(x, x, x, is_causal=True)[0],
        lambda x: functional.scaled_dot_product_attention(*[x.double()] * 3, is_causal=True),
    )


def _top_k() -> _Case:
    return _Case(
        _prefixes(_normal(65 + _SIZES, 128)),
        lambda module, x: module.top_k(x, 8)[0],
        lambda x: torch.topk(x, 8)[0],
        lambda x: x.double().sort(descending=True)[0][:, :8],
    )


def _matmul() -> _Case:
    b = _normal(256, 256).T
    rows = _prefixes(_normal(65 + _SIZES, 256))
    return _Case(
        rows, lambda module, a: module.matmul(a, b), lambda a: torch.mm(a, b), lambda a: a.double() @ b.double()
    )


def _conv3d(order: Any) -> _Case:
    sizes = [each for each in itertools.product(range(2, 14), range(4, 28), range(4, 28)) if each != (4, 8, 8)]
    shapes = [(1, 32, *each) for each in [(4, 8, 8), *random.Random(0).sample(sizes, _SIZES)]]
    *xs, w = (_normal(*shape).contiguous(memory_format=order) for shape in (*shapes, (32, 32, 3, 3, 3)))
    conv3d = torch.nn.functional.conv3d
    return _Case(
        xs,
        lambda module, x: (
            rt.conv3d(x, w, padding=1, layout="NCDHW") if module is rt else module.conv3d(x, w, padding=1)
        ),
        lambda x: conv3d(x, w, padding=1),
        lambda x: conv3d(x.double(), w.double(), padding=1),
    )


def _error(result: Any, expected: Any) -> float:
    """Over the rows that the reference has."""
    return distance(exact(rt.asarray(result)[: len(expected)]), exact(rt.asarray(expected)))


def _launch() -> dict[str, Contestant]:
    cupy = importlib.import_module("cupy")
    ours, theirs = rt.compile(_AXPY)["axpy"], cupy.RawKernel(_AXPY, "axpy")
    x, out = (rt.asarray(np.arange(256), "float32", rt.device()) for _ in range(2))
    arguments = cupy.empty(256, "float32"), cupy.arange(256, dtype="float32"), np.float32(2), np.int32(256)
    error = functools.partial(_error, expected=2.0 * np.arange(256) + 1)
    return {
        "gpurt": Contestant(lambda: ours.launch(1, 256, out, x, 2.0, 256) or out, error),
        "peer": Contestant(lambda: theirs((1,), (256,), arguments) or arguments[0], error),
    }


def _contestants(track: Track, call: str, channels_last: bool = True) -> dict[str, Contestant]:
    if call == "launch":
        return _launch()
    order = torch.channels_last_3d if channels_last else torch.contiguous_format
    cases = {"ragged_dot": _ragged_dot, "moe": _moe, "decoding": _decoding, "top_k": _top_k, "matmul": _matmul}
    cases["prefill"] = _prefill
    case = _conv3d(order) if call == "conv3d" else cases[call]()
    modules = {"gpurt": rt, "gpurt.torch": importlib.import_module("gpurt.torch")}
    runs = {name: functools.partial(case.ours, module) for name, module in modules.items()} | {"peer": case.peer}

    def contestant(run: Callable[[Any], Any], operands: Sequence[Any]) -> Contestant:
        coming = itertools.cycle(operands)
        return Contestant(lambda: run(next(coming)), functools.partial(_error, expected=case.expected(operands[0])))

    found = {name: contestant(run, case.operands[:1]) for name, run in runs.items()}
    for turn, (name, run) in enumerate(runs.items(), 1):
        found[f"{name}, new"] = contestant(run, case.operands[turn::3])
    return found


SUITES = {}
if torch:
    _omits = () if importlib.util.find_spec("cupy") else ("launch",)
    _ratios = [("gpurt", "peer"), ("gpurt, new", "peer, new")]
    SUITES["host"] = Suite(
        "the host's time", "calls", _contestants, _ratios, worst_error=6e-3, omits=_omits, clock="host", rounds=_ROUNDS
    )
