"""Attention's forward pass on Hopper's wgmma and TMA, through kernels_src/attention/hopper/."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dtypes, layout, symbols
from gpurt.backends.protocol import Target, TensorMap
from gpurt.dispatch import Implementation
from gpurt.dtypes import DType
from gpurt.families import hopper
from gpurt.families.structs import Divisor, Matrix
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.operands import Spec, staging
from gpurt.ops.attention import hopper_tiles, structs
from gpurt.ops.attention.hopper_tiles import PANEL, Division, Tiling
from gpurt.ops.attention.problem import AttentionOperands, AttentionProblem, as_tuple
from gpurt.ops.attention.structs import Heads, Lengths, PageTable
from gpurt.runtime import Queue, Tma, View, launch, views

_LARGEST_HEAD, _FEWEST_BOX_KEYS, _LONGEST_AXIS = 256, 8, 2**29
_LARGEST_FLOAT = 3e38
_COMBINE_THREADS, _SPLIT_TILE_BYTES = 128, 64  # as in the kernels


class _Sequences(NamedTuple):
    queries: Lengths
    keys: Lengths
    count_: int
    head_blocks: int
    pack: int
    positions: int
    left: int
    right: int
    from_end: bool
    band: int


class _Results(NamedTuple):
    out: Heads
    stats: Heads
    pack: Divisor
    features: int


class _Partials(NamedTuple):
    tiles: View | None = None
    values: View | None = None
    stats: View | None = None
    rows: int = 0
    features: int = 0


class _Sinks(NamedTuple):
    data: View | None
    stride: int


class _Scoring(NamedTuple):
    to_cap: float
    to_exponent: float


class _Arguments(NamedTuple):
    sequences: _Sequences
    results: _Results
    partials: _Partials
    table: PageTable
    mask: Matrix
    sinks: _Sinks
    tile_counter: View | None
    scoring: _Scoring
    group: int
    unused: int = 0


class _ForwardArguments(NamedTuple):
    q: Tma
    k: Tma
    v: Tma
    given: _Arguments


class _CombineArguments(NamedTuple):
    results: _Results
    partials: _Partials


_FORWARD = Variant("attention/hopper/forward.cu", "attention", _ForwardArguments)
_COMBINE = Variant("attention/hopper/combine.cu", "combine", _CombineArguments, starts_early=True)


class _Features(NamedTuple):
    """What a kernel is compiled for, besides its type and its tiling."""

    decodes: bool = False
    packed: bool = False
    page_size: int = 0
    has_mask: bool = False
    caps: bool = False
    sink: DType = dtypes.FLOAT32

    def keys_in_box(self, tiling: Tiling) -> int:
        """The keys that one TMA load brings. A box must not cross a page."""
        return math.gcd(self.page_size, tiling.keys)

    def variant(self, dtype: DType, tiling: Tiling) -> Variant:
        variant = _FORWARD.also(type=dtype, **tiling.defines(), decodes=self.decodes, packed=self.packed)
        variant = variant.also(paged=self.page_size > 0, piece=self.keys_in_box(tiling))
        return variant.also(has_mask=self.has_mask, caps=self.caps, sink=self.sink)


def _default_variants(target: Target) -> list[Variant]:
    if hopper.refusal(target):
        return []
    bf16, usual = dtypes.BFLOAT16, Tiling.of(128, 128)
    kinds = _Features(decodes=True), _Features(packed=True), _Features(decodes=True, page_size=16)
    others = usual.widened(), *(Tiling.of(*sizes) for sizes in ((64, 64), (192, 128), (256, 256)))
    plain = [_Features().variant(bf16, tiling) for tiling in (usual, *others)]
    return [*plain, *(each.variant(bf16, usual) for each in kinds), _COMBINE.also(type=bf16)]


def _tensor_map(array: View, axes: Ints, box: Ints) -> Tma:
    """``axes`` are those after the features, from the inside outwards."""
    extents = array.shape[3], *(array.shape[axis] for axis in axes)
    strides = tuple([hopper.checked_stride(array.shape[axis], array.strides[axis]) for axis in axes])
    return Tma(TensorMap(array.itemsize, extents, strides, (PANEL, *box), promotion=hopper.BOX_BYTES), array)


class _Runner:
    def __init__(self, problem: AttentionProblem, tiling: Tiling) -> None:
        self._problem, self._tiling, self._division = problem, tiling, Division.of(problem, tiling)
        self.name, page_size = f"{tiling.keys} keys", symbols.pin(problem.k.shape[2]) if problem.page_table else 0
        kinds = problem.is_packed, page_size, bool(problem.mask), problem.settings.softcap is not None
        features = _Features(self._division.decodes, *kinds, problem.sinks.dtype if problem.sinks else dtypes.FLOAT32)
        self._variant, self._keys_in_box = features.variant(problem.dtype, tiling), features.keys_in_box(tiling)

    @property
    def description(self) -> str:
        pack, positions, _, blocks, splits, _ = self._division
        tiles = f"tiles of {positions} queries of {pack} heads by {self._tiling.keys} keys"
        splitting = " that split the keys" * splits
        return f"flash attention on wgmma and TMA, {tiles}, {blocks} persistent blocks{splitting}"

    def __call__(self, operands: AttentionOperands, out: View | tuple[View, ...], stream: Queue) -> None:
        result, stats, *_ = *as_tuple(out), None
        assert result
        scratch = None if Spec.of(result).is_chunked(3) else views.new(stream, result.shape, result.dtype)
        with staging.copied_out(stream, result, scratch, "the result is copied out of whole, aligned chunks") as target:
            results = _Results(Heads.of(target), Heads.of(stats), Divisor.of(self._division.pack), result.shape[3])
            self._launch(operands, results, stream)

    def _launch(self, operands: AttentionOperands, results: _Results, stream: Queue) -> None:
        problem, division, sinks = self._problem, self._division, operands.sinks
        partials = self._partials(stream) if division.splits else _Partials()
        arguments = _Arguments(
            self._sequences(operands, stream),
            results,
            partials,
            PageTable.of(problem, operands, stream),
            Matrix.of(operands.mask and operands.mask.broadcast(problem.scores_shape)[:, 0, 0]),
            _Sinks(sinks, sinks.steps[0] if sinks else 0),
            None if division.decodes else hopper.tile_counter(stream),
            _scoring(problem.settings.scale, problem.settings.softcap),
            problem.group,
        )
        q = _tensor_map(operands.q, (1, 2, 0), (division.pack, division.positions))
        k, v = (_tensor_map(each, (2, 1, 0), (self._keys_in_box,)) for each in (operands.k, operands.v))
        given, shared = _ForwardArguments(q, k, v, arguments), hopper.shared_bytes(self._variant)
        launch(stream, self._variant, division.blocks, hopper.THREADS, given, shared)
        if division.splits:
            variant, blocks = _COMBINE.also(type=problem.dtype), division.blocks * partials.rows
            launch(stream, variant, blocks, _COMBINE_THREADS, _CombineArguments(results, partials))

    def _sequences(self, operands: AttentionOperands, stream: Queue) -> _Sequences:
        problem, (pack, positions, band, *_) = self._problem, self._division
        lengths, settings = structs.lengths_or_totals(problem, operands, stream), problem.settings
        tiles = problem.sequence_count, problem.q.shape[1] // pack, pack, positions
        return _Sequences._make((*lengths, *tiles, *structs.band(settings), settings.from_end, band))

    def _partials(self, stream: Queue) -> _Partials:
        division, features = self._division, self._tiling.value
        slots, rows = 2 * division.blocks, symbols.minimum(self._problem.q.shape[2], division.positions) * division.pack
        tiles = views.new(stream, (division.blocks, _SPLIT_TILE_BYTES), dtypes.UINT8)
        values, stats = (views.new(stream, (slots, rows, each), dtypes.FLOAT32) for each in (features, 1))
        return _Partials(tiles, values, stats, rows, features)


def _scoring(scale: float, softcap: float | None) -> _Scoring:
    return _Scoring(0.0, scale / math.log(2)) if softcap is None else _Scoring(scale / softcap, softcap / math.log(2))


def _hides_only_keys(mask: Spec, problem: AttentionProblem) -> bool:
    shape = problem.scores_shape
    strides = layout.broadcast_strides(mask.shape, mask.strides, shape)
    assert strides is not None
    return mask.dtype is dtypes.BOOL and all(not strides[axis] or shape[axis] == 1 for axis in (1, 2))


def _refusal(problem: AttentionProblem) -> str | None:
    sizes, operands = (problem.q.shape[3], problem.v.shape[3]), (problem.q, problem.k, problem.v)
    if reason := hopper.refusal(problem.device.info):
        return reason
    if problem.settings.dropout:
        return "takes no dropout"
    if problem.dtype not in hopper.WIDE_TYPES:
        return "needs bfloat16 or float16"
    if any(size % 8 or not 0 < size <= _LARGEST_HEAD for size in sizes):
        return f"needs head sizes that are multiples of 8, up to {_LARGEST_HEAD}"
    extents = math.prod(problem.q.shape[:3]), problem.keys, problem.k.shape[0]
    if symbols.minimum(*extents) < 1 or symbols.maximum(*extents) > _LONGEST_AXIS:
        return f"needs from 1 to {_LONGEST_AXIS:,} keys, and queries in all"
    if problem.settings.softcap is None and (reason := problem.settings.late_scaling_refusal()):
        return reason
    if problem.settings.softcap is not None and abs(problem.settings.scale) > _LARGEST_FLOAT * problem.settings.softcap:
        return "needs scale / softcap to be finite in float32"
    if not all(each.is_chunked(3) and not each.is_broadcast() for each in operands):
        return "needs rows of q, k and v that are contiguous and 16-byte aligned, and no broadcast or reversed axis"
    if problem.mask and not _hides_only_keys(problem.mask, problem):
        return "takes only a boolean mask that is the same for all the heads and queries"
    if problem.page_table and problem.k.shape[2] % _FEWEST_BOX_KEYS:
        return f"needs pages of a multiple of {_FEWEST_BOX_KEYS} keys"
    return None


def _runners(problem: AttentionProblem) -> Iterator[_Runner]:
    return (_Runner(problem, tiling) for tiling in hopper_tiles.tilings(problem))


HOPPER = Implementation("hopper", _runners, _refusal, _default_variants)
