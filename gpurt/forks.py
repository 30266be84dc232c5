"""Locks that a forked child finds free. The thread that held one does not exist there, and never releases it."""

import os
import weakref
from typing import Any, TypeVar

from gpurt import private

L = TypeVar("L")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def freed_in_children(lock: L) -> L:
    _locks.add(lock)
    return lock


def _free_all() -> None:
    for lock in _locks:
        private.free_after_fork(lock)


os.register_at_fork(after_in_child=_free_all)
