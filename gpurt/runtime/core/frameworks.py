"""PyTorch's and CuPy's streams. gpurt never imports either: a caller who has their arrays already did."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from gpurt import private
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.ordering import Usage

if TYPE_CHECKING:
    from gpurt.runtime.core.devices import Device
    from gpurt.runtime.core.stream_state import StreamState


class Framework(Protocol):
    def is_running(self) -> bool:
        """Whether it has been imported and may have used a GPU."""

    def current_stream(self, device: Device) -> StreamState: ...


class _Torch:
    def is_running(self) -> bool:
        return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())

    @functools.cached_property
    def _current_handle(self) -> Callable[[int], int]:
        return private.current_stream_getter(sys.modules["torch"])

    def current_stream(self, device: Device) -> StreamState:
        if not (handle := self._current_handle(device.index)):
            return device.internal.default_stream
        stream, torch = device.internal.borrow(handle), sys.modules["torch"]
        # Its own streams live as long as it does. An ExternalStream has its handle for an id.
        if stream.transient and torch.cuda.current_stream(device.index).stream_id != handle:
            stream.vouch(torch)
        return stream

    def allocate(self, stream: StreamState, nbytes: int) -> Memory:
        """A Provider of memory from PyTorch's allocator, for its current stream."""
        torch, device, is_host = sys.modules["torch"], stream.device, stream.device.internal.is_host
        tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu" if is_host else device.index)
        return Memory(device, tensor.data_ptr(), nbytes, tensor, Usage(stream), None if is_host else self)


class _CuPy:
    def is_running(self) -> bool:
        return "cupy" in sys.modules

    def current_stream(self, device: Device) -> StreamState:
        cuda = sys.modules["cupy"].cuda
        theirs = cuda.get_current_stream(device.index)
        stream = device.internal.borrow(theirs.ptr)
        if stream.transient and type(theirs) is cuda.Stream and theirs is not cuda.Stream.ptds:
            stream.vouch(theirs)
        return stream


TORCH, CUPY = _Torch(), _CuPy()


def current_streams(device: Device) -> list[StreamState]:
    """The streams on which another library is likely to use an array that it is given now."""
    running: list[Framework] = [framework for framework in (TORCH, CUPY) if framework.is_running()]
    return [framework.current_stream(device) for framework in running] or [device.internal.default_stream]
