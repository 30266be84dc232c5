#!/usr/bin/env python3
"""Run mixed ops on 8 threads and check every result, or check that memory is flat. Exits with 1 on a failure."""

import argparse
import contextlib
import fnmatch
import logging
import math
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from stressing import cases, load, memory
from stressing.families import FAMILIES

import gpurt as rt


@contextlib.contextmanager
def _noting_quiet_errors() -> Iterator[list[str]]:
    """A destructor cannot raise: its error is logged, or goes to Python's hook."""
    found, usual, log = [], sys.unraisablehook, logging.getLogger("gpurt")
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    log.addHandler(handler)
    sys.unraisablehook = lambda error: found.append("".join(traceback.format_exception(error.exc_value)))
    try:
        yield found
    finally:
        sys.unraisablehook = usual
        log.removeHandler(handler)


def _matching(patterns: Sequence[str], parser: argparse.ArgumentParser) -> set[str]:
    found = [fnmatch.filter(FAMILIES, pattern) for pattern in patterns]
    if not all(found):
        parser.error(f"{patterns[found.index([])]!r} matches none of {', '.join(FAMILIES)}")
    return set().union(*found)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The kinds of call are {', '.join(FAMILIES)}.")
    parser.add_argument("--memory", action="store_true", help="watch host and device memory instead of the results")
    parser.add_argument("--device", help="the default is gpurt's")
    parser.add_argument("--seed", type=int, default=0)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, help="how long the threads run (10)")
    length.add_argument("--calls", type=int, help="how many calls to make (200,000 with --memory)")
    parser.add_argument(
        "--shapes", type=int, help="how many (200, or 2,000 with --memory), and one of each kind at least"
    )
    parser.add_argument("--ops", nargs="+", default=["*"], metavar="KIND", help="these alone; 'moe*' is a pattern")
    parser.add_argument("--skip", nargs="+", default=[], metavar="KIND", help="all but these")
    parser.add_argument(
        "--stall",
        type=int,
        default=load.STALL_STEPS,
        metavar="STEPS",
        help="of a kernel that delays streams; use 0 under a sanitizer",
    )
    options = parser.parse_args(arguments)

    names = sorted(_matching(options.ops, parser) - _matching(options.skip, parser))
    drawn = cases.draw(names, options.shapes or (2000 if options.memory else 200))
    if options.memory and (options.seconds or (options.calls or 200_000) < memory.FEWEST_ROUNDS * len(drawn)):
        parser.error(f"--memory takes --calls, and at least {memory.FEWEST_ROUNDS} for each of the {len(drawn)} shapes")
    device, started = rt.device(options.device), time.monotonic()
    print(f"{device} ({device.info.name}), seed {options.seed}", flush=True)
    with _noting_quiet_errors() as failures:
        drawn, unprepared = cases.prepare(device, drawn)
        kinds = len({case.name for case in drawn})
        ready = f"{len(drawn):,} shapes of {kinds} kinds are ready after {time.monotonic() - started:.1f} s"
        print(*unprepared, ready, sep="\n", flush=True)
        if not drawn:
            failures.append("nothing is left to run")
        elif options.memory:
            failures += memory.run(device, drawn, options.seed, options.calls or 200_000)
        else:
            limits = (options.calls, math.inf) if options.calls else (math.inf, options.seconds or 10)
            failures += load.run(device, drawn, options.seed, *limits, options.stall)
    count = len(unprepared) + len(failures)
    print(*list(dict.fromkeys(failures))[:20], f"FAILED: {count} problem(s)" if count else "passed", sep="\n")
    return int(bool(count))


if __name__ == "__main__":
    raise SystemExit(main())
