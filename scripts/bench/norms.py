"""The norms' workloads, each against a copy of its input."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from method import Contestant, Suite, Track, distance, exact

import gpurt as rt
from gpurt.ops import group_norm, rms_norm
from gpurt.ops.group_norm.problem import ANY_RANK

_ORDERS = {"last": (0, 2, 3, 4, 1), "first": (0, 1, 2, 3, 4)}  # of the axes in memory, by the channels' place
_GROUP_PASSES, _RMS_PASSES, _COPY_PASSES = {"forward": 3, "backward": 5}, {"forward": 2, "backward": 3}, 2


def _repeated(row: rt.Array, shape: Sequence[int], order: Sequence[int]) -> rt.Array:
    """Every row of pixels is the same, so that the reference needs only one."""
    stored = rt.empty([shape[axis] for axis in order], row.dtype, row.device)
    array = rt.Array(stored.internal.transpose(np.argsort(order).tolist()))
    array.copy_from(row)
    return array


def _passes(groups: int | None, x: Any, dy: Any, weight: Any, bias: Any) -> dict[str, Any]:
    """As gpurt.torch runs them in training. The first result of each is y or dx."""
    forward, backward, last = rms_norm.RMS_NORM, rms_norm.BACKWARD, (None,)
    if groups:
        forward, backward, last = group_norm.GROUP_NORM, group_norm.BACKWARD, (ANY_RANK, None)
    options = groups or 1, 1e-5, "silu"
    run = functools.partial(forward.call, (x, weight, bias, None, None, None), (*options, None, True, *last), None)
    saved = run()[1], x, weight, bias
    return {"forward": run, "backward": functools.partial(backward.call, (dy, *saved, None), (*options, *last), None)}


def _error(expected: Any, results: Sequence[rt.Array]) -> float:
    return distance(exact(results[0][:, :, -1:, -1:]), expected)


def _contestants(
    track: Track,
    shape: list[int],
    groups: int | None = None,
    dtype: str = "bfloat16",
    orders: Sequence[str] = (*_ORDERS,),
) -> dict[str, Contestant]:
    rows = [track.normal((*shape[:2], 1, 1, shape[4]), dtype) for _ in ("x", "dy")]
    parameters = track.normal((shape[1],), dtype), track.normal((shape[1],), dtype) if groups else None
    on_host = _passes(
        groups, *(None if each is None else each.numpy().astype("float32") for each in (*rows, *parameters))
    )
    found = {}
    for order in orders:
        x, dy = (_repeated(row, shape, _ORDERS[order]) for row in rows)
        for name, run in _passes(groups, x, dy, *parameters).items():
            found[f"{order} {name}"] = Contestant(run, functools.partial(_error, exact(on_host[name]()[0])))
    source, target = _repeated(rows[0], shape, _ORDERS["first"]), rt.empty(shape, dtype, track.device)
    copy = Contestant(lambda: target.copy_from(source), lambda _: _error(exact(rows[0]), [target]))
    return found | {"copy": copy}


def _shares(times: dict[str, float], groups: int | None = None, **others: Any) -> dict[str, float]:
    passes, pass_ms = _GROUP_PASSES if groups else _RMS_PASSES, times["copy"] / _COPY_PASSES
    return {f"{name} share": passes[name.split()[1]] * pass_ms / ms for name, ms in times.items() if name != "copy"}


SUITES = {
    "norms": Suite(
        "Norms with SiLU, and their share of a copy's bandwidth", "norms", _contestants, [], _shares, rounds=4
    )
}
