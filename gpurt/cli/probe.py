"""The ``gpurt probe`` command."""

import json
from typing import Any

from gpurt.cli import display
from gpurt.dispatch.report import probe


def run(as_json: bool) -> int:
    """Show the devices, the libraries, and the implementation that each op would use."""
    report = probe()
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
        return 0
    display.line(f"gpurt {report.version}, Python {report.python}, default device {report.default_device or 'none'}\n")
    columns = ["device", "name", "arch", ">memory", ">SMs", ">warp", ">threads", ">shared", "native fp8"]
    display.table("Devices", columns, map(_device_row, report.devices))
    for backend in report.backends:
        if backend["problem"]:
            state = "a GPU is present, but cannot be used" if backend["hardware"] else "no GPU"
            display.line(f"{backend['name']}: {state}: {backend['problem']}\n")
    display.table("Libraries", ["library", "version", "path, or what to do"], map(_library_row, report.libraries))
    rows = [
        (device["device"], op, ", ".join(f"{impl} for {label}" for label, impl in choices.items()))
        for device in report.devices
        for op, choices in device["ops"].items()
    ]
    display.table("Implementations", ["device", "op", "runs"], rows)
    for problem in report.problems:
        display.line(f"problem: {problem}", "red")
    return 0


def _device_row(device: dict[str, Any]) -> list[str]:
    counts = [str(device[key]) for key in ("multiprocessors", "warp_size", "max_threads")]
    memory, shared = display.size(device["memory_bytes"]), display.size(device["shared_bytes"])
    fp8 = ", ".join(device["fp8_types"]) or "none"
    return [device["device"], device["name"], device["arch"], memory, *counts, shared, fp8]


def _library_row(library: dict[str, Any]) -> list[str]:
    if library["problem"]:
        return [library["name"], "missing", f"{library['problem']}: {library['install']}"]
    return [library["name"], library["version"], library["path"]]
