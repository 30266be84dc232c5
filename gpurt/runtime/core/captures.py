"""What the captures under way have recorded, gpurt's own and other libraries' alike."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpurt.errors import UnsupportedError
from gpurt.runtime.core.resource import is_open

if TYPE_CHECKING:
    from gpurt.runtime.core.memory import Memory
    from gpurt.runtime.core.stream_state import StreamState

# For each capturing stream, the spans of memory that its recorded work writes. Tensors have only addresses to go by.
PENDING_WRITES: dict[StreamState, set[tuple[int, int]]] = {}
os.register_at_fork(after_in_child=PENDING_WRITES.clear)

# Another library does not say when it destroys a graph, so these stay until the process ends.
_held_for_graphs: dict[int, Any] = {}


def record(stream: StreamState, used: Sequence[Memory], writes: Sequence[Memory]) -> None:
    """Note work that a capturing stream records instead of running."""
    if not stream.capture:
        for memory in used:
            if memory.usage.is_internal:
                _held_for_graphs[id(memory.owner)] = memory.owner
    if not stream.transient:  # A raw handle may be destroyed at any time, so nobody could ask if its capture is over.
        spans = PENDING_WRITES.setdefault(stream, set())
        for memory in writes:
            spans.add((memory.address, memory.address + memory.nbytes))


def refuse_pending(used: Sequence[Memory]) -> None:
    """Raise if a capture writes any of this memory, since work that runs now would come before that write."""
    for stream, spans in PENDING_WRITES.copy().items():
        if not stream.capture and (not is_open(stream) or not stream.is_capturing()):
            PENDING_WRITES.pop(stream, None)
        elif any(max(low, b.address) < min(high, b.address + b.nbytes) for low, high in spans.copy() for b in used):
            raise UnsupportedError(
                f"the capture on {stream} writes this array, and has not run yet; use that stream, "
                "or join the capture with other_stream.wait(stream.record())"
            )
