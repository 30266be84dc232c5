"""Script: a traced call, which serves every later call that has its pattern and passes its guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gpurt import layout
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.operands.outputs import Output
from gpurt.runtime import Array, Device, Queue, StreamLike, View
from gpurt.runtime.arrays import tensors
from gpurt.runtime.core import allocation, current
from gpurt.runtime.core.frameworks import TORCH
from gpurt.runtime.core.memory import Memory, TensorOwner
from gpurt.runtime.core.ordering import UNTRACKED, Ordered, Usage, is_settled

SCRATCH_ALIGNMENT = 512  # as the pools align a block


class Work(NamedTuple):
    run: Callable[[Any, Queue], None]  # given the result to fill
    is_traceable: bool


class Call(NamedTuple):
    """A call whose operands have passed their checks. Its arrays may be real, or stand-ins."""

    op: str
    device: Device
    inputs: dict[str, View]
    output: Output
    out: Any  # as the caller gave it
    choose: Callable[[Queue], Work]


# What a script works out for one set of sizes. It is a plain tuple, which is quicker to make than a named one.
Bound: TypeAlias = tuple[
    Callable[..., None],  # enqueues the work, given the stream, its handle and every address
    tuple[tuple[int, int], ...],  # for each array, the offsets of its first byte and past its last
    tuple[tuple[Ints, Ints, int], ...],  # for each array, its shape, strides and item size
    tuple[tuple[int, Ints, Ints, DType], ...],  # for each result to allocate, its bytes, shape, strides and type
    Ints,  # the bytes in each piece of scratch
    Ints,  # the offset of each piece in one block, and then that block's size
    Callable[[Sequence[Array]], Any],  # makes the caller's result of its parts
]


class Script:
    """``reads``, ``writes`` and ``apart`` hold positions among the call's arrays, which are tensors or Arrays."""

    def __init__(
        self,
        device: Device,
        bind: Callable[[Sequence[Any]], Bound | None],
        arrays: Sequence[Any],
        reads: Ints,
        writes: Ints,
        apart: tuple[tuple[int, int], ...],
        kept: tuple[Memory, ...],
        has_counters: bool,
    ) -> None:
        self.bind, self._device, self._writes, self._apart = bind, device, writes, apart
        self._kept, self._has_counters = kept, has_counters
        is_tensor = [type(each) is not Array for each in arrays]
        self._tensors = [index for index in (*reads, *writes) if is_tensor[index]]
        self._tensor_reads, self._array_reads = (
            [at for at in reads if is_tensor[at] is each] for each in (True, False)
        )
        self._array_writes = [index for index in writes if not is_tensor[index]]
        self._types = {index: tensors.dtype_of(arrays[index]) for index in writes if is_tensor[index]}
        self._torch = None if device.internal.is_host or not self._tensors else TORCH
        frameworks = (
            self._torch if is_tensor[at] else arrays[at].internal.memory.framework for at in (*reads, *writes)
        )
        self._framework = next(filter(None, frameworks), None)

    def admits(self, bound: Bound, arrays: Sequence[Any], addresses: Sequence[int]) -> bool:
        """Make the checks that depend on more than sizes. If one fails, the slow path reports it."""
        spans = bound[1]
        for index in self._tensors:
            storage = arrays[index].untyped_storage()
            if spans[index][1] and addresses[index] + spans[index][1] > storage.data_ptr() + storage.nbytes():
                return False
        for first, second in self._apart:
            distance = addresses[second] - addresses[first]
            are_near = spans[first][0] - spans[second][1] < distance < spans[first][1] - spans[second][0]
            if are_near and layout.overlap(bound[2][first], bound[2][second], distance):
                return False
        return not (self._types and any(tensors.tracks_gradient(arrays[index]) for index in self._types))

    def run(self, bound: Bound, arrays: list[Any], addresses: list[int], stream_like: StreamLike) -> Any:
        """Get the result and the scratch, and enqueue the work. It adds their addresses to the list."""
        enqueue, spans, layouts, results, pieces, offsets, publish = bound
        stream = current.resolve_for(stream_like, self._device, self._framework)
        parts, writes = [], []
        for index in self._writes:
            if index in self._types:
                memory = self._memory(arrays[index], addresses[index], spans[index])
                arrays[index] = Array(View(memory, addresses[index], *layouts[index][:2], self._types[index]))
            parts.append(arrays[index])
        for nbytes, shape, strides, dtype in results:
            writes.append(memory := stream.obtain(nbytes, "a result"))
            addresses.append(memory.address)
            parts.append(Array(View(memory, memory.address, shape, strides, dtype)))
        if pieces and allocation.is_watched():
            writes += (scratch := [stream.obtain(nbytes) for nbytes in pieces])
            addresses += [memory.address for memory in scratch]
        elif pieces:
            writes.append(memory := stream.obtain(offsets[-1]))
            addresses += [memory.address + offset for offset in offsets[:-1]]
        if self._has_counters:
            addresses.append((memory := stream.counters()).address)
            if memory.usage is not UNTRACKED:
                writes.append(memory)

        reads = [*self._kept]
        for index in self._array_reads:
            reads.append(arrays[index].internal.memory)
        for index in self._array_writes:
            writes.append(arrays[index].internal.memory)
        # Tensors that are used on their own stream need no ordering, and so no Memory.
        if (not self._torch or self._torch.current_stream(self._device) is stream) and is_settled(
            stream, reads, writes
        ):
            enqueue(stream, stream.handle, *addresses)
        else:
            reads += [self._memory(arrays[index], addresses[index], spans[index]) for index in self._tensor_reads]
            writes += [arrays[index].internal.memory for index in self._types]
            with Ordered(stream, reads, writes):
                enqueue(stream, stream.handle, *addresses)
        for index in self._writes:
            arrays[index].internal.memory.note_write()
        return publish(parts)

    def _memory(self, tensor: Any, address: int, span: tuple[int, int]) -> Memory:
        """A tensor has no negative strides, so its span starts at its address."""
        return Memory(
            self._device, address, span[1], TensorOwner(tensor, tensor.untyped_storage()), Usage(), self._torch
        )
