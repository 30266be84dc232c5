"""Scratch memory that a stream keeps between calls. A graph may be launched on any stream, so it gets its own."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from gpurt.forks import freed_in_children
from gpurt.layout import round_up
from gpurt.runtime import buffers

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.streams import Stream

_COUNTER_BYTES = 64
_WORKSPACE_ALIGNMENT = 256

_keeping = freed_in_children(threading.RLock())


def zeroed_counters(stream: Stream) -> tuple[int, list[Buffer]]:
    """The address of a few zero words for a kernel that leaves them zero, and what to list as its writes."""
    if stream._is_capturing():
        buffer, address = buffers.obtain(stream, _COUNTER_BYTES, "scratch")
        buffers.fill(stream, buffer, address, _COUNTER_BYTES)
        return address, [buffer]
    with _keeping:
        if "counters" not in stream._kept:
            buffer = buffers.allocate(stream, _COUNTER_BYTES)
            buffers.fill(stream, buffer, buffer.ptr, _COUNTER_BYTES)
            _keep(stream, "counters", buffer)
        return stream._kept["counters"].ptr, []


def workspace(stream: Stream, nbytes: int, most: int) -> tuple[int, list[Buffer]]:
    """The address of a library's workspace, and what to list as the call's writes. None needs more than ``most``."""
    if not nbytes:
        return 0, []
    if stream._graph:  # one for all the graph's calls on this stream
        kept: dict[str, tuple[int, list[Buffer]]] = stream._graph._kept.setdefault(stream.handle, {})
        if "workspace" not in kept:
            kept["workspace"] = own_workspace(stream, most)
        return kept["workspace"]
    if buffers.is_intercepted() or stream._is_capturing():
        return own_workspace(stream, nbytes)
    return lasting(stream, "workspace", most), []


def lasting(stream: Stream, name: str, nbytes: int) -> int:
    """The address of the memory that the stream keeps under this name. The first call allocates it."""
    with _keeping:
        if name not in stream._kept:
            _keep(stream, name, buffers.allocate(stream, nbytes))
        buffer: Buffer = stream._kept[name]
        return buffer._ptr


def own_workspace(stream: Stream, nbytes: int) -> tuple[int, list[Buffer]]:
    """A workspace for one call, for a library whose needs have no bound."""
    buffer, address = buffers.obtain(stream, nbytes + _WORKSPACE_ALIGNMENT - buffers.ALIGNMENT, "workspace")
    return round_up(address, _WORKSPACE_ALIGNMENT), [buffer]


def _keep(stream: Stream, name: str, buffer: Buffer) -> None:
    buffer._usage.writer = None  # the stream frees it, and a reference back would keep the stream alive
    stream._kept[name] = buffer
