"""The host's side of the Hopper family; see kernels_src/include/gpurt/hopper/."""

from typing import NamedTuple

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target, TensorMap
from gpurt.dtypes import DType
from gpurt.families.structs import Batch
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import CHUNK_BYTES, Spec
from gpurt.runtime import Device, Queue, Tma, View

ARCH = "sm_90a"
WIDE_TYPES = (dtypes.BFLOAT16, dtypes.FLOAT16)
THREADS = 384
COLUMNS = 128  # of a block's usual tile
BOX_BYTES = 128  # the width of a box, unless it holds quantized weights


class Tiling(NamedTuple):
    rows: int  # the most in a tile
    stages: int
    cluster: int
    load_rows: int  # in a box
    held: int = 0  # rows of results that leave during the next tile
    band: int = 12
    subtile_bytes: int = 8 << 10  # of the epilogue
    subtiles: int = 4
    row_unit: int = 16  # the unit in which a group is divided among its tiles
    columns: int = COLUMNS
    depth: int = 64  # the k of a stage
    resident: int = 1  # blocks on a multiprocessor

    def defines(self, out_type: DType, stage_bytes: int | None = None) -> dict[str, int]:
        """By default a stage holds 16-bit operands, and nothing else."""
        stage = stage_bytes or 2 * (self.columns + self.rows) * self.depth
        barriers = 2048  # Little of it is used, but boxes are aligned to 1024.
        held = self.held if out_type in WIDE_TYPES else 0  # float32 would take twice the registers.
        shared = self.stages * stage + self.subtiles * self.subtile_bytes + barriers
        return self._asdict() | {"held": held, "shared_bytes": shared}

    def blocks(self, device: Device, row_tiles: int, columns: int) -> int:
        tiles = row_tiles * ceil_div(columns, self.columns * self.cluster)
        return self.cluster * symbols.minimum(self.resident * device.info.multiprocessors // self.cluster, tiles)

    def describe(self, blocks: int) -> str:
        return (
            f"wgmma and TMA, tiles of up to {self.rows} x {self.columns} in {self.stages} stages, "
            f"{blocks} persistent blocks in clusters of {self.cluster}"
        )

    def __str__(self) -> str:
        return ",".join(map(str, self))


def refusal(target: Target) -> str | None:
    return None if target.arch == ARCH else f"needs a Hopper GPU ({ARCH}), and this is {target.arch}"


def shared_bytes(variant: Variant) -> int:
    return int(dict(variant.defines)["GPURT_SHARED_BYTES"])


def checked_stride(extent: int, stride: int) -> int:
    """TMA checks even the stride of an axis with one element."""
    return symbols.apply(_checked_stride, extent, stride)


def _checked_stride(extent: int, stride: int) -> int:
    return stride if extent > 1 else CHUNK_BYTES


def tile_counter(stream: Queue) -> View:
    """The counter from which persistent blocks take their next tile; see work_queue.cuh."""
    memory = stream.counters()
    return View(memory, memory.address, (), (), dtypes.INT32)


class Output(NamedTuple):
    """Where a kernel stores its result, and whether it may use TMA; see output.cuh."""

    matrices: Batch
    columns: int
    has_map: bool


def output(out: View, shape: Tiling) -> tuple[Tma, Output]:
    """The arguments for a result that is one matrix, seen in windows, or several."""
    layout = _output_map(Spec.of(out), shape.subtile_bytes)
    return Tma(layout, out, is_written=True), Output(Batch.of(out), out.shape[-1], layout is not None)


def _output_map(out: Spec, subtile_bytes: int) -> TensorMap | None:
    *count, m, n = out.shape
    size = out.dtype.itemsize
    rows = subtile_bytes // (COLUMNS // 2 * size)
    box = BOX_BYTES // size, rows
    if n * size % CHUNK_BYTES or not out.is_chunked(len(out.shape) - 1):
        return None
    stride = checked_stride(m, out.strides[-2])
    if count:
        return TensorMap(size, (n, m, count[0]), (stride, checked_stride(count[0], out.strides[0])), box)
    return TensorMap(size, (n, rows, m - rows + 1), (stride, stride), box) if m >= rows else None
