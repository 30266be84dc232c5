"""Attention's operands as its kernels take them; see kernels_src/attention/problem.cuh."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from gpurt.ops import divisors, matrices
from gpurt.ops.attention import reference
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, Lengths
from gpurt.ops.operands import MAX_EXTENT
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, buffers, copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

_HEADS, _LENGTHS = struct.Struct("Q4q"), struct.Struct("Qqii")
_DROPOUT, _BAND = struct.Struct("QQIf"), struct.Struct("iiif")


def heads(array: Array | None) -> bytes:
    """Stats lack the last axis."""
    if array is None:
        return bytes(_HEADS.size)
    return _HEADS.pack(array._ptr, *[stride // array._type.itemsize for stride in (*array.strides, 0)[:4]])


def results(given: Sequence[Array]) -> tuple[bytes, bytes]:
    """The output, and the stats if there are any."""
    return heads(given[0]), heads(given[1] if len(given) > 1 else None)


def is_chunked(spec: Spec) -> bool:
    return spec.shape == matrices.padded_shape(spec.shape, spec.dtype) and matrices.is_chunked(spec, 3)


def chunked(array: Array, stream: Stream) -> Array:
    """A dense copy whose features are padded with zeros to whole chunks."""
    copy = arrays.new(stream, matrices.padded_shape(array.shape, array._type), array._type, purpose="scratch")
    if copy.shape != array.shape:
        buffers.fill(stream, copy._buffer, copy._ptr, copy.nbytes)
    copies.copy(copy[..., : array.shape[3]], array, stream)
    return copy


def on_device(operands: AttentionOperands, stream: Stream) -> AttentionOperands:
    """With lengths that kernels can read."""

    def moved(lengths: Lengths) -> Array | None:
        if isinstance(lengths, Array):
            return matrices.as_kernel_integers(lengths, stream)
        return None if lengths is None else copies.from_small_host_array(lengths, stream)

    if operands.q_lengths is None and operands.kv_lengths is None:
        return operands
    return operands._replace(q_lengths=moved(operands.q_lengths), kv_lengths=moved(operands.kv_lengths))


def lengths(given: Lengths, longest: int) -> bytes:
    if not isinstance(given, Array):
        return _LENGTHS.pack(0, 0, 0, longest)
    stride, kind = given.strides[0] // given.itemsize, matrices.INTEGER_TYPES.index(given._type)
    return _LENGTHS.pack(given._ptr, stride, kind, longest)


def problem(described: AttentionProblem, operands: AttentionOperands) -> bytes:
    settings, seed = described.settings, operands.seed
    seeds = (seed._ptr, 0) if isinstance(seed, Array) else (0, seed or 0)
    sides = (2**31 - 1 if side is None else min(side, MAX_EXTENT) for side in settings.band)
    return b"".join(
        [
            lengths(operands.q_lengths, described.q.shape[2]),
            lengths(operands.kv_lengths, described.k.shape[2]),
            _DROPOUT.pack(*seeds, reference.drop_threshold(settings.dropout), 1 / (1 - settings.dropout)),
            divisors.pack(described.group, described.k.shape[1]),
            _BAND.pack(*sides, settings.from_end, settings.scale),
        ]
    )
