"""Race gpurt against the installed peers on the workloads in workloads.toml."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

import attention
import attention_batches
import conv3d
import generation
import host
import matmul
import models
import moe
import norms
import ragged
import top_k
import training
from method import Suite, Track, cudnn_settings_restored, peak_mebibytes, torch
from tables import Table

import gpurt as rt
from gpurt.cli import display

_MODULES = host, ragged, moe, matmul, conv3d, attention, attention_batches, top_k, norms, training, models, generation
SUITES = {name: suite for module in _MODULES for name, suite in module.SUITES.items()}

# These need processes of their own. Each names a module that it cannot do without.
PROGRAMS = {"startup": ("startup.py", "numpy"), "jax": ("jax_ragged.py", "jax")}


def main() -> int:
    sections = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
    parser = argparse.ArgumentParser(prog="python scripts/bench", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join([*PROGRAMS, *SUITES])} (default: all but models-compiled)",
    )
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="these workloads alone")
    parser.add_argument("--rounds", type=int, help="default: each suite's own")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    arguments = parser.parse_args()
    workloads = {name for section in sections.values() for name in section}
    if unknown := (set(arguments.suites) - {*SUITES, *PROGRAMS}) | (set(arguments.only or ()) - workloads):
        parser.error(f"no suite or workload is named {', '.join(sorted(unknown))}")
    device = rt.device()
    if device.backend == "cpu":
        parser.exit(1, "The benchmarks need a GPU; `gpurt probe` says what is missing.\n")

    usual = [key for key, suite in SUITES.items() if not suite.only_on_request]
    wanted = arguments.suites or [*usual, *(PROGRAMS if not arguments.only else ())]
    for key, (program, needs) in PROGRAMS.items():  # first, while the GPU's memory is free
        if key in wanted and (arguments.suites or importlib.util.find_spec(needs)):
            more = ["--json", str(arguments.json)] if arguments.json else []
            subprocess.run([sys.executable, str(Path(__file__).with_name(program)), *more], check=True)

    if not torch:
        display.line("PyTorch is not installed, so gpurt runs alone.")
    track = Track(device)
    for key in (key for key in wanted if key in SUITES):
        suite, shapes = SUITES[key], sections[SUITES[key].section]
        times_host = suite.clock in ("host", "wall")
        with cudnn_settings_restored(), contextlib.nullcontext() if times_host else _on(track.stream):
            if names := [name for name in shapes if name in (arguments.only or shapes) and name not in suite.omits]:
                # The progress bar has a thread, which would take some of the host's time.
                chosen = names if times_host else display.progress(names, len(names), "Racing")
                rows = {
                    name: _race(track, suite, name, shapes[name], arguments.rounds or suite.rounds) for name in chosen
                }
                unit = "µs" if suite.clock == "host" else "ms"
                title = f"{suite.title}, on {device.info.name}"
                Table(title, rows, suite.ratios, unit, suite.outside_mean).report(key, arguments.json)
                if torch:
                    torch.cuda.empty_cache()
    return 0


@contextlib.contextmanager
def _on(stream: rt.Stream) -> Iterator[None]:
    theirs = torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, stream.device.index)) if torch else stream
    with stream, theirs:
        yield


def _race(track: Track, suite: Suite, name: str, shape: dict[str, Any], rounds: int) -> dict[str, float]:
    contestants = suite.contestants(track, **shape)
    errors: dict[str, float] = {}
    for who, (run, error, _) in contestants.items():
        found = error(run())
        for what, value in found.items() if isinstance(found, dict) else [("error", found)]:
            if not value < suite.worst_error:
                raise SystemExit(f"{who} is wrong on {name}: its relative {what} is {value:.2g}")
            if isinstance(found, dict):
                errors[f"{who} {what}"] = value
    runs = {who: contestant.run for who, contestant in contestants.items()}
    if suite.clock == "host":
        times = track.race_on_host(runs, rounds)
    elif suite.clock == "wall":
        times = track.race_by_wall_clock(runs, rounds)
    else:
        times = track.race(runs, rounds, suite.clock == "both")
    peaks = {f"{who} MiB": held + peak_mebibytes(run) for who, (run, _, held) in contestants.items() if suite.weighs}
    return times | peaks | errors | suite.derived(times, **shape)


raise SystemExit(main())
