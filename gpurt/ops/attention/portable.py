"""Flash attention and its backward pass on any device, through kernels_src/attention/."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops import divisors, matrices, tiling
from gpurt.ops.attention import packing, passes, tiles
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem
from gpurt.ops.attention.tiles import Heads, Tiles
from gpurt.ops.operands import MAX_EXTENT
from gpurt.ops.outputs import arrays_of
from gpurt.runtime import arrays, kernels
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.streams import Stream

NAME = "portable"

SHORTEST_SPLIT = 256  # keys
_FEW_ROWS, _MOST_SPLITS, _MOST_RESIDENT_BLOCKS = 32, 64, 4
_SYMBOLS = {tiles.FORWARD: "attention", tiles.QUERIES: "query_gradient", tiles.KEYS: "key_gradients"}
_FEATURES, _JOBS = struct.Struct("ii"), struct.Struct("I")


def refusal(problem: AttentionProblem) -> str | None:
    rows = max(math.prod(problem.q.shape[:3]), math.prod(problem.k.shape[:3]))
    parts = ceil_div(max(problem.q.shape[3], problem.v.shape[3], 1), 64)
    return f"takes at most {MAX_EXTENT:,} rows of 64 features in an operand" if rows * parts > MAX_EXTENT else None


@functools.lru_cache(maxsize=1024)
def _variant(target: Target, heads: Heads, shape: Tiles, mask: DType | None, drops: bool, splits: bool) -> Variant:
    defines: dict[str, str | int] = {name: int(value) for name, value in shape._asdict().items()}
    defines |= {"in": heads.dtype.in_kernels, "out": "float" if splits else heads.dtype.in_kernels}
    defines |= {"head": heads.head, "value": heads.value, "shared_bytes": shape.shared_bytes(target, heads)}
    defines |= {"mask": (mask or dtypes.BOOL).in_kernels, "has_mask": int(bool(mask)), "drops": int(drops)}
    return Variant.of(f"attention/{heads.kernel}.cu", _SYMBOLS[heads.kernel], **defines)


def default_variants(target: Target) -> list[Variant]:
    found = [passes.variant(kernel, dtypes.BFLOAT16) for kernel in ("combine", "find_facts")]
    for kernel, decodes in [*((each, False) for each in _SYMBOLS), (tiles.FORWARD, True)]:
        heads = Heads.of(target, kernel, dtypes.BFLOAT16, 128, 128)
        found.append(_variant(target, heads, tiles.choices(target, heads, decodes)[0], None, False, decodes))
    return found


def _choices(problem: AttentionProblem, kernel: str) -> tuple[Heads, list[Tiles]]:
    info, is_busy = problem.device.info, bool(problem.mask or problem.settings.dropout)
    heads = Heads.of(info, kernel, problem.dtype, problem.q.shape[3], problem.v.shape[3], is_busy)
    few_rows = kernel == tiles.FORWARD and problem.q.shape[2] * problem.group <= _FEW_ROWS
    return heads, tiles.choices(info, heads, few_rows)


class _Flash:
    """One flash kernel's launch."""

    def __init__(self, problem: AttentionProblem, kernel: str, rank: int) -> None:
        info = problem.device.info
        heads, shapes = _choices(problem, kernel)
        self.shape = shape = shapes[min(rank, len(shapes) - 1)]
        self._threads, self._shared = shape.warps * info.warp_size, shape.shared_bytes(info, heads)
        rows = problem.k.shape[2] if kernel == tiles.KEYS else problem.q.shape[2] * problem.group
        down = ceil_div(rows, shape.rows)
        jobs = math.prod(problem.k.shape[:2]) * down * ceil_div(max(heads.results), shape.out_features)

        self.splits = 1
        if kernel == tiles.FORWARD and problem.v.shape[3] and jobs:
            room = info.multiprocessors * min(info.shared_bytes // self._shared, _MOST_RESIDENT_BLOCKS)
            self.splits = max(min(room // jobs, problem.k.shape[2] // SHORTEST_SPLIT, _MOST_SPLITS), 1)
        self._jobs = jobs * self.splits
        self._grid = divisors.pack(self.splits, down or 1) + _JOBS.pack(self._jobs)
        mask = problem.mask.dtype if problem.mask else None
        self._variant = _variant(info, heads, shape, mask, bool(problem.settings.dropout), self.splits > 1)

    def __call__(self, stream: Stream, values: Sequence[Any], reads: Sequence[Buffer], writes: Sequence[Array]) -> None:
        if self._jobs:
            kernel, written = kernels.own(stream.device, self._variant), [each._buffer for each in writes]
            kernel._submit(stream, self._jobs, self._threads, self._shared, (*values, self._grid), reads, written)


class _Runner:
    def __init__(self, problem: AttentionProblem, rank: int) -> None:
        self._problem = problem
        names = (tiles.QUERIES, tiles.KEYS) if problem.is_backward else (tiles.FORWARD,)
        self._flashes = [_Flash(problem, name, rank) for name in names]
        inputs = {"q": problem.q, "k": problem.k, "v": problem.v, "dout": problem.dout}
        self._copied = {name: spec for name, spec in inputs.items() if spec and not packing.is_chunked(spec)}

        self.name = " and ".join(str(each.shape) for each in self._flashes)
        unit = tiling.describe_unit(problem.device.info, problem.dtype, tf32=False)
        self.description = f"flash attention on {unit}, in tiles of {self.name}"
        self.workspace_bytes = passes.facts_bytes(problem) if problem.is_backward else 0
        if (splits := self._flashes[0].splits) > 1:
            self.description += f"; {splits} splits of the keys"
            self.workspace_bytes += 4 * splits * math.prod(problem.q.shape[:3]) * (problem.v.shape[3] + 2)
        if self._copied:
            self.description += f"; copied to whole, contiguous chunks: {', '.join(self._copied)}"
            self.workspace_bytes += sum(matrices.padded_bytes(each.shape, each.dtype) for each in self._copied.values())

    def __call__(self, operands: AttentionOperands, out: Any, stream: Stream) -> None:
        problem = self._problem
        ready = packing.on_device(operands, stream)
        if self._copied:
            ready = ready._replace(**{name: packing.chunked(getattr(ready, name), stream) for name in self._copied})
        mask = None if ready.mask is None else ready.mask._broadcast(problem.scores_shape)
        inputs = b"".join(map(packing.heads, (ready.q, ready.k, ready.v, ready.dout, mask)))
        common = inputs + _FEATURES.pack(ready.q.shape[3], ready.v.shape[3]), packing.problem(problem, ready)
        reads = [each._buffer for each in ready.arrays().values()]
        if problem.is_backward:
            self._backward(ready, common, reads, out, stream)
        else:
            self._forward(common, reads, arrays_of(out), stream)

    def _forward(self, common: Sequence[bytes], reads: list[Buffer], results: list[Array], stream: Stream) -> None:
        (flash,) = self._flashes
        batch, heads, queries, features = self._problem.out_shape
        if flash.splits == 1:
            flash(stream, (*packing.results(results), features, *common), reads, results)
            return
        rows = batch * flash.splits, heads, queries
        shares = [arrays.new(stream, (*rows, width), dtypes.FLOAT32, purpose="scratch") for width in (features, 2)]
        flash(stream, (*packing.results(shares), features, *common), reads, shares)
        passes.combine(results, shares, flash.splits, stream)

    def _backward(
        self,
        operands: AttentionOperands,
        common: Sequence[bytes],
        reads: list[Buffer],
        out: Sequence[Array],
        stream: Stream,
    ) -> None:
        queries, keys = self._flashes
        dq, dk, dv = out
        facts, address = passes.find_facts(self._problem, operands, common[1], reads, stream)
        reads = [*reads, facts]
        queries(stream, (packing.heads(dq), dq.shape[3], address, *common), reads, [dq])
        targets = packing.heads(dk), dk.shape[3], packing.heads(dv), dv.shape[3]
        keys(stream, (*targets, address, *common), reads, [dk, dv])


def runners(problem: AttentionProblem) -> Iterator[_Runner]:
    _, shapes = _choices(problem, tiles.QUERIES if problem.is_backward else tiles.FORWARD)
    return (_Runner(problem, rank) for rank in range(len(shapes)))
