"""The ``gpurt`` command."""

import argparse
from collections.abc import Sequence
from typing import Any

from gpurt.cli import cache, check, display, probe
from gpurt.errors import GpurtError
from gpurt.version import __version__

_COMMANDS: dict[str, Any] = {"probe": probe.run, "check": check.run, "cache": cache.run, "precompile": cache.precompile}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpurt", description="Inspect and check this machine's GPUs.")
    parser.add_argument("--version", action="version", version=f"gpurt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    add_to_probe, add_to_check, add_to_cache, add_to_precompile = (
        commands.add_parser(name, help=run.__doc__, description=run.__doc__).add_argument
        for name, run in _COMMANDS.items()
    )
    for add in (add_to_probe, add_to_check, add_to_cache):
        add("--json", dest="as_json", action="store_true", help="print the result as JSON")
    for add in (add_to_check, add_to_precompile):
        add("--op", action="append", help="such as ragged_dot; may be repeated (default: every op)")
    add_to_check("--device", help="such as cuda:1 or cpu (default: GPURT_DEVICE, else the first GPU)")
    add_to_cache("action", nargs="?", choices=("info", "clear"), default="info")
    add_to_precompile("--arch", action="append", help="such as sm_90a; may be repeated (default: this machine's)")
    options = vars(parser.parse_args(argv))
    try:
        return int(_COMMANDS[options.pop("command")](**options))
    except (GpurtError, ValueError, OSError) as error:
        display.error(str(error))
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130
