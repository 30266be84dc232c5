"""A transient line on a terminal's standard error, for compilation that is slow enough to be noticed."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Self

from gpurt.forks import freed_in_children

_QUIET_SECONDS, _REFRESH_SECONDS = 0.5, 0.1

_terminal = freed_in_children(threading.Lock())  # It has room for one line at a time.
_shared: ContextVar[Progress | None] = ContextVar("gpurt_progress", default=None)


class Progress:
    """Counts builds. It shows nothing until one has missed the cache, and some time has passed since."""

    def __init__(self, total: int = 0) -> None:
        self.total, self.finished = total, list[object]()
        self._compiling, self._closed = threading.Event(), threading.Event()
        self._painter = threading.Thread(target=self._paint, name="gpurt-progress", daemon=True)

    def __enter__(self) -> Self:
        if _has_terminal():
            with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._compiling.set()
        if self._painter.is_alive():
            self._painter.join()

    def adopt_thread(self) -> None:
        """From now on, this thread's compilations get no line of their own."""
        _shared.set(self)

    def note_compiling(self) -> None:
        self._compiling.set()

    def _paint(self) -> None:
        self._compiling.wait()
        if self._closed.wait(_QUIET_SECONDS) or not _terminal.acquire(blocking=False):
            return
        try:
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True, highlight=False)
            with Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            ) as live:
                console.show_cursor()  # A process that is killed could not bring it back.
                while not self._closed.is_set():
                    live.update(self._text(), refresh=True)
                    self._closed.wait(_REFRESH_SECONDS)
        finally:
            _terminal.release()

    def _text(self) -> str:
        if self.total == 1:
            return "gpurt: compiling a kernel"
        return f"gpurt: compiling kernels {len(self.finished)}/{self.total}"


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Surrounds each run of a compiler."""
    shared = _shared.get()
    with contextlib.nullcontext(shared) if shared else Progress(total=1) as progress:
        progress.note_compiling()
        yield


def _has_terminal() -> bool:
    try:
        # While another of rich's displays is live, it stands in for standard error.
        return sys.stderr.isatty() and not hasattr(sys.stderr, "rich_proxied_file")
    except (AttributeError, ValueError):  # It is missing or closed.
        return False
