"""Script: a traced call, which serves every later call that has its pattern and passes its guards."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gpurt import layout
from gpurt.dispatch.reading import Constant
from gpurt.layout import Ints
from gpurt.operands import Spec
from gpurt.operands.outputs import Output
from gpurt.runtime import Array, Device, Queue, StreamLike, View
from gpurt.runtime.arrays import tensors
from gpurt.runtime.core import allocation, captures, scratch
from gpurt.runtime.core.allocation import obtain
from gpurt.runtime.core.current import ENTERED, resolve_for
from gpurt.runtime.core.events import Event
from gpurt.runtime.core.frameworks import TORCH
from gpurt.runtime.core.memory import Memory, TensorOwner
from gpurt.runtime.core.ordering import Ordered, Usage, is_settled, run_away
from gpurt.runtime.core.stream_state import StreamState

SCRATCH_ALIGNMENT = 512  # as the pools align a block


class NewTensors(Constant):
    """As a call's ``out``, it asks for new PyTorch tensors in place of Arrays. That is quicker than given ones.

    ``order`` lists their axes from slowest to fastest, and is C order by default. Make each once.
    """

    def __init__(self, order: Ints | None = None) -> None:
        self._order = order

    def specs(self, output: Output) -> list[Spec]:
        return [Spec.dense(part.shape, part.dtype, self._order) for part in output.parts]


def as_tensor(spec: Spec) -> tuple[int, Ints, Ints, Any]:
    """The bytes, shape, strides and type of a dense result, as PyTorch takes them."""
    shape, strides, dtype, _ = spec
    steps = tuple([stride // dtype.itemsize for stride in strides])
    return math.prod(shape) * dtype.itemsize, shape, steps, getattr(sys.modules["torch"], dtype.name)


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
    unread: int = 0  # how many other arrays were given, whose values do not matter


# What a script works out for one set of sizes. It is a plain tuple, which is quicker to make than a named one.
Bound: TypeAlias = tuple[
    Callable[..., None],  # enqueues the work, given the stream, its handle and every address
    tuple[tuple[int, int], ...],  # for each array, the offsets of its first byte and past its last
    tuple[tuple[Ints, Ints, int], ...],  # for each array, its shape, strides and item size
    tuple[tuple[int, Ints, Ints, Any], ...],  # for each result to allocate, its bytes, shape, strides and type
    Ints,  # the bytes in each piece of scratch
    Ints,  # the offset of each piece in one block, and then that block's size
    Callable[[Sequence[Array]], Any],  # makes the caller's result of its parts
]


class Roles(NamedTuple):
    """Positions among a call's arrays, which are tensors or Arrays."""

    reads: Ints
    writes: Ints
    apart: tuple[tuple[int, int], ...]  # pairs that must not overlap


class Script:
    """``kept`` is other memory that its steps read. If it ``makes_tensors``, its results are PyTorch's."""

    def __init__(
        self,
        device: Device,
        bind: Callable[[Sequence[Any]], Bound | None],
        arrays: Sequence[Any],
        roles: Roles,
        kept: tuple[Memory, ...],
        has_counters: bool,
        makes_tensors: bool,
    ) -> None:
        self.bind, self._device, (reads, writes, self._apart) = bind, device, roles
        self._given, self._kept, self._has_counters = writes, kept, has_counters
        self._new_tensor = tensors.maker(device) if makes_tensors else None
        self._new_bytes = tensors.bytes_maker(device) if makes_tensors else None
        self._tensors = [index for index in reads + writes if type(arrays[index]) is not Array]
        self._tensor_reads = [index for index in reads if index in self._tensors]
        self._array_reads = [index for index in reads if index not in self._tensors]
        self._tensor_writes = {index: tensors.dtype_of(arrays[index]) for index in writes if index in self._tensors}
        self._torch = TORCH if (self._tensors or makes_tensors) and not device.internal.is_host else None
        frameworks = (
            self._torch if at in self._tensors else arrays[at].internal.memory.framework for at in reads + writes
        )
        self._framework = next(filter(None, frameworks), self._torch)

    def admits(self, bound: Bound, arrays: Sequence[Any], addresses: Sequence[int]) -> bool:
        """Make the checks that depend on more than sizes. If one fails, the slow path reports it."""
        spans = bound[1]
        for index in self._tensors:
            storage, end = arrays[index].untyped_storage(), spans[index][1]
            if end and addresses[index] + end > storage.data_ptr() + storage.nbytes():
                return False
        for first, second in self._apart:
            distance = addresses[second] - addresses[first]
            are_near = spans[first][0] - spans[second][1] < distance < spans[first][1] - spans[second][0]
            if are_near and layout.overlap(bound[2][first], bound[2][second], distance):
                return False
        return not (self._tensor_writes and any(tensors.tracks_gradient(arrays[at]) for at in self._tensor_writes))

    def run(self, bound: Bound, arrays: list[Any], addresses: list[int], stream_like: StreamLike) -> Any:
        """Get the result and the scratch, add their addresses to the list, and enqueue the work."""
        enqueue, spans, layouts, results, pieces, offsets, publish = bound
        stream = home = self._torch.current_stream(self._device) if self._torch else None
        if not stream or stream_like is not None or ENTERED.get() or self._framework is not self._torch:
            stream = resolve_for(stream_like, self._device, self._framework)
        capturing = stream.is_capturing()
        parts: list[Any] = []
        reads, writes = [*self._kept], []
        for index in self._array_reads:
            reads.append(arrays[index].internal.memory)
        for index in self._given:
            if dtype := self._tensor_writes.get(index):
                memory = self._memory(arrays[index], spans[index][1])
                arrays[index] = Array(View(memory, addresses[index], *layouts[index][:2], dtype))
            else:
                writes.append(arrays[index].internal.memory)
            parts.append(arrays[index])
        for nbytes, shape, strides, dtype in results:
            if self._new_tensor:
                parts.append(tensor := self._new_tensor(shape, strides, dtype=dtype))
                addresses.append(tensor.data_ptr())
            else:
                writes.append(memory := obtain(stream, nbytes, "a result", capturing))
                parts.append(Array(View(memory, memory.address, shape, strides, dtype)))
                addresses.append(memory.address)
        if self._has_counters:
            addresses.append((memory := scratch.counters(stream, capturing)).address)
            if stream.capture:
                writes.append(memory)

        # On their own stream tensors need no ordering, and so no Memory. Neither does scratch.
        is_home = not home or home is stream
        is_simple = not (capturing or captures.PENDING_WRITES) and is_settled(stream, reads, writes)
        borrowed = pieces and is_simple and is_home and allocation.borrow(stream, offsets[-1])
        if borrowed:
            addresses += map(borrowed[0].__add__, offsets[:-1])
        elif pieces and self._new_bytes and stream is home and not stream.capture and allocation.is_pytorchs():
            block = self._new_bytes(offsets[-1])  # PyTorch's allocator orders its reuse.
            addresses += map(block.data_ptr().__add__, offsets[:-1])
        elif pieces:
            writes += (own := _obtain_scratch(stream, pieces, offsets, capturing, addresses))
            is_simple = is_simple and is_settled(stream, (), own)

        if is_simple and is_home:
            try:
                enqueue(stream, stream.handle, *addresses)
            finally:
                if borrowed:
                    stream.blocks.keep(stream, *borrowed)
                if stream.transient:
                    stream.latest = Event(stream, timed=False)
        elif is_simple and home and home.is_plain():
            owners = [arrays[index].untyped_storage() for index in self._tensor_reads], parts
            run_away(stream, home, owners, lambda: enqueue(stream, stream.handle, *addresses))
        else:
            if captures.PENDING_WRITES and not capturing:  # Only then do the tensors' addresses matter.
                reads += [self._memory(arrays[index], spans[index][1]) for index in self._tensor_reads]
            elif self._tensor_reads and (stream.capture or not is_home):  # One Memory keeps and orders them all.
                owner = [(arrays[index], arrays[index].untyped_storage()) for index in self._tensor_reads]
                reads.append(Memory(self._device, 0, 0, owner, Usage(), self._torch))
            writes += [arrays[index].internal.memory for index in self._tensor_writes]
            if self._new_tensor:
                writes += [self._memory(tensor, result[0]) for tensor, result in zip(parts, results, strict=True)]
            with Ordered(stream, reads, writes):
                enqueue(stream, stream.handle, *addresses)
        for index in self._given:
            arrays[index].internal.memory.note_write()
        return publish(parts)

    def _memory(self, tensor: Any, nbytes: int) -> Memory:
        """A tensor has no negative strides, so its memory starts at its address."""
        owner = TensorOwner(tensor, tensor.untyped_storage())
        return Memory(self._device, tensor.data_ptr(), nbytes, owner, Usage(), self._torch)


def _obtain_scratch(
    stream: StreamState, pieces: Ints, offsets: Ints, capturing: bool, addresses: list[int]
) -> list[Memory]:
    """Add each piece's address to the list. They share one block, unless the user sees each allocation."""
    if allocation.is_watched():
        separate = [obtain(stream, nbytes) for nbytes in pieces]
        addresses += [memory.address for memory in separate]
        return separate
    block = obtain(stream, offsets[-1], "scratch", capturing)
    addresses += map(block.address.__add__, offsets[:-1])
    return [block]
