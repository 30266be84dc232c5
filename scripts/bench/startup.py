"""How long gpurt takes to import, and to give its first result from a cold and from a warm kernel cache.

    python scripts/bench/startup.py [--device cpu]

Each figure comes from a fresh process. A first call includes importing the op and waiting for its result.
Before it, the driver is started, ml_dtypes is imported and the operands are put on the device.
On cpu it is mostly NumPy's arithmetic.
The exit status is 1 if a result is wrong or a process fails.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import gpurt as rt  # noqa: E402

_IMPORTS, _GROUPS, _SIDE, _TOLERANCE = 7, 8, 512, 2e-2
_TIMED_IMPORT = "import time, numpy; start = time.perf_counter(); import gpurt; print(time.perf_counter() - start)"


class Case(NamedTuple):
    call: Callable[[], rt.Array]
    sample: Any  # indexes the result
    expected: np.ndarray


def _normal(dtype: str, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def _ragged_dot(device: rt.Device, rows: int, by_columns: bool, dtype: str = "bfloat16") -> Case:
    """``rows`` are each group's. The last row of every group is checked."""
    lhs, rhs = _normal(dtype, _GROUPS * rows, _SIDE), _normal(dtype, _GROUPS, _SIDE, _SIDE)
    tokens, weights, sizes = (rt.asarray(each, device=device) for each in (lhs, rhs, np.full(_GROUPS, rows, "int32")))
    if by_columns:
        rhs, weights = rhs.swapaxes(1, 2), weights.mT
    sample = slice(rows - 1, None, rows)
    expected = np.einsum("gk,gkn->gn", lhs[sample].astype(float), rhs.astype(float))
    return Case(lambda: rt.ragged_dot(tokens, weights, sizes), sample, expected)


def _weight_gradient(device: rt.Device, rows: int) -> Case:
    lhs, rhs = _normal("bfloat16", _GROUPS * rows, _SIDE), _normal("bfloat16", _GROUPS * rows, 2 * _SIDE)
    x, dy, sizes = (rt.asarray(each, device=device) for each in (lhs, rhs, np.full(_GROUPS, rows, "int32")))
    return Case(lambda: rt.ragged_dot(x.T, dy, sizes), -1, lhs[-rows:].T.astype(float) @ rhs[-rows:].astype(float))


def _conv3d(device: rt.Device) -> Case:
    pixels, filters = _normal("bfloat16", 1, 8, 32, 32, 128), _normal("bfloat16", 128, 3, 3, 3, 128)
    x, w = (rt.asarray(each, device=device) for each in (pixels, filters))
    expected = np.tensordot(filters.astype(float), pixels[0, :3, :3, :3].astype(float), 4)
    return Case(lambda: rt.conv3d(x, w, padding=1), (0, 1, 1, 1), expected)


CASES: dict[str, Callable[[rt.Device], Case]] = {
    "ragged_dot, small, [g,k,n]": partial(_ragged_dot, rows=8, by_columns=False),
    "ragged_dot, small, [g,n,k]": partial(_ragged_dot, rows=8, by_columns=True),
    "ragged_dot, large, [g,k,n]": partial(_ragged_dot, rows=1024, by_columns=False),
    "ragged_dot, large, [g,n,k]": partial(_ragged_dot, rows=1024, by_columns=True),
    "ragged_dot, large, fp8": partial(_ragged_dot, rows=1024, by_columns=True, dtype="float8_e4m3fn"),
    "ragged_dot, weight gradient": partial(_weight_gradient, rows=1024),
    "conv3d": _conv3d,
}


def _serve(name: str, spec: str | None) -> None:
    """A child's part: prepare, say so, wait for the word, and time the call."""
    import ml_dtypes  # noqa: F401

    device = rt.device(spec)
    case = CASES[name](device)
    device.synchronize()
    print(device.info.name, flush=True)
    input()
    start = time.perf_counter()
    result = case.call()
    device.synchronize()
    seconds = time.perf_counter() - start
    error = np.abs(result.numpy()[case.sample].astype(float) - case.expected).max() / np.abs(case.expected).max()
    print(json.dumps([seconds, bool(error < _TOLERANCE)]), flush=True)


class _Child:
    def __init__(self, name: str, spec: str | None, cache: Path) -> None:
        command = [sys.executable, __file__, "--serve", name, *(["--device", spec] if spec else [])]
        environment = {**os.environ, "GPURT_CACHE_DIR": str(cache), "OPENBLAS_NUM_THREADS": "1"}
        self._name, pipe = name, subprocess.PIPE
        self.process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)

    def read(self) -> str:
        return self.process.stdout.readline().strip() or sys.exit(f"{self._name} failed")

    def release(self) -> None:
        print(file=self.process.stdin, flush=True)

    def seconds(self) -> float:
        seconds, is_right = json.loads(self.read())
        return seconds if is_right else sys.exit(f"{self._name} gave a wrong result")


def _first_calls(spec: str | None, caches: Path, side_by_side: bool) -> tuple[str, list[float]]:
    """The device's name, and each case's time. No call starts until every process is ready."""
    with contextlib.ExitStack() as stack:
        children = [_Child(name, spec, caches / str(index)) for index, name in enumerate(CASES)]
        for child in children:
            stack.enter_context(child.process)
        (device,) = {child.read() for child in children}
        times = []
        for batch in [children] if side_by_side else [[child] for child in children]:
            for child in batch:
                child.release()
            times += [child.seconds() for child in batch]
            for child in batch:
                child.process.wait()  # the driver is busy while a process exits
        return device, times


def _import_seconds() -> float:
    command = [sys.executable, "-c", _TIMED_IMPORT]
    return statistics.median(float(subprocess.check_output(command, cwd=ROOT)) for _ in range(_IMPORTS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="default: gpurt's")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    parser.add_argument("--serve", choices=CASES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return _serve(arguments.serve, arguments.device)

    with tempfile.TemporaryDirectory() as caches:
        has_cores = len(os.sched_getaffinity(0)) >= len(CASES)
        device, cold = _first_calls(arguments.device, Path(caches), side_by_side=has_cores)
        _, warm = _first_calls(arguments.device, Path(caches), side_by_side=False)
    rows = {"import gpurt, after numpy": {"warm": _import_seconds()}}
    rows |= {name: {"warm": again, "cold": first} for name, first, again in zip(CASES, cold, warm, strict=True)}
    from tables import Table  # not in a child, which must import nothing ahead of its call

    Table(f"the first call, on {device}", rows, unit="s").report("startup", arguments.json)
    return None


if __name__ == "__main__":
    main()
