"""The matmul and quantization workloads, and who runs them."""

from __future__ import annotations

import functools
from typing import Any

from method import Contestant, Suite, Track, distance, exact, lattice, torch

import gpurt as rt

E4M3 = "float8_e4m3fn"
_BLOCKS = {"tensor": None, "rows": (1, -1), "1x128": (1, 128), "128x128": (128, 128)}


def _error(a: Any, b: Any, result: Any) -> float:
    rows, columns = lattice(a.shape[0]), lattice(b.shape[1])
    return distance(exact(rt.asarray(result), rows, columns), exact(a, rows) @ exact(b, slice(None), columns))


def _ours(a: Any, b: Any) -> Contestant:
    return Contestant(functools.partial(rt.matmul, a, b), functools.partial(_error, a, b))


def _bf16(track: Track, m: int, n: int, k: int) -> dict[str, Contestant]:
    """With the weights stored both ways."""
    a, found = track.normal((m, k), "bfloat16"), {}
    for order, b in {"[n,k]": track.normal((n, k), "bfloat16").T, "[k,n]": track.normal((k, n), "bfloat16")}.items():
        found[order] = ours = _ours(a, b)
        if torch:
            found[f"torch {order}"] = ours._replace(run=functools.partial(torch.mm, *map(torch.from_dlpack, (a, b))))
    return found


def _fp8(track: Track, m: int, n: int, k: int) -> dict[str, Contestant]:
    x, w, found = track.normal((m, k), "bfloat16"), track.normal((n, k), "bfloat16"), {}
    for name in ("tensor", "rows"):
        a, b = rt.quantize(x, E4M3, block=_BLOCKS[name]), rt.quantize(w, E4M3, block=_BLOCKS[name]).T
        found[name] = ours = _ours(a, b)
        if torch and not (n % 16 or k % 16):  # it refuses the rest
            tensors = [torch.from_dlpack(array) for array in (a.data, b.data, a.scale, b.scale)]
            found[f"torch {name}"] = ours._replace(
                run=functools.partial(torch._scaled_mm, *tensors, out_dtype=torch.bfloat16)
            )
    found["blocks"] = _ours(rt.quantize(x, E4M3, block=(1, 128)), rt.quantize(w, E4M3, block=(128, 128)).T)
    return found


def _fnuz(track: Track, m: int, n: int, k: int) -> dict[str, Contestant]:
    x, w = track.normal((m, k), "bfloat16"), track.normal((n, k), "bfloat16").T
    return {"fnuz": _ours(*(rt.quantize(each, "float8_e4m3fnuz") for each in (x, w))), "bf16": _ours(x, w)}


def _quantize(track: Track, m: int, n: int, k: int) -> dict[str, Contestant]:
    """Of the weights, beside a plain copy of them."""
    x, rows = track.normal((n, k), "bfloat16"), lattice(n)

    def error(result: Any) -> float:
        return distance(exact(result, rows), exact(x, rows))

    found = {"copy": Contestant(functools.partial(x.astype, "bfloat16"), error)}
    for name, block in _BLOCKS.items():
        found[name] = Contestant(functools.partial(rt.quantize, x, E4M3, block=block), error)
    found["fnuz rows"] = Contestant(functools.partial(rt.quantize, x, "float8_e4m3fnuz", block=(1, -1)), error)
    return found


def _at_copy_bandwidth(times: dict[str, float], **shape: int) -> dict[str, float]:
    """A copy moves 4 bytes an element. Quantizing moves 3, or 5 if it must first read all to find one scale."""
    return {"3 bytes": times["copy"] * 3 / 4, "5 bytes": times["copy"] * 5 / 4}


SUITES = {
    "matmul": Suite(
        "matmul in bf16", "matmul", _bf16, [(order, f"torch {order}") for order in ("[n,k]", "[k,n]")], rounds=24
    ),
    "matmul-fp8": Suite(
        "matmul in e4m3fn", "matmul", _fp8, [(name, f"torch {name}") for name in ("tensor", "rows")], rounds=24
    ),
    "matmul-fnuz": Suite("exact matmul in e4m3fnuz, with one scale", "matmul", _fnuz, [("fnuz", "bf16")]),
    "quantize": Suite(
        "quantize from bf16",
        "matmul",
        _quantize,
        [("tensor", "5 bytes"), *((name, "3 bytes") for name in ("rows", "1x128", "128x128", "fnuz rows"))],
        _at_copy_bandwidth,
        worst_error=0.04,  # e4m3's own rounding gives 0.027
    ),
}
