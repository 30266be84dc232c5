"""Named ranges in the vendors' profilers."""

import contextlib
import functools
from collections.abc import Iterator

from gpurt import backends
from gpurt.backends.protocol import Ranges


@contextlib.contextmanager
def annotate(name: str) -> Iterator[None]:
    """Mark a ``with`` block, or each call of a decorated function, as a range called ``name`` in Nsight or rocprof.

    It does nothing where neither the ``nvtx`` package nor ROCm's roctx library is installed.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    with contextlib.ExitStack() as opened:
        for push, pop in _installed():
            push(name)
            opened.callback(pop)
        yield


@functools.cache
def _installed() -> list[Ranges]:
    return [ranges for backend in backends.GPUS if (ranges := backend.ranges())]
