"""Race gpurt against the installed peers on the workloads in workloads.toml."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import sys
import tomllib
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

import attention
import conv3d
import host
import matmul
import models
import moe
import ragged
import top_k
from method import ROUNDS, Suite, Track, peak_mebibytes, torch

import gpurt as rt
from gpurt.cli import display

_MODULES = ragged, moe, matmul, conv3d, attention, top_k, models, host
SUITES = {name: suite for module in _MODULES for name, suite in module.SUITES.items()}

Results = dict[str, dict[str, float]]  # milliseconds, by workload and contestant


def main() -> int:
    sections = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
    parser = argparse.ArgumentParser(prog="python scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="these workloads alone")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--json", type=Path, help="also write the times to this file")
    arguments = parser.parse_args()
    workloads = {name for section in sections.values() for name in section}
    if unknown := (set(arguments.suites) - set(SUITES)) | (set(arguments.only or ()) - workloads):
        parser.error(f"no suite or workload is named {', '.join(sorted(unknown))}")
    device = rt.device()
    if device.backend == "cpu":
        parser.exit(1, "The benchmarks need a GPU; `gpurt probe` says what is missing.\n")

    track, everything = Track(device), {}
    with track.stream, _torch_on(track.stream):
        for key in arguments.suites or SUITES:
            suite, shapes = SUITES[key], sections[SUITES[key].section]
            if names := [name for name in shapes if name in (arguments.only or shapes) and name not in suite.omits]:
                # The progress bar has a thread, and a second thread changes what a matmul costs the host.
                chosen = names if suite.clock == "host" else display.progress(names, len(names), "Racing")
                everything[key] = {name: _race(track, suite, name, shapes[name], arguments.rounds) for name in chosen}
                _show(f"{suite.title}, on {device.info.name}", suite, everything[key])
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": device.info.name, "ms": everything}, indent=2))
    return 0


def _torch_on(stream: rt.Stream) -> contextlib.AbstractContextManager[Any]:
    if not torch:
        display.line("PyTorch is not installed, so gpurt runs alone.")
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, stream.device.index))


def _race(track: Track, suite: Suite, name: str, shape: dict[str, Any], rounds: int) -> dict[str, float]:
    contestants = suite.contestants(track, **shape)
    for who, (run, error) in contestants.items():
        if not (found := error(run())) < suite.worst_error:
            raise SystemExit(f"{who} is wrong on {name}: its relative error is {found:.2g}")
    runs = {who: contestant.run for who, contestant in contestants.items()}
    times = (
        track.race_on_host(runs, rounds) if suite.clock == "host" else track.race(runs, rounds, suite.clock == "both")
    )
    peaks = {f"{who} MiB": peak_mebibytes(run) for who, (run, _) in contestants.items() if suite.weighs}
    return times | peaks | suite.derived(times, **shape)


def _show(title: str, suite: Suite, results: Results) -> None:
    timed = list(dict.fromkeys(name for times in results.values() for name in times))
    ratios = [pair for pair in suite.ratios if set(pair) <= set(timed)]
    columns = [
        *(f">{name}" + " ms" * (not name.endswith("MiB")) for name in timed),
        *(f">{mine} vs {other}" for mine, other in ratios),
    ]

    def cells(times: dict[str, float]) -> list[str]:
        shares = [f"{times[other] / times[mine]:.2f}" if {mine, other} <= set(times) else "" for mine, other in ratios]
        return [*(f"{times[name]:.4f}" if name in times else "" for name in timed), *shares]

    everywhere = [name for name in timed if all(name in times for times in results.values())]
    mean = {name: statistics.geometric_mean(times[name] for times in results.values()) for name in everywhere}
    rows = [[name, *cells(times)] for name, times in {**results, "geometric mean": mean}.items()]
    display.table(title, ["workload", *columns], rows)


raise SystemExit(main())
