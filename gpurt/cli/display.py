"""Tables and progress. Text is never read as markup, so paths and ``[extras]`` print as they are."""

import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

T = TypeVar("T")

_PIPE_WIDTH = 200  # so that a log holds each row on one line


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def line(text: str, style: str = "") -> None:
    _console().print(text, style=style, soft_wrap=True)


def paragraph(text: str, width: int, indent: int = 0, style: str = "") -> None:
    """Its later lines are indented further."""
    first, rest = " " * indent, " " * (indent + 2)
    line(textwrap.fill(text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False), style)


def as_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def error(text: str) -> None:
    print(f"gpurt: {text}", file=sys.stderr)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A column whose name starts with ``>`` is aligned to the right."""
    headers = (
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold") for name in columns
    )
    shown = Table(*headers, title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for row in rows:
        shown.add_row(*row)
    _console().print(shown)


def progress(items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """A bar on a terminal's standard error."""
    console = Console(stderr=True)
    return track(items, description, total, console=console, transient=True, disable=not sys.stderr.isatty())


def log_progress(done: int, total: int, what: str) -> None:
    """A line on standard error, unless that is a terminal, which shows progress in place."""
    if not sys.stderr.isatty():
        print(f"gpurt: {done}/{total} {what}", file=sys.stderr, flush=True)


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
