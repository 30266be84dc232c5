"""Sorts a layer's (token, choice) pairs by expert, on the device; see kernels_src/moe/routing.cuh."""

from __future__ import annotations

import struct
from typing import NamedTuple

from gpurt import dtypes
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import matrices
from gpurt.runtime import arrays, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

BATCH = 512  # the pairs that one block sorts
VARIANTS = [Variant.of(f"moe/{kernel}.cu", kernel, batch=BATCH) for kernel in ("rank", "place")]

_CHOICES_TAIL, _TALLY = struct.Struct("iIII"), struct.Struct("Qq")


class Routing(NamedTuple):
    """A slot is a row of the products' operands. Each expert's slots are adjacent, in the order of the pairs."""

    slots: Array  # of each pair, or -1 if it is skipped
    tokens: Array  # of each slot, or -1 if it is unused
    sizes: Array  # of each expert
    ids: Array
    choices: bytes  # the ids, as kernels take them


def _lengths(pairs: int, experts: int) -> tuple[int, ...]:
    return pairs, pairs, experts, ceil_div(pairs, BATCH) * (experts + 1)


def scratch_bytes(pairs: int, experts: int) -> int:
    return 4 * sum(_lengths(pairs, experts))


def sort(ids: Array, experts: int, stream: Stream) -> Routing:
    """There must be at least one id."""
    ids, pairs = matrices.as_kernel_integers(ids, stream), ids.size
    lengths = _lengths(pairs, experts)
    memory = arrays.new(stream, (sum(lengths),), dtypes.INT32, purpose="scratch")
    slots, tokens, sizes, counts = (
        memory._view((length,), (4,), 4 * sum(lengths[:i])) for i, length in enumerate(lengths)
    )
    kind = matrices.INTEGER_TYPES.index(ids._type)
    choices = matrices.pack(ids) + _CHOICES_TAIL.pack(kind, ids.shape[1], pairs, experts)
    values = choices, _TALLY.pack(counts._ptr, experts + 1), slots._ptr
    for variant, more in zip(VARIANTS, ((), (tokens._ptr, sizes._ptr)), strict=True):
        kernel = kernels.own(stream.device, variant)
        kernel._submit(stream, ceil_div(pairs, BATCH), BATCH, 0, values + more, [ids._buffer], [memory._buffer])
    return Routing(slots, tokens, sizes, ids, choices)
