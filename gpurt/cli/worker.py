"""Calls functions in a child process, so that a crash in a driver, a library or a kernel ends only that process."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

T = TypeVar("T")

_TIMEOUT_S = 600
_EXIT_TIMEOUT_S = 10
_QUOTED_CHARACTERS = 2000
_START = "import sys; sys.path[:] = sys.argv[2:]; from gpurt.cli.worker import serve; serve(int(sys.argv[1]))"


class CallError(Exception):
    """The function raised an exception, or its process died or hung."""


def call_here(function: Callable[..., T], *args: Any) -> T:
    """Like ``Worker.call``, but in this process."""
    try:
        return function(*args)
    except Exception as error:
        raise CallError(f"{type(error).__name__}: {error}") from error


def serve(descriptor: int) -> None:
    """Answer the parent's calls until it closes the connection."""
    with Connection(descriptor) as parent:
        while True:
            try:
                function, args = parent.recv()
            except EOFError:
                return
            try:
                parent.send(call_here(function, *args))
            except CallError as error:
                parent.send(error)


class Worker:
    """A child process that starts on demand. It is replaced after a failure, which may have left its GPU unusable."""

    def __init__(self) -> None:
        self._child: _Child | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return ``function(*args)``, or raise CallError. The function, its arguments and its result must pickle."""
        self._child = child = self._child or _Child()
        try:
            result: T = child.call(function, args)
        except BaseException:
            child.process.kill()
            self.close()
            raise
        return result

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


class _Child:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        # Libraries print their complaints on standard output too, where they would spoil the parent's JSON.
        self._log, self._relayed_bytes = tempfile.TemporaryFile(), 0  # noqa: SIM115 - close() closes it.
        with theirs:
            command = [sys.executable, "-X", "faulthandler", "-c", _START, str(theirs.fileno()), *sys.path]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, pass_fds=[theirs.fileno()]
            )

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            self._connection.send((function, args))
            if not self._connection.poll(_TIMEOUT_S):
                raise self._failure(f"gave no answer in {_TIMEOUT_S} seconds")
            answer = self._connection.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            ending = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else None
            raise self._failure(ending or f"exited with status {status}") from None
        sys.stderr.write(self._new_output())
        if isinstance(answer, CallError):
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()
        try:
            self.process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:  # A process that is stuck in the driver may never end, so do not wait again.
            self.process.kill()
        self._log.close()

    def _failure(self, what: str) -> CallError:
        output = self._new_output().strip()[:_QUOTED_CHARACTERS]
        return CallError(f"the process {what}" + (f": {output}" if output else ""))

    def _new_output(self) -> str:
        descriptor = self._log.fileno()  # The child shares its position, which pread leaves alone.
        data = os.pread(descriptor, os.fstat(descriptor).st_size - self._relayed_bytes, self._relayed_bytes)
        self._relayed_bytes += len(data)
        return data.decode(errors="replace")
