"""Tile shapes for the portable family; see gpurt/tile/main_loop.cuh."""

from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType

_LINE_BYTES = 128  # A stage takes one cache line of each row.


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

    def shared_bytes(self, dtype: DType, out_type: DType, scaled: bool = False) -> int:
        stages = self.stages * (self.rows + self.columns) * (self.depth * dtype.itemsize + 4 * scaled)
        return max(stages, self.rows * self.columns * out_type.itemsize)

    def define(self) -> str:
        return ",".join(map(str, self))

    def describe(self, target: Target, dtype: DType, tf32: bool) -> str:
        unit = describe_unit(target, dtype, tf32)
        return f"{self.rows} x {self.columns} x {self.depth} tiles in {self.stages} stages, on {unit}"


def uses_matrix_unit(target: Target, dtype: DType, tf32: bool) -> bool:
    return ("tf32" if tf32 else dtype.name) in target.matrix_types


def describe_unit(target: Target, dtype: DType, tf32: bool) -> str:
    return "the matrix unit" if uses_matrix_unit(target, dtype, tf32) else "plain multiply-adds"


def choose(target: Target, dtype: DType, tf32: bool, few_rows: bool, chunked: bool, scaled: bool = False) -> Tiling:
    """With ``few_rows`` memory is the limit, so the tile is short and the pipeline long.

    ``scaled`` operands need two accumulators.
    """
    rows, stages = (32, 4) if few_rows else (128, 3)
    # Loads that wait in registers land within one step, and must leave registers for the accumulator.
    in_registers = not (target.async_copies and chunked)
    row_bytes = _LINE_BYTES // 2 if in_registers and not few_rows else _LINE_BYTES
    stages = stages if target.async_copies else 2
    if stages * (rows + 128) * (row_bytes + 4 * scaled) > target.shared_bytes:
        stages -= 1
    two_blocks_fit = 2 * stages * (rows + 128) * row_bytes <= target.shared_bytes and not scaled
    if few_rows:
        warp = (32, 32)
    elif target.warp_size > 32 or (uses_matrix_unit(target, dtype, tf32) and target.async_copies and two_blocks_fit):
        warp = (64, 64)
    else:
        warp = (32, 64)  # Plain operands and waiting loads take registers, and a lone block needs more warps.
    return Tiling(rows, 128, row_bytes // dtype.itemsize, stages, *warp)


def candidates(
    target: Target, dtype: DType, tf32: bool, few_rows: bool, chunked: bool, scaled: bool = False
) -> list[Tiling]:
    """The choice, and then what else the autotuner may try."""
    chosen, other = (choose(target, dtype, tf32, short, chunked, scaled) for short in (few_rows, not few_rows))
    tall = other if few_rows else chosen
    others = other, tall._replace(rows=64, warp_rows=32), tall._replace(columns=256)
    fitting = (each for each in others if each.shared_bytes(dtype, dtypes.FLOAT32, scaled) <= target.shared_bytes)
    return [chosen, *fitting]
