"""What gpurt knows of PyTorch and CuPy. It never imports them: a caller who has their arrays already did."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gpurt import backends
from gpurt.runtime import devices, streams

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.buffers import Allocator
    from gpurt.runtime.devices import Device
    from gpurt.runtime.streams import Stream

LOWEST_ADDRESS = 1 << 32  # a tensor below it is empty, or has lost its storage


class Framework(Protocol):
    def is_running(self) -> bool:
        """Whether it has been imported and may have used a GPU."""

    def current_stream(self, device: Device) -> Stream: ...


class TensorMemory(NamedTuple):
    """What keeps a tensor's memory alive. It has the storage too, because ``tensor.data = ...`` swaps that."""

    tensor: Any
    storage: Any

    def holds(self, address: int, nbytes: int) -> bool:
        """Whether the storage has these bytes. Its ``resize_`` moves it, and leaves its tensors' shapes as they are."""
        if not nbytes:
            return True
        try:
            start: int = self.storage.data_ptr()
        except RuntimeError:  # A wrapper subclass has a storage with no memory behind it.
            return False
        return 0 < start <= address <= start + int(self.storage.nbytes()) - nbytes


class _Torch:
    def __init__(self) -> None:
        self._devices: dict[Any, Device] = {}
        self._gpus: dict[int, Device] = {}
        self.tensor_types: set[type] = set()  # the plain ones, once a tensor has been seen

    def is_running(self) -> bool:
        return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())

    def current_stream(self, device: Device) -> Stream:
        torch = sys.modules["torch"]
        stream = streams.borrow(device, torch._C._cuda_getCurrentRawStream(device.index))  # the public call is slow
        # Its own streams live as long as it does. An ExternalStream has its handle for an id.
        if stream._transient and torch.cuda.current_stream(device.index).stream_id != stream.handle:
            stream._vouch(torch)
        return stream

    def stream_of(self, tensor: Any) -> Stream:
        """The current one of its GPU. It raises KeyError unless ``device`` has been asked for that GPU."""
        device = self._gpus[index := tensor.get_device()]
        if not (handle := self._raw_stream(index)):
            return device._default_stream
        known = device._streams.get(handle)
        return known if known and not known._transient else self.current_stream(device)

    def matcher(self, tensors: Sequence[Any]) -> Callable[..., bool]:
        """Says whether as many other tensors, all distinct, differ from these only in their memory."""
        if not tensors:
            return lambda: True
        guards = sys.modules["torch"]._C._dynamo.guards  # torch.compile's own, which are in C++
        check: Callable[..., bool] = guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        return check

    def tracks_gradient(self, x: Any) -> bool:
        return getattr(x, "requires_grad", False) and bool(sys.modules["torch"].is_grad_enabled())

    def note_write(self, tensor: Any) -> None:
        """Autograd then refuses a backward pass that needs the tensor's earlier values."""
        sys.modules["torch"].autograd.graph.increment_version(tensor)

    def allocate(self, nbytes: int, stream: Stream) -> Any:
        torch, device = sys.modules["torch"], stream.device
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu" if device._is_host else device.index)

    def device(self, theirs: Any) -> Device:
        if (found := self._devices.get(theirs)) is None:
            if theirs.type not in ("cpu", "cuda"):
                raise TypeError(f"this tensor is on PyTorch's {theirs.type} device, for which gpurt has no back end")
            torch = sys.modules["torch"]
            self.tensor_types.update((torch.Tensor, torch.nn.Parameter))
            name = "cpu" if theirs.type == "cpu" else "hip" if torch.version.hip else "cuda"
            found = self._devices[theirs] = devices.at(backends.BY_NAME[name], theirs.index or 0)
            if name != "cpu":
                self._raw_stream = torch._C._cuda_getCurrentRawStream
                self._gpus[found.index] = found
        return found

    def source_of(self, array: Array) -> Any:
        """The tensor that an Array views, or None."""
        owner = array._buffer._owner
        return owner.tensor if type(owner) is TensorMemory else None


class _CuPy:
    def is_running(self) -> bool:
        return "cupy" in sys.modules

    def current_stream(self, device: Device) -> Stream:
        cuda = sys.modules["cupy"].cuda
        theirs = cuda.get_current_stream(device.index)
        stream = streams.borrow(device, theirs.ptr)
        if stream._transient and type(theirs) is cuda.Stream and theirs is not cuda.Stream.ptds:
            stream._vouch(theirs)
        return stream


TORCH, CUPY = _Torch(), _CuPy()


def address_on(x: Any, stream: Stream) -> int:
    """That of a plain array whose framework is using ``stream`` itself, so that it needs no ordering. Otherwise 0."""
    if type(x) in TORCH.tensor_types:
        is_plain = x.is_cuda and x.is_contiguous() and TORCH.stream_of(x) is stream and not (x.is_neg() or x.is_conj())
        is_whole = is_plain and TensorMemory(x, x.untyped_storage()).holds(x.data_ptr(), x.nbytes)
        return int(x.data_ptr()) if is_whole else 0
    if (cupy := sys.modules.get("cupy")) and type(x) is cupy.ndarray and not stream.device._is_host:
        return (
            x.data.ptr
            if x.data.device_id == stream.device.index and CUPY.current_stream(stream.device) is stream
            else 0
        )
    return 0


def current_streams(device: Device) -> list[Stream]:
    """The streams on which another library is likely to use an array that it is given now."""
    running: list[Framework] = [framework for framework in (TORCH, CUPY) if framework.is_running()]
    return [framework.current_stream(device) for framework in running] or [device._default_stream]


def capture_allocator(stream: Stream) -> Allocator | None:
    """Memory that lives as long as the graph that another library is capturing, if it offers such."""
    if TORCH.is_running() and TORCH.current_stream(stream.device) is stream:
        return TORCH.allocate
    return None
