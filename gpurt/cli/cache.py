"""Show or empty the kernel cache."""

import argparse

from gpurt.cli import display
from gpurt.jit.cache import DiskCache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("info", "clear"), default="info")


def run(arguments: argparse.Namespace) -> int:
    cache = DiskCache.from_environment()
    if arguments.action == "clear":
        display.line(f"removed {cache.clear()} entries from {cache.folder}")
        return 0
    summary = cache.summary()
    sizes = display.size(int(summary["bytes"])), display.size(cache.max_bytes)
    row = [str(cache.folder), str(summary["entries"]), *sizes]
    display.table("Kernel cache", ["folder", ">entries", ">size", ">limit"], [row])
    return 0
