"""Race gpurt.jax.ragged_dot against jax.lax.ragged_dot on the ragged workloads in workloads.toml.

It is a program of its own: XLA takes most of the GPU's memory, and runs on a stream that the other suites' events
cannot see. So each time is the wall clock round a burst of jitted calls and block_until_ready, dispatch included.
"""

from __future__ import annotations

import argparse
import functools
import math
import os
import statistics
import sys
import time
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
# XLA still tunes its products, but does not compare their results, for which it would run out of memory.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=1")

import jax
import numpy as np
from tables import Table

import gpurt.jax
from gpurt.cli import display

CONTESTANTS = {"gpurt": gpurt.jax.ragged_dot, "jax": jax.lax.ragged_dot}
LARGE_ROWS = 16384
WORST_ERROR = 4e-3  # rounding to bf16 alone gives 1.7e-3
_BURST_MS = 60
_COLUMNS = 24  # that are checked


class Result(NamedTuple):
    ms: dict[str, float]
    failure: str  # why JAX's own has no time


def main() -> None:
    workloads = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())["ragged"]
    large = [name for name, shape in workloads.items() if shape["m"] >= LARGE_ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads, default=large, metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--shrink", type=int, default=1, help="divide m, k and n by this, for a trial on the CPU")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.shrink) < 1:
        parser.error("--rounds and --shrink must be at least 1")
    device = jax.devices()[0]
    if device.platform == "cpu" and arguments.shrink == 1:
        parser.exit(1, "JAX has no GPU here. For a trial on the CPU, pass --shrink 64.\n")

    results = {}
    for name in arguments.only:
        shape = workloads[name] | {axis: max(workloads[name][axis] // arguments.shrink, 1) for axis in "mkn"}
        results[name] = _race(name, _operands(**shape), arguments.rounds)
        if results[name].failure:
            display.line(f"{name}: {results[name].failure}")
    shrunk = f", shrunk by {arguments.shrink}" * (arguments.shrink > 1)
    title = f"ragged_dot in bf16 with JAX {jax.__version__}, on {device.device_kind}{shrunk}"
    Table(title, {name: result.ms for name, result in results.items()}, [("gpurt", "jax")]).report(
        "jax", arguments.json
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _normal(lhs: tuple[int, ...], rhs: tuple[int, ...]) -> list[jax.Array]:
    """Drawn in float32, since a draw in bfloat16 has only 128 values."""
    return [jax.random.normal(jax.random.key(seed), shape).astype("bfloat16") for seed, shape in enumerate((lhs, rhs))]


def _operands(groups: int, m: int, k: int, n: int, skew: float) -> tuple[jax.Array, ...]:
    popularity = np.exp(skew * np.random.default_rng(0).normal(size=groups))
    sizes = np.random.default_rng(0).multinomial(m, popularity / popularity.sum())
    return jax.block_until_ready((*_normal((m, k), (groups, k, n)), jax.device_put(sizes.astype(np.int32))))


def _race(name: str, operands: tuple[jax.Array, ...], rounds: int) -> Result:
    runs, failure = {}, ""
    for who, function in CONTESTANTS.items():
        try:
            run = _compile(function, operands)
            if not (error := _error(*operands, run(*operands))) < WORST_ERROR:
                raise ArithmeticError(f"its relative error is {error:.2g}")
            runs[who] = run
        except (ArithmeticError, MemoryError, jax.errors.JaxRuntimeError) as cause:
            if who == "gpurt":
                raise SystemExit(f"gpurt failed on {name}: {cause}") from None
            failure = f"jax failed: {str(cause).splitlines()[0][:120]}"
    bursts = {who: math.ceil(_BURST_MS / _time(run, operands, 1)) for who, run in runs.items()}
    times: dict[str, list[float]] = {who: [] for who in runs}
    for turn in range(rounds):
        for who in reversed(runs) if turn % 2 else runs:
            times[who].append(_time(runs[who], operands, bursts[who]))
    return Result({who: statistics.median(samples) for who, samples in times.items()}, failure)


def _time(run: Any, operands: tuple[jax.Array, ...], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        result = run(*operands)
    result.block_until_ready()
    return 1e3 * (time.perf_counter() - began) / calls


def _compile(function: Any, operands: tuple[jax.Array, ...]) -> Any:
    """It raises if the program cannot fit, since XLA's allocator would wait ten seconds before it gave up."""
    compiled = jax.jit(function).lower(*operands).compile()
    needs, pool = compiled.memory_analysis(), jax.devices()[0].memory_stats() or {}
    if needs and pool.get("bytes_limit"):
        needed, free = needs.temp_size_in_bytes + needs.output_size_in_bytes, pool["bytes_limit"] - pool["bytes_in_use"]
        if needed > free:
            raise MemoryError(f"out of memory: it needs {display.size(needed)}, and {display.size(free)} is free")
    return compiled


@jax.jit
def _sample(lhs: jax.Array, rhs: jax.Array, out: jax.Array, rows: jax.Array) -> tuple[jax.Array, ...]:
    step = max(1, out.shape[1] // _COLUMNS)
    columns = slice((out.shape[1] - 1) % step, None, step)
    return lhs[rows], rhs[:, :, columns], out[rows][..., columns]


def _error(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, out: jax.Array) -> float:
    """Relative to float64, in the worst group: over its first, middle and last rows, and columns up to the last."""
    counts = np.asarray(sizes)
    groups = np.flatnonzero(counts)
    rows = (np.cumsum(counts) - counts)[groups, None] + (counts[groups, None] - 1) * np.arange(3) // 2
    tokens, weights, got = (np.asarray(each).astype(np.float64) for each in _sample(lhs, rhs, out, rows))
    expected = tokens @ weights[groups]
    return float(np.max(np.linalg.norm(got - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))))


if __name__ == "__main__":
    main()
