"""The quick way through a call that has been made before.

A call's outline is all that it says but its addresses. Once an outline has passed every check and run twice on a
stream, that stream keeps a Tape for it, and later calls skip to that. Each line of ``call`` and of ``_Repeat.play``
costs a measurable share of such a call.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpurt import layout, settings
from gpurt.dtypes import DType
from gpurt.errors import GpurtError
from gpurt.ops.operands import frozen
from gpurt.ops.outputs import Output, TupleOutput, arrays_of
from gpurt.ops.scaled import Scaled
from gpurt.ops.specs import Spec
from gpurt.runtime import buffers, importing, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import ALLOCATOR
from gpurt.runtime.frameworks import LOWEST_ADDRESS, TORCH
from gpurt.runtime.ordering import Ordered, is_settled
from gpurt.runtime.redzones import _zones
from gpurt.runtime.streams import Stream, StreamLike, entered_streams
from gpurt.runtime.tapes import ALIGNMENT, Rehearsal, Tape, UnrecordableError
from gpurt.settings import VARIABLES

# The whole call, with every check: given the operands, the options, out and the stream, its result and its Output.
Thorough: TypeAlias = Callable[[dict[Any, Any], dict[str, Any], Any, StreamLike], tuple[Any, Output]]

_CALLS_BEFORE_TAPING = 2
_MOST_ALIKE = 8  # calls that only ``_Repeat.matches`` tells apart
_CONSTANTS = (type(None), int, float, complex, str, type, DType, np.dtype, np.number, np.bool_)
_TENSOR_TYPES = TORCH.tensor_types


def call(
    thorough: Thorough,
    context: Hashable,
    operands: dict[Any, Any],
    options: dict[str, Any],
    out: Any,
    stream: StreamLike,
) -> Any:
    """``context`` tells this kind of call from others, and holds all else that its launches depend on."""
    outline = [context, not ALLOCATOR.get(), VARIABLES.get(b"GPURT_AUTOTUNE"), *options.values()]
    addresses: list[int] = []
    tensors: list[Any] = []
    arrays: list[Array] = []
    try:
        _sketch((*operands.values(), out), outline, addresses, tensors, arrays)
        if not tensors:
            chosen = streams.resolve(stream, arrays[0].device, [array._buffer for array in arrays])
        else:
            outline += tensors[0].shape, tensors[len(tensors) > 1].shape  # enough to tell most calls apart
            chosen = TORCH.stream_of(tensors[0])
            if (stream is not None or entered_streams()) and streams.resolve(stream, chosen.device) is not chosen:
                raise ValueError  # the tensors would need ordering
        if _zones.get() is not None or not chosen._is_plain() or chosen.device._is_host:
            raise ValueError
        alike = chosen._tapes.get(key := tuple(outline), ())
    except (TypeError, ValueError, LookupError, RuntimeError):  # it is unusual, or the checks have more to say
        key = None
    if key is None:
        if list in map(type, options.values()):
            return call(
                thorough, context, operands, {name: frozen(each) for name, each in options.items()}, out, stream
            )
        return thorough(operands, options, out, stream)[0]

    for repeat in alike:
        if repeat.matches(*tensors):
            if repeat.tape and (result := repeat.play(addresses, tensors, arrays, chosen)) is not None:
                return result
            break
    else:
        repeat = None
    result, output = thorough(operands, options, out, stream)
    if not repeat and _is_constant(tuple(options.values())):
        repeat = _Repeat(tensors)
        chosen._tapes[key] = (repeat, *alike[: _MOST_ALIKE - 1])
    if repeat and next(repeat.calls) == _CALLS_BEFORE_TAPING:
        repeat.record(thorough, operands, options, out, result, output, chosen)
    return result


def call_into(
    function: Callable[..., object],
    context: Hashable,
    operands: dict[str, Any],
    options: dict[str, Any],
    out: tuple[Any, ...],
    stream: StreamLike,
) -> None:
    """The same for a function that is no Op, and fills a tuple of arrays."""

    def thorough(operands: dict[str, Any], options: dict[str, Any], out: Any, stream: StreamLike) -> tuple[Any, Output]:
        views = tuple([importing.view(each, "out") for each in out])
        function(**operands, **options, out=views, stream=stream)
        return views, TupleOutput((), ())

    if out:
        call(thorough, (function, context), operands, options, out, stream)


def _sketch(
    values: Iterable[Any], outline: list[Any], addresses: list[int], tensors: list[Any], arrays: list[Array]
) -> None:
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
            arrays.append(value)
        elif kind is Scaled:
            outline += Scaled, value.block
            _sketch((value.data, value.scale), outline, addresses, tensors, arrays)
        elif kind is tuple or kind is list:
            outline += kind, len(value)
            _sketch(value, outline, addresses, tensors, arrays)
        else:
            raise TypeError


class _Repeat:
    """One outline: how often it has been seen, and then how to play it."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.matches, self.calls = TORCH.matcher(tensors), itertools.count(1)
        self.tape: Tape | None = None

    def play(self, addresses: list[int], tensors: list[Any], arrays: list[Array], stream: Stream) -> Any:
        """The result, or None if these very addresses need the thorough call."""
        for first, second, low, high in self._overlaps:
            if low < addresses[first] - addresses[second] < high:
                return None
        tape, given, writes = self.tape, [], []
        assert tape
        for index, place, known in self._given:
            if known:
                given.append(importing.view_tensor_again(tensors[index], stream, addresses[place], known))
            else:
                given.append(arrays[index])
                writes.append(arrays[index]._buffer)
        result = self._complete(given, stream)
        if self._allocates:
            for array in arrays_of(result)[len(given) :]:
                if array._ptr % ALIGNMENT:
                    return None
                addresses.append(array._ptr)
                writes.append(array._buffer)
        if tape.scratch_bytes:
            memory, address = buffers.obtain(stream, tape.scratch_bytes, "scratch")
            addresses.append(layout.round_up(address, ALIGNMENT))
            writes.append(memory)
        if (arrays or writes) and not is_settled(
            stream, reads := [each._buffer for each in arrays[: self._reads]], writes
        ):
            with Ordered(stream, reads, writes):
                tape.play(addresses)
        else:
            tape.play(addresses)
        return result

    def record(
        self,
        thorough: Thorough,
        operands: dict[Any, Any],
        options: dict[str, Any],
        out: Any,
        result: Any,
        output: Output,
        stream: Stream,
    ) -> None:
        """Of a call that has just given ``result``."""
        inputs, given, results = list(_leaves(operands.values())), list(_leaves([out])), arrays_of(result)
        leaves = inputs + given
        views = [importing.view(leaf, "an operand") for leaf in leaves]

        def rehearse(rehearsal: Rehearsal) -> None:
            stand_ins = _replaced(operands.values(), map(rehearsal.placeholder, views))
            target = output.complete(list(map(rehearsal.placeholder, results)), rehearsal)
            thorough(dict(zip(operands, stand_ins, strict=True)), options, target, rehearsal)

        try:
            if any(getattr(leaf, "requires_grad", False) for leaf in given):
                raise UnrecordableError("whether out may be written depends on autograd's mode")
            if any(array._ptr % ALIGNMENT for array in results[len(given) :]):
                raise UnrecordableError("the allocator's alignment varies")
            tape = Tape(stream, rehearse)
        except GpurtError as error:
            settings.log().debug("a call on %s is not taped: %s", views, error)
            return
        spans = [layout.span(view.shape, view.strides, view.itemsize) for view in views]
        written, is_array = range(len(inputs), len(leaves)), [type(leaf) is Array for leaf in leaves]
        # Two arrays, and the distances between which they would overlap.
        self._overlaps = [
            (a, b, spans[b][0] - spans[a][1], spans[b][1] - spans[a][0]) for a in written for b in range(a)
        ]
        # Each array of out: its index among its kind, its place among all, and for a tensor what a view of it needs.
        self._given = [
            (is_array[:i].count(is_array[i]), i, () if is_array[i] else (*Spec.of(views[i])[:3], spans[i][1]))
            for i in written
        ]
        self._reads, self._allocates = sum(is_array[: len(inputs)]), len(results) > len(given)
        self._complete, self.tape = output.complete, tape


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


def _is_constant(value: Any) -> bool:
    """A tensor can pass for an integer, and then change."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS) or repr(type(value)) == "<class 'torch.dtype'>"
