"""The host's side of the Hopper family; see kernels_src/include/gpurt/hopper/."""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

from gpurt import dtypes
from gpurt.backends.cuda import tensor_map
from gpurt.backends.cuda.tensor_map import TensorMap
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.layout import ceil_div
from gpurt.ops import matrices
from gpurt.ops.specs import Spec
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device

ARCH = "sm_90a"
WIDE_TYPES = (dtypes.BFLOAT16, dtypes.FLOAT16)
THREADS = 384
COLUMNS = 128  # of a block's tile
BOX_BYTES = 128  # the width of every box

_OUTPUT_TAIL = struct.Struct("ii")


class Tiling(NamedTuple):
    rows: int  # the most in a tile
    stages: int
    cluster: int
    load_rows: int  # in a box
    held: int = 0  # rows of results that leave during the next tile
    band: int = 12
    slab_bytes: int = 8 << 10
    row_unit: int = 16  # a group is shared among its tiles in these

    def defines(self, out_type: DType, more_stage_bytes: int = 0) -> dict[str, int]:
        stage = (COLUMNS + self.rows) * BOX_BYTES + more_stage_bytes
        barriers = 2048  # little of it is used, but boxes are aligned to 1024
        held = self.held if out_type in WIDE_TYPES else 0  # float32 would take twice the registers
        return self._asdict() | {"held": held, "shared_bytes": self.stages * stage + 4 * self.slab_bytes + barriers}

    def blocks(self, device: Device, row_tiles: int, columns: int) -> int:
        tiles = row_tiles * ceil_div(columns, COLUMNS * self.cluster)
        return self.cluster * min(device.info.multiprocessors // self.cluster, tiles)

    def describe(self, blocks: int) -> str:
        return (
            f"wgmma and TMA, tiles of up to {self.rows} x {COLUMNS} in {self.stages} stages, "
            f"{blocks} persistent blocks in clusters of {self.cluster}"
        )

    def __str__(self) -> str:
        return ",".join(map(str, self))


def refusal(target: Target) -> str | None:
    return None if target.arch == ARCH else f"needs a Hopper GPU ({ARCH}), and this is {target.arch}"


def checked_stride(extent: int, stride: int) -> int:
    """TMA checks even the stride of an axis with one element."""
    return stride if extent > 1 else tensor_map.ALIGNMENT


def encode(layout: TensorMap, array: Array) -> bytes:
    return tensor_map.encode(array.device._driver, layout, array._ptr)


def output(out: Array, shape: Tiling) -> tuple[bytes, bytes]:
    """The tensor map and the ``Output`` of one matrix in windows, or of several; see output.cuh."""
    layout = _output_map(Spec.of(out), shape.slab_bytes)
    packed = matrices.pack_batch(out) + _OUTPUT_TAIL.pack(out.shape[-1], layout is not None)
    return encode(layout, out) if layout else bytes(tensor_map.NBYTES), packed


@functools.lru_cache(maxsize=1024)
def _output_map(out: Spec, slab_bytes: int) -> TensorMap | None:
    *count, m, n = out.shape
    size = out.dtype.itemsize
    rows = slab_bytes // (COLUMNS // 2 * size)
    box = BOX_BYTES // size, rows
    if n * size % tensor_map.ALIGNMENT or not matrices.is_chunked(out, len(out.shape) - 1):
        return None
    stride = checked_stride(m, out.strides[-2])
    if count:
        return TensorMap(size, (n, m, count[0]), (stride, checked_stride(count[0], out.strides[0])), box)
    return TensorMap(size, (n, rows, m - rows + 1), (stride, stride), box) if m >= rows else None
