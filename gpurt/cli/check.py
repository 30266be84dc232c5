"""The ``gpurt check`` command."""

import contextlib
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from rich.text import Text

from gpurt.cli import display
from gpurt.dispatch import registry, tuning_data
from gpurt.dispatch.examples import Example
from gpurt.errors import CompileError, UnsupportedError
from gpurt.operands import Scaled, outputs
from gpurt.operands.scaled import Assembler
from gpurt.runtime import Array, Device
from gpurt.runtime.arrays.array import asarray
from gpurt.runtime.core import current, devices

_TIMED_CALLS = 9
_FAILED = Text("FAILED", "bold red")


class Result(NamedTuple):
    op: str
    impl: str
    case: str
    result: str  # ok, failed, or skipped if the implementation does not serve the case
    error: float | None = None  # relative to the largest value, unless the output was not finite
    tolerance: float | None = None
    ms: float | None = None
    gflops: float | None = None
    reason: str | None = None  # why it did not run


def run(device: str | None, op: list[str] | None, as_json: bool) -> int:
    """Run every implementation of every op against a float64 reference. Exits with 1 on a mismatch."""
    ops, chosen = registry.selected(op), devices.device(device)
    cases = [
        (each.name, impl, example)
        for each in ops
        for example in each.examples.to_check(chosen.internal.is_small)
        for impl in each.implementations
    ]
    results = [_result(*case, chosen) for case in display.progress(cases, len(cases), "Checking")]
    failures = sum(each.result == "failed" for each in results)
    if as_json:
        about = {"device": str(chosen), "name": chosen.info.name, "arch": chosen.info.arch}
        display.as_json({**about, "passed": not failures, "results": [each._asdict() for each in results]})
    else:
        _show(chosen, results, failures)
    return int(failures > 0)


def _show(device: Device, results: list[Result], failures: int) -> None:
    rows = [_row(each) for each in results if each.result != "skipped"]
    display.table(f"{device}: {device.info.name}", ["op", "impl", "case", ">error", ">ms", ">GFLOP/s", "result"], rows)
    notes = ("not run: " * (each.result == "skipped") + each.reason for each in results if each.reason)
    for note in dict.fromkeys(notes):
        display.line(note, "dim")
    display.line(f"{failures} of {len(rows)} checks failed" if failures else f"all {len(rows)} checks passed", "bold")


def _row(each: Result) -> list[str | Text]:
    error = "not finite" if each.error is None else f"{each.error:.1e}"
    figures = ["", "", ""] if each.reason else [error, f"{each.ms:.3f}", f"{each.gflops:,.1f}"]
    return [each.op, each.impl, each.case, *figures, Text("ok", "green") if each.result == "ok" else _FAILED]


def _result(op: str, impl: str, example: Example, device: Device) -> Result:
    case = op, impl, example.label
    try:
        error, ms = _check(op, impl, example, device)
    except (UnsupportedError, CompileError) as problem:
        return Result(*case, "skipped" if isinstance(problem, UnsupportedError) else "failed", reason=str(problem))
    verdict, shown = "ok" if error <= example.tolerance else "failed", error if math.isfinite(error) else None
    return Result(*case, verdict, shown, example.tolerance, ms, example.flops / ms / 1e6)


def _check(op: str, impl: str, example: Example, device: Device) -> tuple[float, float]:
    """The relative error, and the milliseconds that a call takes."""
    operands = {name: _move(operand, device) for name, operand in example.arrays.items()}
    planned, stream = registry.plan(op, impl=impl, **operands, **example.options), current.resolve(None, device)
    output = planned.internal.problem.output
    tuning_data.poison(parts := outputs.allocated(output, stream), stream)  # Whatever is not written then fails.
    planned(**operands, out=(out := output.publisher()([Array(part) for part in parts])))
    values = (out.dequantize("float64") if isinstance(out, Scaled) else Array(parts[0])).numpy()
    error = np.abs(values.astype(example.expected.dtype) - example.expected).max() / np.abs(example.expected).max()
    return float(error), _time(lambda: planned(**operands, out=out), device)


def _move(operand: Any, device: Device) -> Any:
    if isinstance(operand, Scaled):
        return Assembler(operand.block)([_move(operand.data, device), _move(operand.scale, device)])
    return asarray(operand, device=device)


def _time(call: Callable[[], Any], device: Device) -> float:
    """Milliseconds on the device. A graph keeps the host's share out of it, where the call can be captured."""
    stream, times = device.stream(), []
    with contextlib.suppress(UnsupportedError):
        with stream.capture() as graph:
            call()
        call = graph.launch
    for _ in range(1 if device.internal.is_small else _TIMED_CALLS):
        start = stream.record()
        with stream:
            call()
        times.append(stream.record().elapsed_ms(start))
    return statistics.median(times)
