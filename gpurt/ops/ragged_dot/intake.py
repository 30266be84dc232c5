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


class _Route(NamedTuple):
    """How one factor reaches a kernel: in place, or as a copy with chunked rows."""

    spec: FactorSpec  # as it arrives
    note: str = ""  # why it is copied
    transposed: bool = False  # whether the copy's rows are its columns

    def take(self, factor: Factor, stream: Stream) -> Factor:
        if not self.note:
            return factor
        shape, dtype = (factor.data.mT if self.transposed else factor.data).shape, self.spec.data.dtype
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
        factor, note = (
            FactorSpec(given._replace(dtype=dtypes.FLOAT32)),
            f"{name} is dequantized, since its scales {why}",
        )
    elif chunked and (not matrices.is_chunked(given, 1) or matrices.repeats(given)):
        note = (
            f"{name} is copied, since its {'columns' if transposed else 'rows'} are not contiguous and 16-byte aligned"
        )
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


class Intake:
    """The ragged axis must not be the contiguous one. Weights are read as they lie."""

    def __init__(self, problem: RaggedProblem) -> None:
        splits_k, by_columns = problem.splits_k, problem.rhs.data.strides[-2] < problem.rhs.data.strides[-1]
        self._lhs = _route("lhs", problem.lhs, -1, splits_k, transposed=splits_k, chunked=True)
        self._rhs = _route("rhs", problem.rhs, -2, splits_k, transposed=by_columns and not splits_k, chunked=splits_k)
        self.lhs, self.rhs = self._lhs.spec, self._rhs.spec
        self.notes = [route.note for route in (self._lhs, self._rhs) if route.note]
        self.nbytes = self._lhs.nbytes + self._rhs.nbytes

    def __call__(self, operands: RaggedOperands, stream: Stream) -> tuple[RaggedOperands, bytes]:
        """The operands, all on the device, and their ``GroupSizes``."""
        lhs, rhs = self._lhs.take(operands.lhs, stream), self._rhs.take(operands.rhs, stream)
        on_device, packed = sizes.for_kernel(operands.sizes, stream)
        return RaggedOperands(lhs, rhs, on_device, operands.bias), packed
