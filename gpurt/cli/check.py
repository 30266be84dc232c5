"""The ``gpurt check`` command."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.text import Text

from gpurt.cli import display
from gpurt.dispatch import registry, tuning_data
from gpurt.dispatch.examples import Example
from gpurt.errors import CompileError, UnsupportedError
from gpurt.operands import Scaled, outputs
from gpurt.runtime import Array, Device
from gpurt.runtime.arrays.array import asarray
from gpurt.runtime.core import current, devices

_TIMED_CALLS = 9
_FAILED = Text("FAILED", "bold red")


def run(device: str | None) -> int:
    """Run every implementation of every op against a float64 reference. Exits with 1 on a mismatch."""
    chosen = devices.device(device)
    cases = [
        (op.name, impl, example)
        for op in registry.all_ops()
        for example in op.examples.to_check(chosen.internal.is_small)
        for impl in op.implementations
    ]
    rows: list[list[str | Text]] = []
    notes: dict[str, None] = {}
    for op, impl, example in display.progress(cases, len(cases), "Checking"):
        try:
            rows.append([op, impl, example.label, *_check(op, impl, example, chosen)])
        except UnsupportedError as refusal:
            notes[f"not run: {refusal}"] = None
        except CompileError as error:
            rows.append([op, impl, example.label, "", "", "", _FAILED])
            notes[str(error)] = None
    columns = ["op", "impl", "case", ">error", ">ms", ">GFLOP/s", "result"]
    display.table(f"{chosen}: {chosen.info.name}", columns, rows)
    for note in notes:
        display.line(note, "dim")
    failures = sum(row[-1] is _FAILED for row in rows)
    display.line(f"{failures} of {len(rows)} checks failed" if failures else f"all {len(rows)} checks passed", "bold")
    return int(failures > 0)


def _check(op: str, impl: str, example: Example, device: Device) -> list[str | Text]:
    operands = {name: _move(operand, device) for name, operand in example.arrays.items()}
    planned, stream = registry.plan(op, impl=impl, **operands, **example.options), current.resolve(None, device)
    output = planned.internal.problem.output
    tuning_data.poison(parts := outputs.allocated(output, stream), stream)  # Whatever is not written then fails.
    planned(**operands, out=(out := output.publisher()([Array(part) for part in parts])))
    values = (out.dequantize("float64") if isinstance(out, Scaled) else Array(parts[0])).numpy()
    error = np.abs(values.astype(example.expected.dtype) - example.expected).max() / np.abs(example.expected).max()
    ms = _time(lambda: planned(**operands, out=out), device)
    result = Text("ok", "green") if error <= example.tolerance else _FAILED
    return [f"{error:.1e}", f"{ms:.3f}", f"{example.flops / ms / 1e6:,.1f}", result]


def _move(operand: Any, device: Device) -> Any:
    if isinstance(operand, Scaled):
        return Scaled(_move(operand.data, device), _move(operand.scale, device), operand.block)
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
