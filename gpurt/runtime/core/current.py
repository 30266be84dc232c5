"""Which stream a call runs on."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from gpurt.runtime.core.stream_state import StreamState

if TYPE_CHECKING:
    from gpurt.runtime.core.devices import Device
    from gpurt.runtime.core.frameworks import Framework
    from gpurt.runtime.core.memory import Memory

StreamLike: TypeAlias = Any  # a Stream, a framework's stream, a raw handle or None

ENTERED: ContextVar[tuple[StreamState, ...]] = ContextVar("gpurt_streams", default=())  # the innermost first


def enclosing(device: Device) -> StreamState | None:
    for entered in ENTERED.get():
        if entered.device is device:
            return entered
    return None


def resolve(stream: StreamLike, device: Device, operands: Iterable[Memory] = ()) -> StreamState:
    """``stream``, else the enclosing one, else that of the operands' framework, else the default."""
    return resolve_for(stream, device, next((memory.framework for memory in operands if memory.framework), None))


def resolve_for(stream: StreamLike, device: Device, framework: Framework | None) -> StreamState:
    chosen = enclosing(device) if stream is None else getattr(stream, "internal", stream)
    if chosen is None:
        return framework.current_stream(device) if framework else device.internal.default_stream
    if type(chosen) is not StreamState:
        return device.internal.borrow(stream if type(stream) is int else _foreign_handle(stream))
    if chosen.device is not device:
        raise ValueError(f"the stream is on {chosen.device}, but the operands are on {device}")
    chosen.check_open()
    return chosen


def _foreign_handle(stream: Any) -> int:
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return int(stream.cuda_stream)
    if hasattr(stream, "ptr") and hasattr(stream, "synchronize"):  # CuPy
        return int(stream.ptr)
    if hasattr(stream, "getPtr") or (hasattr(stream, "__index__") and not isinstance(stream, bool)):
        return int(stream)
    raise TypeError(f"stream must be a gpurt, PyTorch or CuPy stream or a raw handle, not {type(stream).__name__}")
