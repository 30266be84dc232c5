"""The ``gpurt probe`` command. It says each thing once, however many devices or libraries share it."""

import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from gpurt.cli import display
from gpurt.dispatch.report import Report, probe

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_WIDTH = 100


def run(as_json: bool) -> int:
    """Show the devices, the libraries, and the implementation that each op would use."""
    report = probe()
    if as_json:
        display.as_json(report.to_dict())
        return 0
    _say(f"gpurt {report.version}, Python {report.python}, default device {report.default_device or 'none'}")
    for alike in _grouped(report.devices, lambda device: (device["name"], device["arch"], str(device["ops"]))).values():
        _show_devices(alike)
    _show_libraries([library for library in report.libraries if not library["problem"]])
    print()
    _show_what_is_missing(report)
    for problem in report.problems:
        _say(f"problem: {problem}", style="red")
    return 0


def _say(text: str, indent: int = 0, style: str = "") -> None:
    display.paragraph(text, _WIDTH, indent, style)


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _show_devices(alike: list[dict[str, Any]]) -> None:
    first = alike[0]
    print()
    _say(f"{first['name']} ({first['arch']})", style="bold")
    fp8 = " and ".join(name.removeprefix("float8_") for name in first["fp8_types"])
    _say(
        f"{first['multiprocessors']} SMs, warps of {first['warp_size']}, blocks of up to {first['max_threads']} "
        f"threads and {display.size(first['shared_bytes'])} shared, {f'native {fp8}' if fp8 else 'no native fp8'}",
        indent=2,
    )
    for device in alike:
        free = "an unknown share" if device["free_bytes"] is None else display.size(device["free_bytes"])
        place = f", bus {device['pci_bus_id']}, UUID {device['uuid']}" if device["uuid"] else ""
        _say(f"{device['device']}: {free} free of {display.size(device['memory_bytes'])}{place}", indent=2)
        if device["peers"] is not None:
            _say(f"peer access: {', '.join(device['peers']) or 'none'}", indent=4)
    for choices, ops in _grouped(first["ops"], lambda op: _choices(first["ops"][op])).items():
        _say(f"{choices} runs {', '.join(ops)}", indent=2)


def _choices(by_label: dict[str, str]) -> str:
    """The commonest implementation, and then the exceptions."""
    (usual, _), *others = sorted(_grouped(by_label, by_label.__getitem__).items(), key=lambda each: -len(each[1]))
    exceptions = "; ".join(f"{impl} for {' and '.join(labels)}" for impl, labels in others)
    return f"{usual} ({exceptions})" if others else usual


def _show_libraries(found: list[dict[str, Any]]) -> None:
    print()
    _say("Libraries", style="bold")
    for folder, libraries in _grouped(found, lambda library: os.path.dirname(library["path"])).items():
        _say(", ".join(f"{library['name']} {library['version']}" for library in libraries), indent=2)
        _say(libraries[0]["path"] if len(libraries) == 1 else folder, indent=4, style="dim")


def _show_what_is_missing(report: Report) -> None:
    for backend in report.backends:
        if backend["problem"]:
            state = "a GPU is present, but cannot be used" if backend["hardware"] else "no GPU"
            _say(f"{backend['name']}: {state}: {backend['problem']}")
    said = " ".join(backend["problem"] or "" for backend in report.backends)
    missing = (library for library in report.libraries if library["problem"] and library["install"] not in said)
    for remedy, libraries in _grouped(missing, lambda library: library["install"]).items():
        causes = dict.fromkeys(library["problem"] for library in libraries)
        _say(f"missing {', '.join(library['name'] for library in libraries)}: {'; '.join(causes)}: {remedy}")
