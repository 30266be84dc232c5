"""Builds many variants at once. Threads are enough, since NVRTC releases the GIL and other compilers are processes."""

import os
from concurrent import futures
from typing import Self

from gpurt.jit.build import Build, Variant
from gpurt.jit.progress import Progress

_MOST_THREADS = 16  # Each compilation takes a few hundred megabytes.
_POLL_SECONDS = 0.1


class BuildPool:
    """Leaving its block waits for the builds. After an exception it waits for none, and drops those not begun."""

    def __init__(self) -> None:
        self._builds: dict[tuple[Variant, str], futures.Future[Build]] = {}
        self._progress = Progress()
        self._threads: futures.Executor | None = None

    def submit(self, variant: Variant, arch: str) -> futures.Future[Build]:
        if not (build := self._builds.get((variant, arch))):
            build = self._builds[variant, arch] = self._start(variant, arch)
            self._progress.total += 1
            build.add_done_callback(self._progress.finished.append)
        return build

    def __enter__(self) -> Self:
        self._progress.__enter__()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            # A library may have had signals restart system calls, and then Ctrl-C would not end one long wait.
            while not error and futures.wait(self._builds.values(), _POLL_SECONDS).not_done:
                pass
        finally:
            if self._threads:
                self._threads.shutdown(wait=False, cancel_futures=True)
            self._progress.__exit__()

    def _start(self, variant: Variant, arch: str) -> futures.Future[Build]:
        try:
            if not self._threads:
                width = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
                self._threads = futures.ThreadPoolExecutor(width, "gpurt-build", self._progress.adopt_thread)
            return self._threads.submit(variant.build, arch)
        except RuntimeError as error:  # No pool takes work once the main thread has ended.
            refused: futures.Future[Build] = futures.Future()
            refused.set_exception(error)
            return refused
