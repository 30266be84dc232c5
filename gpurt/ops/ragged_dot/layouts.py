"""The layouts in which both kernel families read a ragged dot's operands, and the copies that give those."""

from typing import NamedTuple

from gpurt import dtypes
from gpurt.operands import BLOCK, Factor, FactorSpec, Spec, rescaling, staging
from gpurt.operands.factors import pieces
from gpurt.ops.ragged_dot.problem import RaggedProblem
from gpurt.runtime import Queue, copies, views

_SECTOR_BYTES = 32
_TALL_GROUP = 128  # rows


class Route(NamedTuple):
    """How one factor reaches a kernel: in place, or as a copy with chunked rows or columns."""

    spec: FactorSpec  # as it arrives
    note: str = ""  # why it is copied
    row_major: bool = True

    def take(self, factor: Factor, stream: Queue) -> Factor:
        if not self.note:
            return factor
        copy = staging.padded(stream, factor.data.shape, self.spec.data.dtype, self.row_major)
        if copy.dtype is factor.data.dtype:
            return factor._replace(data=staging.copied_in(stream, factor.data, copy, self.note))
        stream.note(self.note)
        for scales, codes, target in factor.pieces(copy):
            rescaling.rescale(target, codes, scales, stream)
        return Factor(copy)


def routes(problem: RaggedProblem) -> tuple[Route, Route]:
    """How lhs and rhs reach the kernel. The ragged axis must not be contiguous, and weights are read in place."""
    splits_k, strides = problem.splits_k, problem.rhs.data.strides
    return (
        _route("lhs", problem.lhs, -1, splits_k, row_major=not splits_k, chunked=True),
        _route("rhs", problem.rhs, -2, splits_k, row_major=splits_k or strides[-2] >= strides[-1], chunked=splits_k),
    )


def _route(name: str, factor: FactorSpec, k_axis: int, splits_k: bool, row_major: bool, chunked: bool) -> Route:
    given = factor.data if row_major else factor.data.mT
    if factor.data.dtype in dtypes.MXFP4:
        return Route(factor)
    if factor.varies_along(k_axis) and (splits_k or factor.extents[k_axis] % BLOCK):  # A group of k starts anywhere.
        why = "vary along the ragged k" if splits_k else f"change within {BLOCK} of k"
        note = f"{name} is dequantized, since its scales {why}"
        factor = FactorSpec(given._replace(dtype=dtypes.FLOAT32))
    elif chunked and (not given.is_chunked(1) or given.is_broadcast()):
        note = (
            f"{name} is copied, since its {'rows' if row_major else 'columns'} are not contiguous and 16-byte aligned"
        )
    else:
        return Route(factor)
    copy = Spec.padded(given.shape, factor.data.dtype)
    return Route(factor._replace(data=copy if row_major else copy.mT), note, row_major)


def shares_scales(factor: Factor | FactorSpec) -> bool:
    """Whether some rows, but not all, share a scale. A group can start on any row, so not every kernel takes that."""
    return factor.varies_along(0) and factor.extents[0] > 1


def needs_row_scales(problem: RaggedProblem) -> bool:
    """Whether to copy lhs's scales to one for each row, side by side. In tall groups, scattered scales cost a fifth."""
    scales = problem.lhs.scales
    if not scales or not problem.lhs.varies_along(0):
        return False
    is_scattered = scales.shape[1] > 1 and abs(scales.strides[0]) > _SECTOR_BYTES
    return shares_scales(problem.lhs) or (is_scattered and problem.m >= _TALL_GROUP * problem.groups)


def with_row_scales(factor: Factor, stream: Queue) -> Factor:
    """The factor with a scale for each row, and those of adjacent rows adjacent."""
    assert factor.scales is not None
    stream.note("lhs's scales are copied, so that those of adjacent rows are adjacent")
    finer = views.new(stream, (factor.data.shape[0], factor.scales.shape[1]), dtypes.FLOAT32, (1, 0))
    for scales, target in pieces((factor.extents[0], 1), factor.scales, finer):
        copies.copy(target, scales, stream)
    return Factor(factor.data, finer, (1, factor.extents[1]))
