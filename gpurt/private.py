"""The private names of CPython and PyTorch that gpurt uses. Each has a public fallback."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any


def environment() -> Mapping[bytes, bytes]:
    """The live environment. Every call reads two variables, and ``os.environ`` takes a microsecond for each."""
    return getattr(os.environ, "_data", os.environb)


def free_after_fork(lock: Any) -> None:
    """Free a lock that one of the parent's threads may hold. The fallback cannot free another thread's RLock."""
    if hasattr(lock, "_at_fork_reinit"):
        lock._at_fork_reinit()
    else:
        with contextlib.suppress(RuntimeError):
            lock.release()


def current_stream_getter(torch: Any) -> Callable[[int], int]:
    """A function from a GPU's index to the handle of PyTorch's current stream. The public one takes 20 times longer."""
    fast = getattr(getattr(torch, "_C", None), "_cuda_getCurrentRawStream", None)
    return fast or (lambda index: int(torch.cuda.current_stream(index).cuda_stream))
