"""Gives each stream its own library handles. One handle on two streams at once can deadlock."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, TypeVar, cast

from gpurt.errors import UnsupportedError
from gpurt.forks import freed_in_children
from gpurt.libraries.blaslt import BlasLt
from gpurt.libraries.handle import Handle, MissingLibraryError
from gpurt.runtime.core import scratch
from gpurt.runtime.core.resource import Owned

if TYPE_CHECKING:
    from gpurt.runtime.core.devices import Device
    from gpurt.runtime.core.stream_state import StreamState

H = TypeVar("H", bound=Handle)

_SPARES = 2  # of a kind that cannot be made during a capture

_leasing = freed_in_children(threading.RLock())


def of(stream: StreamState, kind: type[H]) -> H:
    kept = stream.kept
    if stream.capture and kind.owns_memory(stream.device.internal.backend):  # The graph may be launched on any stream.
        kept = scratch.kept_by(stream)
    if kind not in kept:
        with _leasing:
            if kind not in kept:
                idle = _stock(stream.device, kind, 1)
                handle = idle.pop()
                handle.attach(stream.handle)
                # Handles are reused. Destroying one would wait for the device, and a graph may still need it.
                kept[kind] = Owned(handle, idle.append)
    return cast(H, kept[kind].handle)


def for_planning(device: Device, kind: type[H]) -> H:
    """A handle to ask questions of. It never runs anything."""
    return of(device.internal.side_stream, kind)


def none_being_made(device: Device) -> contextlib.AbstractContextManager[object]:
    """Hold back other threads' new handles while a capture begins or ends, since one could break it."""
    return _leasing if BlasLt.breaks_captures(device.internal.backend) else contextlib.nullcontext()


def prepare_for_capture(device: Device) -> None:
    if BlasLt.breaks_captures(device.internal.backend) and not device.internal.is_capturing():
        with _leasing, contextlib.suppress(MissingLibraryError):
            for_planning(device, BlasLt)
            _stock(device, BlasLt, 0)


def _stock(device: Device, kind: type[Handle], needed: int) -> list[Handle]:
    idle = device.internal.idle_handles.setdefault(kind, [])
    if kind.breaks_captures(device.internal.backend):
        if not device.internal.is_capturing():
            needed += _SPARES
        elif len(idle) < needed:
            raise UnsupportedError(
                f"no {kind.__name__.lower()} handle can be made during a capture; "
                "run one matmul before it, or choose the blas implementation"
            )
    while len(idle) < needed:
        idle.append(kind(device.internal.backend, device.internal.driver))
    return idle
