"""The quick way through a call that has been made before.

A call's outline is all that it says but its addresses. Once an outline has passed every check and run twice on a
stream, that stream keeps a Tape for it, and later calls skip to that. Each line of ``_call`` and of ``play`` is a
measurable share of such a call.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpurt import layout, settings
from gpurt.dtypes import DType
from gpurt.errors import GpurtError
from gpurt.ops.outputs import Output, TupleOutput, arrays_of
from gpurt.ops.preferences import Preferences
from gpurt.ops.scaled import Scaled
from gpurt.runtime import buffers, captures, importing, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import ALLOCATOR, Buffer
from gpurt.runtime.frameworks import LOWEST_ADDRESS, TORCH, TensorMemory
from gpurt.runtime.ordering import Ordered, Usage, is_settled
from gpurt.runtime.redzones import _zones
from gpurt.runtime.rehearsals import ALIGNMENT, Rehearsal, UnrecordableError
from gpurt.runtime.streams import Stream, StreamLike, entered_streams
from gpurt.runtime.tapes import Tape
from gpurt.settings import VARIABLES

Values: TypeAlias = tuple[Any, ...]

_CALLS_BEFORE_TAPING = 2
_MOST_ALIKE = 8  # calls that only ``_Repeat.matches`` tells apart
_CONSTANTS = (type(None), int, float, complex, str, type, DType, np.dtype, np.number, np.bool_)
_TENSOR_TYPES = TORCH.tensor_types
_NO_PREFERENCES = Preferences("", ())


class Repeatable(abc.ABC):
    _preferences: Preferences

    @abc.abstractmethod
    def _call_thoroughly(self, arrays: Values, options: Values, stream: StreamLike) -> tuple[Any, Output]:
        """With every check."""

    def _call(self, arrays: Values, options: Values, stream: StreamLike) -> Any:
        """``arrays`` are the arguments that may hold arrays, the last being ``out``."""
        among = self._preferences
        preferred = (among.stated or among.in_block.get() or among.variable in VARIABLES) and among.current()
        outline = [
            self,
            options,
            _types(options),
            preferred or None,
            not ALLOCATOR.get(),
            VARIABLES.get(b"GPURT_AUTOTUNE"),
        ]
        addresses: list[int] = []
        tensors: list[Any] = []
        ours: list[Array] = []
        try:
            _sketch(arrays, outline, addresses, tensors, ours)
            if tensors:
                outline.append(tensors[0].numel() + tensors[len(tensors) > 1].numel())  # tells most calls apart
                chosen = TORCH.stream_of(tensors[0])
                if (stream is not None or entered_streams()) and streams.resolve(stream, chosen.device) is not chosen:
                    raise ValueError  # the tensors would need ordering
            else:
                chosen = streams.resolve(stream, ours[0].device, [array._buffer for array in ours])
            if _zones.get() is not None or captures.PENDING_WRITES or chosen.device._is_host or not chosen._is_plain():
                raise ValueError
            alike = chosen._tapes.get(key := tuple(outline), ())
        except (TypeError, ValueError, LookupError, RuntimeError):  # it is unusual, or the checks have more to say
            alike = None
        if alike is None:
            if list in map(type, options):
                return self._call(arrays, _frozen(options), stream)
            return self._call_thoroughly(arrays, options, stream)[0]

        for repeat in alike:
            if repeat.matches(*tensors):
                if repeat.tape and (result := repeat.play(addresses, tensors, ours, chosen)) is not None:
                    return result
                break
        else:
            repeat = None
        result, output = self._call_thoroughly(arrays, options, stream)
        if not repeat and _is_constant(options):
            repeat = _Repeat(tensors)
            chosen._tapes[key] = (repeat, *alike[: _MOST_ALIKE - 1])
        if repeat and next(repeat.calls) == _CALLS_BEFORE_TAPING:
            repeat.record(self, arrays, options, result, output, chosen)
        return result


class Filling(Repeatable):
    """A function that is no Op, of ``(*arrays, *options, stream)``. The last of its arrays is a tuple to fill."""

    def __init__(self, function: Callable[..., object], preferences: Preferences = _NO_PREFERENCES) -> None:
        self._function, self._preferences = function, preferences

    def __call__(self, *operands: Any, out: Sequence[Any], stream: StreamLike = None, options: Values = ()) -> None:
        self._call((*operands, tuple(out)), options, stream)

    def _call_thoroughly(self, arrays: Values, options: Values, stream: StreamLike) -> tuple[Any, Output]:
        views = tuple([importing.view(each, "out") for each in arrays[-1]])
        self._function(*arrays[:-1], views, *options, stream)
        return views, TupleOutput((), ())


def _sketch(values: Values, outline: list[Any], addresses: list[int], tensors: list[Any], ours: list[Array]) -> None:
    """Adds to the lists. A tensor is left to ``_Repeat.matches``, which reads it faster."""
    for value in values:
        if value is None:
            outline.append(None)
        elif (kind := type(value)) in _TENSOR_TYPES:
            if (address := value.data_ptr()) < LOWEST_ADDRESS:
                raise ValueError
            outline.append(address % ALIGNMENT)
            addresses.append(address)
            tensors.append(value)
        elif kind is Array:
            address = value.ptr
            outline += value._type, value.device, value.shape, value.strides, value._writable, address % ALIGNMENT
            addresses.append(address)
            ours.append(value)
        elif kind is Scaled:
            outline += Scaled, value.block
            _sketch((value.data, value.scale), outline, addresses, tensors, ours)
        elif kind is tuple or kind is list:
            outline += kind, len(value)
            _sketch(value, outline, addresses, tensors, ours)
        else:
            raise TypeError


class _Repeat:
    """One outline: how often it has been seen, and then how to play it."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.matches, self.calls = TORCH.matcher(tensors), itertools.count(1)
        self.tape: Any = None

    def play(self, addresses: list[int], tensors: list[Any], ours: list[Array], stream: Stream) -> Any:
        """The result, or None if these very addresses need the thorough call."""
        for tensor, nbytes in zip(tensors, self._storage_bytes, strict=True):
            if tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize < nbytes:
                return None
        given, writes = [], []
        for index, place, layout_of_tensor in self._given:
            if layout_of_tensor:  # importing.view would check it all again
                shape, strides, dtype, nbytes = layout_of_tensor
                tensor, address = tensors[index], addresses[place]
                owner = TensorMemory(tensor, tensor.untyped_storage())
                buffer = Buffer(stream.device, address, nbytes, owner, Usage(stream), TORCH)
                given.append(Array(buffer, address, shape, strides, dtype))
            else:
                given.append(ours[index])
                writes.append(ours[index]._buffer)
            given[-1]._buffer._note_write()
        if self._is_bare:  # tensors alone need no ordering
            return given[0] if self.tape.play(addresses) else None

        result = self._output.complete(given, stream)
        for array in arrays_of(result)[len(given) :]:
            if array._ptr % ALIGNMENT:
                return None
            addresses.append(array._ptr)
            writes.append(array._buffer)
        if self.tape.scratch_bytes:
            memory, address = buffers.obtain(stream, self.tape.scratch_bytes, "scratch")
            addresses.append(layout.round_up(address, ALIGNMENT))
            writes.append(memory)
        reads = [array._buffer for array in ours[: self._reads]]
        if is_settled(stream, reads, writes):
            return result if self.tape.play(addresses) else None
        with Ordered(stream, reads, writes):
            return result if self.tape.play(addresses) else None

    def record(
        self, caller: Repeatable, arrays: Values, options: Values, result: Any, output: Output, stream: Stream
    ) -> None:
        """Of a call that has just given ``result``."""
        inputs, given, results = list(_leaves(arrays[:-1])), list(_leaves(arrays[-1:])), arrays_of(result)
        views = [importing.view(leaf, "an operand") for leaf in inputs + given]

        def rehearse(rehearsal: Rehearsal) -> None:
            operands = _replaced(arrays[:-1], map(rehearsal.placeholder, views))
            out = output.complete([rehearsal.placeholder(each, is_result=True) for each in results], rehearsal)
            caller._call_thoroughly((*operands, out), options, rehearsal)

        try:
            if any(getattr(leaf, "requires_grad", False) for leaf in given):
                raise UnrecordableError("whether out may be written depends on autograd's mode")
            if any(array._ptr % ALIGNMENT for array in results[len(given) :]):
                raise UnrecordableError("the allocator's alignment varies")
            tape = Tape(stream, rehearse)
        except GpurtError as error:
            settings.log().debug("a call on %s is not taped: %s", views, error)
            return
        is_ours = [type(leaf) is Array for leaf in inputs + given]
        self._storage_bytes = [view._buffer.nbytes for view, ours in zip(views, is_ours, strict=True) if not ours]
        self._given = []  # for each array of out, its index among its kind and its place among all
        for place, view in list(enumerate(views))[len(inputs) :]:
            layout_of_tensor = () if is_ours[place] else (view.shape, view.strides, view._type, view._buffer.nbytes)
            self._given.append((is_ours[:place].count(is_ours[place]), place, layout_of_tensor))
        self._is_bare = bool(given) and type(result) is Array and not (any(is_ours) or tape.scratch_bytes)
        self._reads, self._output, self.tape = sum(is_ours[: len(inputs)]), output, tape


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    """The arrays and tensors, in the order in which ``_sketch`` finds them."""
    for value in values:
        if isinstance(value, Scaled):
            yield from (value.data, value.scale)
        elif isinstance(value, tuple | list):
            yield from _leaves(value)
        elif value is not None:
            yield value


def _replaced(values: Iterable[Any], leaves: Iterator[Array]) -> list[Any]:
    def replace(value: Any) -> Any:
        if isinstance(value, Scaled):
            return Scaled._unchecked(next(leaves), next(leaves), value.block)
        if isinstance(value, tuple | list):
            return tuple(_replaced(value, leaves))
        return None if value is None else next(leaves)

    return list(map(replace, values))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _types(options: Values) -> Values:
    """As a key, 2.0 is the same as 2."""
    kinds = tuple(map(type, options))
    return (*kinds, *[_types(each) for each in options if type(each) is tuple]) if tuple in kinds else kinds


def _is_constant(value: Any) -> bool:
    """A tensor can pass for an integer, and then change."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS) or repr(type(value)) == "<class 'torch.dtype'>"
