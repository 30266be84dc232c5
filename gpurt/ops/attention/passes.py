"""The small kernels that run before or after a flash kernel, ours or cuDNN's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import divisors
from gpurt.ops.attention import packing
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem
from gpurt.ops.attention.tiles import FACTS_BYTES
from gpurt.runtime import buffers, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.streams import Stream

# As in the kernels.
_COMBINE_THREADS = 128
_FACTS_THREADS, _FACTS_ROWS = 256, 32
_TIDY_THREADS, _TIDY_ROWS = 256, 32

_FILES = {"combine": "combine", "find_facts": "facts", "tidy": "tidy", "to_bias": "to_bias"}


@functools.cache
def variant(kernel: str, dtype: DType) -> Variant:
    return Variant.of(f"attention/{_FILES[kernel]}.cu", kernel, type=dtype.in_kernels)


def combine(results: Sequence[Array], shares: Sequence[Array], splits: int, stream: Stream) -> None:
    """Merges the ``shares`` of a forward pass whose keys were split."""
    out = results[0]
    _, heads, queries, features = out.shape
    counts = map(divisors.pack, (features, queries, heads))
    values = *packing.results(results), *packing.results(shares), *counts, out.size, splits
    reads = [each._buffer for each in shares]
    writes = [each._buffer for each in results]
    kernel = kernels.own(stream.device, variant("combine", out._type))
    kernel._submit(stream, ceil_div(out.size, _COMBINE_THREADS), _COMBINE_THREADS, 0, values, reads, writes)


def facts_bytes(problem: AttentionProblem) -> int:
    return FACTS_BYTES * math.prod(problem.q.shape[:3])


def find_facts(
    problem: AttentionProblem, operands: AttentionOperands, packed: bytes, reads: Sequence[Buffer], stream: Stream
) -> tuple[Buffer, int]:
    """What the backward kernels need to know of each query, and its address. ``packed`` is the kernels' Problem."""
    facts, address = buffers.obtain(stream, facts_bytes(problem), "scratch")
    if down := ceil_div(problem.q.shape[2] * problem.group, _FACTS_ROWS):
        known = map(packing.heads, (operands.dout, operands.output, operands.stats))
        values = address, *known, problem.v.shape[3], packed, divisors.pack(down)
        kernel = kernels.own(stream.device, variant("find_facts", problem.dtype))
        kernel._submit(stream, down * math.prod(problem.k.shape[:2]), _FACTS_THREADS, 0, values, reads, [facts])
    return facts, address


def tidy(
    to: Array,
    source: Array,
    operands: AttentionOperands,
    stream: Stream,
    of_keys: bool,
    stats: Array | None,
    filler: float,
    clipped: Array | None = None,
) -> None:
    """Copies rows, with ``filler`` for those past a length or empty by ``stats``. ``clipped`` gets the lengths."""
    queries = packing.lengths(operands.q_lengths, operands.q.shape[2])
    keys = packing.lengths(operands.kv_lengths, operands.k.shape[2])
    lengths = (keys, queries) if of_keys else (queries, keys)
    batch, heads, longest, features = to.shape
    tiles = ceil_div(longest, _TIDY_ROWS)
    address = 0 if clipped is None else clipped._ptr
    counts = map(divisors.pack, (tiles, heads))
    values = *map(packing.heads, (to, source, stats)), *lengths, address, filler, features, *counts
    inputs = source, stats, operands.q_lengths, operands.kv_lengths
    reads = [each._buffer for each in inputs if isinstance(each, Array)]
    writes = [each._buffer for each in (to, clipped) if each is not None]
    kernel = kernels.own(stream.device, variant("tidy", to._type))
    kernel._submit(stream, batch * heads * tiles, _TIDY_THREADS, 0, values, reads, writes)
