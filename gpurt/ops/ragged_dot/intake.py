"""Brings a ragged dot's operands into the form that both kernel families read."""

from __future__ import annotations

from typing import NamedTuple

from gpurt import dtypes
from gpurt.ops import matrices, rescaling
from gpurt.ops.factors import BLOCK, Factor, FactorSpec, pieces
from gpurt.ops.ragged_dot import sizes
from gpurt.ops.ragged_dot.problem import RaggedOperands, RaggedProblem
from gpurt.runtime import arrays, copies
from gpurt.runtime.streams import Stream

_SECTOR_BYTES = 32
_TALL_GROUP = 128  # rows


class _Route(NamedTuple):
    """How one factor reaches a kernel: in place, or as a copy with chunked rows."""

    spec: FactorSpec  # as it arrives
    note: str = ""  # why it is copied
    transposed: bool = False  # whether the copy's rows are its columns

    def take(self, factor: Factor, stream: Stream) -> Factor:
        if not self.note:
            return factor
        shape = (factor.data.mT if self.transposed else factor.data).shape
        dtype = self.spec.data.dtype
        copy = matrices.padded(stream, shape, dtype)
        copy = copy.mT if self.transposed else copy
        if dtype is factor.data._type:
            copies.copy(copy, factor.data, stream)
            return factor._replace(data=copy)
        for scales, codes, target in factor.pieces(copy):
            rescaling.rescale(target, codes, scales, stream)
        return Factor(copy)

    @property
    def nbytes(self) -> int:
        data = self.spec.data.mT if self.transposed else self.spec.data
        return matrices.padded_bytes(data.shape, data.dtype) if self.note else 0


def _route(name: str, factor: FactorSpec, k_axis: int, splits_k: bool, transposed: bool, chunked: bool) -> _Route:
    given = factor.data.mT if transposed else factor.data
    # A group of k can start anywhere in a block.
    if factor.varies_along(k_axis) and (splits_k or factor.extents[k_axis] % BLOCK):
        why = "vary along the ragged k" if splits_k else f"change within {BLOCK} of k"
        note = f"{name} is dequantized, since its scales {why}"
        factor = FactorSpec(given._replace(dtype=dtypes.FLOAT32))
    elif chunked and (not matrices.is_chunked(given, 1) or matrices.repeats(given)):
        lines = "columns" if transposed else "rows"
        note = f"{name} is copied, since its {lines} are not contiguous and 16-byte aligned"
    else:
        return _Route(factor)
    copy = matrices.padded_spec(given.shape, factor.data.dtype)
    return _Route(factor._replace(data=copy.mT if transposed else copy), note, transposed)


def shares_scales(factor: Factor | FactorSpec) -> bool:
    """Among some rows but not all. A group can start on any row, so that will not always do."""
    return factor.varies_along(0) and factor.extents[0] > 1


def with_row_scales(factor: Factor, stream: Stream) -> Factor:
    """With a copy of its scales that has them for each row, adjacent."""
    assert factor.scales is not None
    finer = arrays.new(stream, (len(factor.data), factor.scales.shape[1]), dtypes.FLOAT32, (1, 0), "scratch")
    for scales, target in pieces((factor.extents[0], 1), factor.scales, finer):
        copies.copy(target, scales, stream)
    return Factor(factor.data, finer, (1, factor.extents[1]))


def _bytes_of_row_scales(problem: RaggedProblem) -> int:
    """0 if lhs's own will do. Where arithmetic is the limit, scattered ones cost a fifth."""
    scales = problem.lhs.scales
    if not scales or not problem.lhs.varies_along(0):
        return 0
    scattered = scales.shape[1] > 1 and abs(scales.strides[0]) > _SECTOR_BYTES
    is_tall = problem.m >= _TALL_GROUP * problem.groups
    return 4 * problem.m * scales.shape[1] if (scattered and is_tall) or shares_scales(problem.lhs) else 0


class Intake:
    """The ragged axis must not be the contiguous one. Weights are read as they lie.

    ``row_scales`` is for a kernel whose every stage reads a scale for each row of lhs.
    """

    def __init__(self, problem: RaggedProblem, row_scales: bool = False) -> None:
        splits_k = problem.splits_k
        by_columns = problem.rhs.data.strides[-2] < problem.rhs.data.strides[-1]
        self._lhs = _route("lhs", problem.lhs, -1, splits_k, transposed=splits_k, chunked=True)
        self._rhs = _route("rhs", problem.rhs, -2, splits_k, transposed=by_columns and not splits_k, chunked=splits_k)
        self.lhs, self.rhs = self._lhs.spec, self._rhs.spec
        self.notes = [route.note for route in (self._lhs, self._rhs) if route.note]
        self._scale_bytes = _bytes_of_row_scales(problem) if row_scales else 0
        if self._scale_bytes:
            self.notes.append("lhs's scales are copied, so that those of adjacent rows are adjacent")
        self.nbytes = self._lhs.nbytes + self._rhs.nbytes + self._scale_bytes

    def __call__(self, operands: RaggedOperands, stream: Stream) -> tuple[RaggedOperands, bytes]:
        """The operands, all on the device, and their ``GroupSizes``."""
        lhs, rhs = self._lhs.take(operands.lhs, stream), self._rhs.take(operands.rhs, stream)
        on_device, packed = sizes.for_kernel(operands.sizes, stream)
        if self._scale_bytes:
            lhs = with_row_scales(lhs, stream)
        return RaggedOperands(lhs, rhs, on_device, operands.bias), packed
