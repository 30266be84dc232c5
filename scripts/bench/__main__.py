"""Race gpurt against the installed peers on the workloads in workloads.toml."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import statistics
import sys
import tomllib
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

import ragged
from method import ROUNDS, Track

import gpurt as rt
from gpurt.cli import display

_WORST_ERROR = 4e-3  # rounding to bf16 alone gives 1.7e-3

Results = dict[str, dict[str, float]]  # milliseconds, by workload and contestant


def main() -> int:
    workloads = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())["ragged"]
    parser = argparse.ArgumentParser(prog="python scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(workloads)} (default: all)")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--json", type=Path, help="also write the times to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(workloads):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    device = rt.device()
    if device.backend == "cpu":
        parser.exit(1, "The benchmarks need a GPU; `gpurt probe` says what is missing.\n")

    track, names = Track(device), arguments.names or list(workloads)
    with track.stream, _torch_on(track.stream):
        chosen = display.progress(names, len(names), "Racing")
        results = {name: _race(track, name, workloads[name], arguments.rounds) for name in chosen}
    _show(device, results)
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": device.info.name, "ms": results}, indent=2))
    return 0


def _torch_on(stream: rt.Stream) -> contextlib.AbstractContextManager[Any]:
    if not importlib.util.find_spec("torch"):
        display.line("PyTorch is not installed, so gpurt runs alone.")
        return contextlib.nullcontext()
    import torch

    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, stream.device.index))


def _race(track: Track, name: str, shape: dict[str, Any], rounds: int) -> dict[str, float]:
    workload = ragged.Workload(track, **shape)
    contestants = workload.contestants()
    for who, run in contestants.items():
        if not (error := workload.error(run())) < _WORST_ERROR:
            raise SystemExit(f"{who} is wrong on {name}: its relative error is {error:.2g}")
    return {**track.race(contestants, rounds), "floor": workload.floor_ms}


def _show(device: rt.Device, results: Results) -> None:
    timed = list(next(iter(results.values())))
    ours = [name for name in timed if name in ragged.OURS]
    ratios = [(mine, other) for other in timed if other not in ours for mine in ours]
    columns = [f">{name} ms" for name in timed]
    columns += [f">{mine} {'of' if other == 'floor' else 'vs'} {other}" for mine, other in ratios]

    def cells(times: dict[str, float]) -> list[str]:
        shares = [format(times[other] / times[mine], ".0%" if other == "floor" else ".2f") for mine, other in ratios]
        return [*(f"{times[name]:.3f}" for name in timed), *shares]

    mean = {name: statistics.geometric_mean(times[name] for times in results.values()) for name in timed}
    rows = [[name, *cells(times)] for name, times in {**results, "geometric mean": mean}.items()]
    display.table(f"ragged_dot in bf16 on {device.info.name}; the floor is an H100's", ["workload", *columns], rows)


raise SystemExit(main())
