"""A range of memory, who owns it, and Buffer, its public face."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from gpurt.dtypes import DTypeLike
from gpurt.runtime.core.ordering import Usage
from gpurt.runtime.core.resource import Resource

if TYPE_CHECKING:
    from gpurt.runtime.arrays.array import Array
    from gpurt.runtime.core.devices import Device
    from gpurt.runtime.core.frameworks import Framework

ALIGNMENT = 16  # what kernels need of results and scratch, and the most that planning knows of any address


class TensorOwner(NamedTuple):
    """What keeps a PyTorch tensor's memory alive. It has the storage too, because ``tensor.data = ...`` swaps that."""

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


class Memory:
    """A range of memory, and the streams that use it. Dropping the last reference to its owner frees it."""

    __slots__ = ("__weakref__", "address", "device", "framework", "nbytes", "owner", "pinned", "usage")

    def __init__(
        self, device: Device, address: int, nbytes: int, owner: Any, usage: Usage, framework: Framework | None = None
    ) -> None:
        self.device, self.address, self.nbytes = device, address, nbytes
        self.owner = owner  # None once it is closed
        self.usage = usage
        self.framework = framework  # the one whose tensor this is
        self.pinned = False

    def part(self, address: int, nbytes: int) -> Memory:
        """Some of the same memory, which stays when this is closed."""
        part = Memory(self.device, address, nbytes, self.owner, self.usage, self.framework)
        part.pinned = self.pinned
        return part

    def check_open(self) -> None:
        if self.owner is None:
            raise ValueError("this Buffer is closed")
        if type(self.owner) is TensorOwner and not self.owner.holds(self.address, self.nbytes):
            raise ValueError("the storage of the tensor that this array views has been resized; view the tensor again")

    def note_write(self) -> None:
        """Raise a tensor's version, so that autograd refuses a backward pass that needs its earlier values."""
        if type(self.owner) is TensorOwner:
            sys.modules["torch"].autograd.graph.increment_version(self.owner.tensor)


class Loan(Resource):
    """Holds an object that knows nothing of streams until the work that uses it is done."""

    def __init__(self, device: Device, lent: Any, usage: Usage) -> None:
        self._device, self._lent, self._usage = device, lent, usage
        super().__init__()

    def _release(self) -> None:
        self._device.internal.retire(self._lent, self._usage.marks())


def keeper(device: Device, lent: Any) -> Memory:
    """Stands for code or a plan among a launch's reads, so that streams and graphs keep it as they do memory."""
    usage = Usage(is_internal=True)
    return Memory(device, 0, 0, Loan(device, lent, usage), usage)


class Buffer:
    """A range of memory, from ``Device.allocate`` or ``Module.symbol``.

    It has ``nbytes`` bytes on ``device``, or on the host if it is ``pinned``. The memory is freed, in stream order,
    once the buffer and its views are dropped or it is closed.
    """

    __slots__ = ("__weakref__", "device", "internal", "nbytes", "pinned")

    def __init__(self, memory: Memory) -> None:
        self.internal, self.device, self.nbytes, self.pinned = memory, memory.device, memory.nbytes, memory.pinned

    @property
    def ptr(self) -> int:
        """The address of the first byte. It raises ValueError if the buffer is closed."""
        self.internal.check_open()
        return self.internal.address

    def view(self, shape: int | Iterable[int], dtype: DTypeLike) -> Array:
        """Return an array in C order over the start of this memory. It raises ValueError if that does not fit."""
        from gpurt.runtime.arrays import array  # Arrays are built on buffers.

        return array.over(self.internal, shape, dtype)

    def close(self) -> None:
        """Free the memory, once no graph or exported tensor uses it. Using it or its views then raises ValueError."""
        self.internal.owner = None

    def __repr__(self) -> str:
        return f"Buffer({self.nbytes} bytes, {'pinned for ' * self.pinned}{self.device})"
