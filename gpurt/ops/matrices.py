"""Arrays as the kernels' matrices; see gpurt/matrix.cuh."""

from __future__ import annotations

import struct

from gpurt.dtypes import DType
from gpurt.layout import round_up
from gpurt.runtime import arrays, copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

CHUNK_BYTES = 16

_MATRIX = struct.Struct("Qqq")


def pack(array: Array | None, rows: int = 0, columns: int = 1) -> bytes:
    """Two axes of ``array`` as a ``Matrix``."""
    if array is None:
        return bytes(_MATRIX.size)
    return _MATRIX.pack(array.ptr, array.strides[rows] // array.itemsize, array.strides[columns] // array.itemsize)


def is_chunked(array: Array, axis: int) -> bool:
    """Whether ``axis`` is contiguous and every run of it starts on a chunk, going forwards."""
    for index, (extent, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        if extent > 1 and (stride != array.itemsize if index == axis else stride < 0 or stride % CHUNK_BYTES):
            return False
    return array._ptr % CHUNK_BYTES == 0


def padded_bytes(rows: int, columns: int, dtype: DType) -> int:
    return rows * round_up(columns * dtype.itemsize, CHUNK_BYTES)


def with_chunked_rows(matrix: Array, stream: Stream) -> Array:
    """A copy of ``matrix`` in scratch memory, with each row padded to whole chunks."""
    rows, columns = matrix.shape
    padded = arrays.new(stream, (rows, round_up(columns, CHUNK_BYTES // matrix.itemsize)), matrix._type)[:, :columns]
    copies.copy(padded, matrix, stream)
    return padded
