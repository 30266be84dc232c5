"""Tile shapes for the portable family; see gpurt/tile/main_loop.cuh."""

from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.protocol import DeviceInfo, Target
from gpurt.dtypes import DType
from gpurt.layout import ceil_div, round_up

_LINE_BYTES = 128  # A stage takes one cache line of each row.
_WIDE = 256  # columns
_TILES_TO_BALANCE = 4  # for each multiprocessor


class Tiling(NamedTuple):
    """A block's tile, the k of one stage, how many stages, and one warp's part of the tile."""

    rows: int
    columns: int
    depth: int
    stages: int
    warp_rows: int
    warp_columns: int

    @property
    def used_columns(self) -> int:
        """Those that its warps cover."""
        return self.columns // self.warp_columns * self.warp_columns

    def threads(self, target: Target) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * target.warp_size

    def shared_bytes(self, dtype: DType, out_type: DType, scaled: bool = False) -> int:
        stages = self.stages * (self.rows + self.columns) * (self.depth * dtype.itemsize + 4 * scaled)
        return max(stages, self.rows * self.columns * out_type.itemsize)

    def define(self) -> str:
        return ",".join(map(str, self))

    def describe(self, target: Target, dtype: DType, tf32: bool) -> str:
        unit = describe_unit(target, dtype, tf32)
        return f"{self.rows} x {self.used_columns} x {self.depth} tiles in {self.stages} stages, on {unit}"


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


def fills_wide_tiles(info: DeviceInfo, rows: int, columns: int) -> bool:
    """Whether a result has work for tiles of twice the usual width, which read a quarter less from L2."""
    is_large = ceil_div(rows, 128) * ceil_div(columns, _WIDE) >= _TILES_TO_BALANCE * info.multiprocessors
    return is_large and round_up(columns, _WIDE) <= columns + columns // 16


def candidates(
    target: Target, dtype: DType, tf32: bool, few_rows: bool, chunked: bool, scaled: bool = False, wide: bool = False
) -> list[Tiling]:
    """The choice, and then what else the autotuner may try. ``wide`` is the answer of ``fills_wide_tiles``."""
    chosen, other = (choose(target, dtype, tf32, short, chunked, scaled) for short in (few_rows, not few_rows))
    tall = other if few_rows else chosen
    # A wide block is alone on its multiprocessor, which only the prefetching main loop keeps busy.
    prefetches = uses_matrix_unit(target, dtype, tf32) and target.async_copies and chunked and not scaled
    widest = tall._replace(columns=_WIDE, warp_rows=64 if prefetches else tall.warp_rows)
    others = other, tall._replace(rows=64, warp_rows=32), widest
    fitting = [each for each in others if each.shared_bytes(dtype, dtypes.FLOAT32, scaled) <= target.shared_bytes]
    if wide and prefetches and not few_rows and widest in fitting:
        return [fitting.pop(), chosen, *fitting]
    return [chosen, *fitting]
