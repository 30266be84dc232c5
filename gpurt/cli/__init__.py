"""The ``gpurt`` command."""

import argparse
from collections.abc import Sequence

from gpurt.cli import cache, check, display, precompile, probe
from gpurt.errors import GpurtError
from gpurt.version import __version__

_COMMANDS = {"probe": probe, "check": check, "cache": cache, "precompile": precompile}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpurt", description="Inspect and check this machine's GPUs.")
    parser.add_argument("--version", action="version", version=f"gpurt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except (GpurtError, ValueError, OSError) as error:
        display.error(str(error))
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130
