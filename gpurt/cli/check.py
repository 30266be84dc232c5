"""The ``gpurt check`` command."""

import contextlib
import functools
import math
import platform
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from rich.text import Text

from gpurt.cli import display, worker
from gpurt.dispatch import registry, report, tuning_data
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
    vendor_impl: str | None = None  # the fastest implementation on a vendor's library that passed this case
    vendor_ms: float | None = None


def run(device: str | None, op: list[str] | None, as_json: bool) -> int:
    """Run every implementation of every op against a float64 reference. Exits with 1 on a mismatch or a crash."""
    ops, chosen = registry.selected(op), devices.device(device)
    with contextlib.closing(worker.Worker()) as child:
        call = child.call if _can_isolate(child, chosen) else worker.call_here
        probe = _probe(call) if as_json else {}
        names = display.progress([each.name for each in ops], len(ops), "Checking")
        results = [result for name in names for result in _check_op(call, name, str(chosen))]
    _examples.cache_clear()
    failures = sum(each.result == "failed" for each in results)
    if as_json:
        about = {"device": str(chosen), "name": chosen.info.name, "arch": chosen.info.arch, "passed": not failures}
        listed = [each._asdict() for each in results]
        display.as_json({**about, "results": listed, "platform": platform.platform(), **probe})
    else:
        _show(chosen, results, failures)
    return int(failures > 0)


def _can_isolate(child: worker.Worker, device: Device) -> bool:
    """Whether a child process can do the checks. A GPU in exclusive mode admits no second process."""
    if device.backend == devices.host().backend:
        return False
    try:
        child.call(_open, str(device))
    except worker.CallError as error:
        display.error(f"checking in this process, since another cannot use {device}: {error}")
        return False
    return True


def _open(device: str) -> None:
    devices.device(device).memory_info()


def _probe(call: Callable[..., Any]) -> dict[str, Any]:
    try:
        return {"probe": call(report.probe).to_dict(), "probe_error": None}
    except worker.CallError as error:
        return {"probe": None, "probe_error": str(error)}


def _check_op(call: Callable[..., Any], op: str, device: str) -> list[Result]:
    implementations, results = registry.named(op).implementations, []
    try:
        labels = call(_labels, op, device)
    except worker.CallError as error:
        return [Result(op, impl, "every case", "failed", reason=str(error)) for impl in implementations]
    for index, label in enumerate(labels):
        case: list[Result] = []
        for impl in implementations:
            try:
                case.append(call(_result, op, impl, index, device))
            except worker.CallError as error:
                case.append(Result(op, impl, label, "failed", reason=str(error)))
        vendors = [each for each in case if each.result == "ok" and implementations[each.impl].is_vendor_library]
        if best := min(vendors, key=lambda each: each.ms or 0.0, default=None):
            case = [each._replace(vendor_impl=best.impl, vendor_ms=best.ms) for each in case]
        results += case
    return results


@functools.lru_cache(maxsize=1)
def _examples(op: str, device: str) -> list[Example]:
    return registry.named(op).examples.to_check(devices.device(device).internal.is_small)


def _labels(op: str, device: str) -> list[str]:
    return [example.label for example in _examples(op, device)]


def _show(device: Device, results: list[Result], failures: int) -> None:
    rows = [_row(each) for each in results if each.result != "skipped"]
    columns = ["op", "impl", "case", ">error", ">ms", ">vendor ms", ">GFLOP/s", "result"]
    display.table(f"{device}: {device.info.name}", columns, rows)
    notes = ("not run: " * (each.result == "skipped") + each.reason for each in results if each.reason)
    for note in dict.fromkeys(notes):
        display.line(note, "dim")
    display.line(f"{failures} of {len(rows)} checks failed" if failures else f"all {len(rows)} checks passed", "bold")


def _row(each: Result) -> list[str | Text]:
    error = "not finite" if each.error is None else f"{each.error:.1e}"
    vendor = "" if each.vendor_ms is None else f"{each.vendor_ms:.3f}"
    figures = ["", "", vendor, ""] if each.ms is None else [error, f"{each.ms:.3f}", vendor, f"{each.gflops:,.1f}"]
    return [each.op, each.impl, each.case, *figures, Text("ok", "green") if each.result == "ok" else _FAILED]


def _result(op: str, impl: str, index: int, device: str) -> Result:
    example = _examples(op, device)[index]
    case = op, impl, example.label
    try:
        error, ms = _check(op, impl, example, devices.device(device))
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
