"""What the captures under way have recorded, gpurt's own and other libraries' alike."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpurt.errors import UnsupportedError

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.streams import Stream

# For each capturing stream, the spans of memory that its recorded work writes. Tensors have only addresses to go by.
PENDING_WRITES: dict[Stream, set[tuple[int, int]]] = {}
os.register_at_fork(after_in_child=PENDING_WRITES.clear)

# Another library does not say when it destroys a graph, so these stay until the process ends.
_held_for_graphs: dict[int, Any] = {}


def record(stream: Stream, used: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
    """Note work that a capturing stream records instead of running."""
    if not stream._graph:
        _held_for_graphs.update((id(each._owner), each._owner) for each in used if each._usage.is_internal)
    if not stream._transient:  # A raw handle may be destroyed at any time, so nobody could ask if its capture is over.
        PENDING_WRITES.setdefault(stream, set()).update((each._ptr, each._ptr + each.nbytes) for each in writes)


def refuse_pending(buffers: Sequence[Buffer]) -> None:
    """Raise if a capture writes any of this memory, since work that runs now would come before that write."""
    for stream, spans in PENDING_WRITES.copy().items():
        if not stream._graph and (stream._process is None or not stream._is_capturing()):
            PENDING_WRITES.pop(stream, None)
        elif any(max(low, b._ptr) < min(high, b._ptr + b.nbytes) for low, high in spans.copy() for b in buffers):
            raise UnsupportedError(
                f"the capture on {stream} writes this array, and has not run yet; use that stream, "
                "or join the capture with other_stream.wait(stream.record())"
            )
