"""The quick way through a call that has been made before.

A call's outline is all that it says but its addresses. Once an outline has passed every check and run twice on a
stream, that stream keeps a Tape for it, and later calls skip to that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpurt import layout, settings
from gpurt.dtypes import DType
from gpurt.errors import GpurtError
from gpurt.ops.operands import frozen
from gpurt.ops.outputs import Output, arrays_of
from gpurt.ops.scaled import Scaled
from gpurt.runtime import buffers, importing, ordering, redzones, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import ALIGNMENT, Buffer
from gpurt.runtime.frameworks import TORCH
from gpurt.runtime.streams import Stream, StreamLike
from gpurt.runtime.tapes import Rehearsal, Tape, UnrecordableError

# The whole call, with every check: given the operands, the options, out and the stream, its result and its Output.
Thorough: TypeAlias = Callable[[dict[Any, Any], dict[str, Any], Any, StreamLike], tuple[Any, Output]]

_CALLS_BEFORE_TAPING = 2
_LOWEST_ADDRESS = 1 << 32  # a tensor below it is empty, or has lost its storage
_CONSTANTS = (type(None), int, float, complex, str, type, DType, np.dtype, np.number, np.bool_)


class _Repeat(NamedTuple):
    tape: Tape
    output: Output
    given: list[tuple[Any, ...]]  # for each array in out, what an Array of it needs besides its memory
    allocates: bool  # whether the result has more arrays than those
    overlaps: list[tuple[int, int, int, int]]  # two arrays, and the distances between which they would overlap


def call(
    thorough: Thorough,
    context: Hashable,
    operands: dict[Any, Any],
    options: dict[str, Any],
    out: Any,
    stream: StreamLike,
) -> Any:
    """``context`` tells this kind of call from others, and holds all else that its launches depend on."""
    outline = [context, *options.values(), buffers.current_allocator() is None, settings.read("GPURT_AUTOTUNE")]
    leaves: list[Any] = []
    addresses: list[int] = []
    try:
        chosen = _stream(stream, _sketch((*operands.values(), out), outline, leaves, addresses), leaves)
        found = chosen._tapes.get(key := tuple(outline), 0)
    except (TypeError, ValueError, LookupError, RuntimeError):  # it is unusual, or the checks have more to say
        if list in map(type, options.values()):
            return call(
                thorough, context, operands, {name: frozen(each) for name, each in options.items()}, out, stream
            )
        found = None

    if type(found) is _Repeat and (result := _play(found, leaves, addresses, chosen)) is not None:
        return result
    result, output = thorough(operands, options, out, stream)
    if type(found) is int and _is_constant(tuple(options.values())):
        ready = found + 1 >= _CALLS_BEFORE_TAPING
        chosen._tapes[key] = _record(thorough, operands, options, out, result, output, chosen) if ready else found + 1
    return result


def _sketch(values: Iterable[Any], outline: list[Any], leaves: list[Any], addresses: list[int]) -> Any:
    """Adds to the three lists. Returns PyTorch's name for the device, if there are tensors."""
    device = None
    for value in values:
        kind = type(value)
        if value is None:
            outline.append(None)
        elif kind in TORCH.tensor_types:
            address, device = value.data_ptr(), value.device
            if address < _LOWEST_ADDRESS:
                raise ValueError
            outline += device, value.dtype, value.shape, value.stride(), value.is_neg(), address % ALIGNMENT
            leaves.append(value)
            addresses.append(address)
        elif kind is Array:
            address = value.ptr
            outline += value.device, value._type, value.shape, value.strides, value._writable, address % ALIGNMENT
            leaves.append(value)
            addresses.append(address)
        elif kind is Scaled:
            outline += Scaled, value.block
            _sketch((value.data, value.scale), outline, leaves, addresses)
        elif kind is tuple or kind is list:
            outline += kind, len(value)
            device = _sketch(value, outline, leaves, addresses) or device
        else:
            raise TypeError
    return device


def _stream(given: StreamLike, tensor_device: Any, leaves: Sequence[Any]) -> Stream:
    """The call's stream, if it is one on which a Tape will do."""
    if tensor_device is None:
        chosen = streams.resolve(given, leaves[0].device, [leaf._buffer for leaf in leaves])
    else:  # on any other than their own, tensors would need ordering
        chosen = TORCH.current_stream(device := TORCH.device(tensor_device))
        if (streams.enclosing(device) or chosen if given is None else streams.resolve(given, device)) is not chosen:
            raise ValueError
    if chosen.device._is_host or not chosen._is_plain() or redzones.margin():
        raise ValueError
    return chosen


def _play(repeat: _Repeat, leaves: list[Any], addresses: list[int], stream: Stream) -> Any:
    """The result, or None if these very operands need the thorough call."""
    tape, output, templates, allocates, overlaps = repeat
    for first, second, low, high in overlaps:
        if low < addresses[first] - addresses[second] < high:
            return None
    place, given = len(leaves) - len(templates), []
    reads: list[Buffer] = []
    writes: list[Buffer] = []
    for leaf in leaves[:place]:
        if type(leaf) is Array:
            reads.append(leaf._buffer)
    for template in templates:
        if type(leaf := leaves[place]) is Array:
            writes.append(leaf._buffer)
        elif leaf.requires_grad:
            return None
        else:
            leaf = importing.view_tensor_again(leaf, stream, addresses[place], template)
        given.append(leaf)
        place += 1
    result, scratch = output.complete(given, stream), 0
    if allocates:
        for array in arrays_of(result)[len(given) :]:
            addresses.append(array._ptr)
            writes.append(array._buffer)
    if tape.scratch_bytes:
        memory, scratch = buffers.obtain(stream, tape.scratch_bytes, "scratch")
        writes.append(memory)
    if ordering.is_settled(stream, reads, writes):
        tape.play(addresses, scratch)
    else:
        with ordering.Ordered(stream, reads, writes):
            tape.play(addresses, scratch)
    return result


def _record(
    thorough: Thorough,
    operands: dict[Any, Any],
    options: dict[str, Any],
    out: Any,
    result: Any,
    output: Output,
    stream: Stream,
) -> _Repeat | None:
    """Of a call that has just given ``result``."""
    leaves: list[Any] = []
    _sketch(operands.values(), [], leaves, [])
    inputs, results = len(leaves), arrays_of(result)
    _sketch([out], [], leaves, [])
    views = [importing.view(leaf, "an operand") for leaf in leaves]

    def rehearse(rehearsal: Rehearsal) -> None:
        stand_ins = dict(zip(operands, _replaced(operands.values(), map(rehearsal.placeholder, views)), strict=True))
        thorough(stand_ins, options, output.complete(list(map(rehearsal.placeholder, results)), rehearsal), rehearsal)

    try:
        if any(view._type.kind == "c" for view in views):
            raise UnrecordableError("its outline does not show a lazy conjugate")
        tape = Tape(stream, rehearse)
    except GpurtError as error:
        settings.log().debug("a call on %s is not taped: %s", views, error)
        return None
    spans = [layout.span(view.shape, view.strides, view.itemsize) for view in views]
    pairs = ((written, other) for written in range(inputs, len(views)) for other in range(written))
    overlaps = [(a, b, spans[b][0] - spans[a][1], spans[b][1] - spans[a][0]) for a, b in pairs]
    given = [(view.shape, view.strides, view._type, spans[i][1]) for i, view in enumerate(views) if i >= inputs]
    return _Repeat(tape, output, given, len(results) > len(given), overlaps)


def _replaced(values: Iterable[Any], arrays: Iterator[Array]) -> list[Any]:
    """With these arrays for their own, in the order in which ``_sketch`` finds them."""

    def replace(value: Any) -> Any:
        if isinstance(value, Scaled):
            return Scaled._unchecked(next(arrays), next(arrays), value.block)
        if isinstance(value, tuple | list):
            return tuple(_replaced(value, arrays))
        return None if value is None else next(arrays)

    return list(map(replace, values))


def _is_constant(value: Any) -> bool:
    """A tensor can pass for an integer, and then change."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS) or str(type(value)) == "<class 'torch.dtype'>"
