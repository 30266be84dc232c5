"""Scratch memory that a stream keeps between calls. A graph may be launched on any stream, so it gets its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpurt.forks import freed_in_children
from gpurt.layout import round_up
from gpurt.runtime.core import allocation
from gpurt.runtime.core.memory import ALIGNMENT, Memory
from gpurt.runtime.core.ordering import UNTRACKED

if TYPE_CHECKING:
    from gpurt.runtime.core.stream_state import StreamState

_COUNTER_BYTES = 64
WORKSPACE_ALIGNMENT = 256

_keeping = freed_in_children(threading.RLock())


def kept_by(stream: StreamState) -> dict[Any, Any]:
    """What the stream keeps, or during gpurt's own capture, what the graph keeps for it."""
    return stream.capture.kept.setdefault(stream.handle, {}) if stream.capture else stream.kept


def counters(stream: StreamState, capturing: bool | None = None) -> Memory:
    """``capturing`` says whether the stream is, if the caller has already asked."""
    if capturing is False and "counters" in stream.kept:
        return stream.kept["counters"]  # type: ignore[no-any-return]

    if not stream.in_foreign_capture():
        return _lasting(stream, "counters", lambda: _zeroed(stream, _allocate(stream, _COUNTER_BYTES)))
    # Another library's graph may be launched on any stream, and for ever. Zeroing them here would add a node to it.
    side = stream.device.internal.side_stream
    with _keeping:
        if not side.kept.get("spare counters"):
            block = _zeroed(side, allocation.allocate(side, 1024 * _COUNTER_BYTES, capturing=False))
            side.synchronize()
            side.kept.setdefault("counter blocks", []).append(block)
            side.kept["spare counters"] = list(range(block.address, block.address + block.nbytes, _COUNTER_BYTES))
        return Memory(stream.device, side.kept["spare counters"].pop(), _COUNTER_BYTES, side, UNTRACKED)


def _zeroed(stream: StreamState, memory: Memory) -> Memory:
    stream.fill(memory, memory.address, memory.nbytes)
    return memory


def workspace(stream: StreamState, nbytes: int, most: int) -> tuple[int, list[Memory]]:
    """The address of a library's workspace, and what to list as the call's writes. None needs more than ``most``."""
    is_intercepted = allocation.PROVIDER.get() or allocation.REDZONES.get()
    if not stream.capture and (is_intercepted or stream.is_capturing()):
        memory = stream.obtain(nbytes + WORKSPACE_ALIGNMENT - ALIGNMENT, "workspace")
        return round_up(memory.address, WORKSPACE_ALIGNMENT), [memory]
    memory = _lasting(stream, "workspace", lambda: _allocate(stream, most + WORKSPACE_ALIGNMENT - ALIGNMENT))
    return round_up(memory.address, WORKSPACE_ALIGNMENT), [memory] if stream.capture else []


def _allocate(stream: StreamState, nbytes: int) -> Memory:
    return stream.obtain(nbytes, "workspace") if stream.capture else allocation.allocate(stream, nbytes, False)


def _lasting(stream: StreamState, name: str, make: Callable[[], Memory]) -> Memory:
    """The first call makes it."""
    kept = kept_by(stream)
    if name not in kept:
        with _keeping:
            if name not in kept:
                memory = make()
                if not stream.capture:  # The stream frees it, and a reference back would keep the stream alive.
                    memory.usage.writer, memory.usage = None, UNTRACKED
                kept[name] = memory
    found: Memory = kept[name]
    return found
