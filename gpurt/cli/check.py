"""Run every implementation of every op against a float64 reference. Exits with 1 on a mismatch."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.text import Text

from gpurt.cli import display
from gpurt.errors import CompileError, UnsupportedError
from gpurt.ops import OPS, plan
from gpurt.ops.example import Example
from gpurt.runtime import arrays, devices
from gpurt.runtime.devices import Device

# One rounding of the largest value, and for float32 the error of summing in it too.
_TOLERANCE = {"bfloat16": 2**-8 + 1e-5, "float16": 2**-11 + 1e-5, "float32": 1e-5}
_TIMED_CALLS = 9
_FAILED = Text("FAILED", "bold red")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: GPURT_DEVICE, else the first GPU)")


def run(arguments: argparse.Namespace) -> int:
    device = devices.device(arguments.device)
    cases = [
        (op.name, impl, example)
        for op in OPS.values()
        for example in op.examples.to_check(device._is_small)
        for impl in op.implementations
    ]
    rows: list[list[str | Text]] = []
    notes: dict[str, None] = {}
    for op, impl, example in display.progress(cases, len(cases), "Checking"):
        try:
            rows.append([op, impl, example.label, *_check(op, impl, example, device)])
        except UnsupportedError as refusal:
            notes[f"not run: {refusal}"] = None
        except CompileError as error:
            rows.append([op, impl, example.label, "", "", "", _FAILED])
            notes[str(error)] = None
    columns = ["op", "impl", "case", ">error", ">ms", ">GFLOP/s", "result"]
    display.table(f"{device}: {device.info.name}", columns, rows)
    for note in notes:
        display.line(note, "dim")
    failures = sum(row[-1] is _FAILED for row in rows)
    display.line(f"{failures} of {len(rows)} checks failed" if failures else f"all {len(rows)} checks passed", "bold")
    return int(failures > 0)


def _check(op: str, impl: str, example: Example, device: Device) -> list[str | Text]:
    operands = {name: arrays.asarray(array, device=device) for name, array in example.arrays.items()}
    planned = plan(op, impl=impl, **operands)
    out = arrays.asarray(np.full(example.expected.shape, np.nan, example.out_type.numpy), device=device)
    planned(**operands, out=out)
    error = np.abs(out.numpy().astype(np.float64) - example.expected).max() / np.abs(example.expected).max()
    ms = _time(lambda: planned(**operands, out=out), device)
    result = Text("ok", "green") if error <= _TOLERANCE[example.out_type.name] else _FAILED
    return [f"{error:.1e}", f"{ms:.3f}", f"{example.flops / ms / 1e6:,.1f}", result]


def _time(call: Callable[[], Any], device: Device) -> float:
    """Milliseconds on the device. A graph keeps the host's share out of it."""
    stream = device.stream()
    with stream.capture() as graph:
        call()
    times = []
    for _ in range(1 if device._is_small else _TIMED_CALLS):
        start = stream.record()
        graph.launch()
        times.append(stream.record().elapsed_ms(start))
    return statistics.median(times)
