"""Arrays as kernels take them; see gpurt/matrix.cuh and gpurt/scales.cuh."""

from __future__ import annotations

import struct

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.layout import Ints, round_up
from gpurt.ops.factors import Factor
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, copies
from gpurt.runtime.arrays import Array
from gpurt.runtime.elementwise import CHUNK_BYTES as CHUNK_BYTES
from gpurt.runtime.streams import Stream

INTEGER_TYPES = (dtypes.INT32, dtypes.INT64, dtypes.BY_NAME["uint64"])  # see gpurt/integers.cuh

BATCH = struct.Struct("Qqqq")  # the address, and the strides of a row, a column and a matrix
_MATRIX = struct.Struct("Qqq")
_SCALES = struct.Struct("QqqqIII4x")


def pack(array: Array | None) -> bytes:
    if array is None:
        return bytes(_MATRIX.size)
    (rows, columns), size = array.strides, array._type.itemsize
    return _MATRIX.pack(array._ptr, rows // size, columns // size)


def pack_batch(array: Array) -> bytes:
    """One matrix is a batch of one."""
    (*outer, rows, columns), size = array.strides, array._type.itemsize
    return BATCH.pack(array._ptr, rows // size, columns // size, sum(outer) // size)


def pack_scales(factor: Factor) -> bytes:
    """``factor`` is indexed (matrix if there are several, row or column, k)."""
    if (scales := factor.scales) is None:
        return _SCALES.pack(0, 0, 0, 0, 1, 1, 1)
    strides = [stride // 4 if count > 1 else 0 for count, stride in zip(scales.shape, scales.strides, strict=True)]
    return _SCALES.pack(scales._ptr, *strides[-2:], sum(strides[:-2]), *(1, *factor.extents)[-3:])


def as_kernel_integers(array: Array, stream: Stream) -> Array:
    return array if array._type in INTEGER_TYPES else copies.clone(array, dtypes.INT64, stream)


def is_chunked(spec: Spec, axis: int) -> bool:
    """Whether ``axis`` is contiguous and every run of it starts on a chunk, going forwards."""
    for index, (extent, stride) in enumerate(zip(spec.shape, spec.strides, strict=True)):
        if extent > 1 and (stride != spec.dtype.itemsize if index == axis else stride < 0 or stride % CHUNK_BYTES):
            return False
    return spec.misalignment == 0


def repeats(spec: Spec) -> bool:
    return any(extent > 1 and not stride for extent, stride in zip(spec.shape, spec.strides, strict=True))


def padded_shape(shape: Ints, dtype: DType) -> Ints:
    """With each row padded to whole chunks."""
    return *shape[:-1], round_up(shape[-1], CHUNK_BYTES // dtype.itemsize)


def padded_spec(shape: Ints, dtype: DType) -> Spec:
    """C order, within the padded shape."""
    return Spec.dense(padded_shape(shape, dtype), dtype)._replace(shape=shape)


def padded_bytes(shape: Ints, dtype: DType) -> int:
    return shape[0] * padded_spec(shape, dtype).strides[0] if all(shape) else 0


def padded(stream: Stream, shape: Ints, dtype: DType) -> Array:
    """Scratch memory that is laid out so."""
    whole = arrays.new(stream, padded_shape(shape, dtype), dtype, purpose="scratch")
    return whole if whole.shape == shape else whole._view(shape, whole.strides)
