#!/usr/bin/env python3
"""Run mixed ops on 8 threads and check every result, or check that memory is flat. Exits with 1 on a failure."""

import argparse
import contextlib
import logging
import math
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from stressing import cases, load, memory

import gpurt as rt


@contextlib.contextmanager
def _noting_quiet_errors():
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


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="watch host and device memory instead of the results")
    parser.add_argument("--device", help="the default is gpurt's")
    parser.add_argument("--seed", type=int, default=0)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, help="how long the threads run (10)")
    length.add_argument("--calls", type=int, help="how many calls to make (200,000 with --memory)")
    parser.add_argument("--shapes", type=int, help="how many shapes to draw from (100, or 2,000 with --memory)")
    parser.add_argument("--ops", nargs="+", choices=cases.FAMILIES, default=list(cases.FAMILIES), metavar="OP")
    options = parser.parse_args(arguments)

    shapes = options.shapes or (2000 if options.memory else 100)
    if options.memory and (options.seconds or (options.calls or 200_000) < memory.FEWEST_ROUNDS * shapes):
        parser.error(f"--memory takes --calls, and at least {memory.FEWEST_ROUNDS} for each of the {shapes} shapes")
    device, drawn = rt.device(options.device), cases.draw(options.ops, shapes)
    print(f"{device} ({device.info.name}), seed {options.seed}, {len(drawn):,} shapes", flush=True)
    with _noting_quiet_errors() as failures:
        if options.memory:
            failures += memory.run(device, drawn, options.seed, options.calls or 200_000)
        elif options.calls:
            failures += load.run(device, drawn, options.seed, options.calls, math.inf)
        else:
            failures += load.run(device, drawn, options.seed, math.inf, options.seconds or 10)
    print(*failures[:10], f"FAILED: {len(failures)} problem(s)" if failures else "passed", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
