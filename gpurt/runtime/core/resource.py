"""The life of anything that holds a driver's handle."""

import abc
import os
import sys
from collections.abc import Callable
from typing import Any

from gpurt import settings
from gpurt.errors import GpurtError

_this_process = os.getpid()  # Asking each time would be a system call.


def _forked() -> None:
    global _this_process
    _this_process = os.getpid()


os.register_at_fork(after_in_child=_forked)


class Resource(abc.ABC):
    """It is released once: by ``close()``, or when it is dropped. Subclasses call ``__init__`` once they hold it."""

    _process: int | None = None  # the one that opened it, until it is closed

    def __init__(self) -> None:
        self._process = _this_process

    def _check_open(self) -> None:
        if self._process is None:
            raise ValueError(f"this {type(self).__name__} is closed")

    @abc.abstractmethod
    def _release(self) -> None: ...

    def close(self) -> None:
        """Release the driver's handle now, instead of when this object is dropped. Later uses raise ValueError."""
        if self._process is not None:
            self._process = None
            self._release()

    def __del__(self) -> None:
        # At exit the driver may be gone, and after a fork the handle is the parent's.
        if self._process != _this_process or sys.is_finalizing():
            return
        self._process = None
        try:
            self._release()
        except GpurtError as error:
            settings.warn_once(f"could not release a {type(self).__name__}: {error}")


class Owned(Resource):
    """Holds a handle, and passes it to ``release`` at the end of its life."""

    def __init__(self, handle: Any, release: Callable[[Any], None]) -> None:
        self.handle, self._give_back = handle, release
        super().__init__()

    def _release(self) -> None:
        self._give_back(self.handle)


def is_open(resource: Resource) -> bool:
    return resource._process is not None
