"""Lets a user supply the memory for results and scratch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from gpurt.runtime.arrays import importing
from gpurt.runtime.core import allocation, streams
from gpurt.runtime.core.memory import ALIGNMENT, Buffer, Memory
from gpurt.runtime.core.stream_state import StreamState
from gpurt.runtime.core.streams import Stream


@contextlib.contextmanager
def allocator(fn: Callable[[int, Stream], Any]) -> Iterator[None]:
    """Within a ``with`` block, take this thread's new arrays, results and scratch from ``fn(nbytes, stream)``.

    ``fn`` returns a Buffer, or a dense array of any framework, with at least ``nbytes`` on the stream's device and
    aligned to 16 bytes. Otherwise the call that needs the memory raises ValueError. gpurt keeps the returned object for
    as long as it uses the memory.
    """
    if not callable(fn):
        raise TypeError(f"allocator takes a function of (nbytes, stream), not {type(fn).__name__}")

    def provide(stream: StreamState, nbytes: int) -> Memory:
        with allocation.intercepted(None, None):  # fn may itself call gpurt.
            given = fn(nbytes, streams.public(stream))
        is_buffer = isinstance(given, Buffer)
        view = importing.view(given.view(given.nbytes, "uint8") if is_buffer else given, "the allocation")
        if view.device is not stream.device or view.nbytes < nbytes or view.address % ALIGNMENT or not view.is_dense():
            raise ValueError(
                f"the allocator must return {nbytes} dense bytes on {stream.device}, aligned to {ALIGNMENT}, "
                f"but gave {view} at {view.address:#x}"
            )
        view.check_writable("the allocation")
        memory = view.memory.part(view.address, nbytes)
        if is_buffer:  # The user may watch for the end of that object's life.
            memory.owner = memory.owner, given
        return memory

    with allocation.intercepted(provide, allocation.REDZONES.get()):
        yield
