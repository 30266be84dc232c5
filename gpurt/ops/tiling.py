"""Tile shapes for the portable family; see gpurt/tile/main_loop.cuh."""

from __future__ import annotations

from typing import NamedTuple

from gpurt.backends.protocol import Target
from gpurt.dtypes import DType

_ROW_BYTES = 128  # of k in a stage: one cache line of each row
_SHARED_BUDGET = 99 << 10  # leaves room for two blocks on the larger chips


class Tiling(NamedTuple):
    """A block's tile, the k of one stage, how many stages, and one warp's part of the tile."""

    rows: int
    columns: int
    depth: int
    stages: int
    warp_rows: int
    warp_columns: int

    def threads(self, target: Target) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * target.warp_size

    def shared_bytes(self, dtype: DType, out_type: DType) -> int:
        stages = self.stages * (self.rows + self.columns) * self.depth * dtype.itemsize
        return max(stages, self.rows * self.columns * out_type.itemsize)

    def define(self) -> str:
        return ",".join(map(str, self))


def uses_matrix_unit(target: Target, dtype: DType, tf32: bool) -> bool:
    return ("tf32" if tf32 else dtype.name) in target.matrix_types


def choose(target: Target, dtype: DType, tf32: bool, few_rows: bool) -> Tiling:
    """With ``few_rows`` memory is the limit, so the tile is short and the ring long."""
    rows, columns, stages = (32, 128, 4) if few_rows else (128, 128, 3)
    row_bytes = _ROW_BYTES
    while stages * (rows + columns) * row_bytes > min(target.shared_bytes, _SHARED_BUDGET):
        row_bytes //= 2
    if few_rows:
        warp = (32, 32)
    elif uses_matrix_unit(target, dtype, tf32) or target.warp_size > 32:
        warp = (64, 64)
    else:
        warp = (32, 64)  # plain operands take more registers
    return Tiling(rows, columns, row_bytes // dtype.itemsize, stages, *warp)
