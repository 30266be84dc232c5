"""The gradient of a convolution's bias, through kernels_src/conv3d/bias_gradient.cu."""

from __future__ import annotations

import math
import struct

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, merge_axes
from gpurt.ops import matrices, specs
from gpurt.ops.conv3d import shares
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.operands import FLOATS, Operand, check_type
from gpurt.ops.outputs import ArrayOutput
from gpurt.ops.repeats import Filling
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, importing, kernels, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream, StreamLike

_THREADS, _IN_FLIGHT, _AXES = 256, 8, 4  # as in bias_gradient.cu
_BLOCKS_PER_MULTIPROCESSOR = 3
_LINES = struct.Struct(f"Q{2 * _AXES + 1}q")


def _variant(dtype: DType, along_channels: bool = False, along_pixels: bool = False) -> Variant:
    """Along one axis, a thread may read whole chunks."""
    count = CHUNK_BYTES // dtype.itemsize
    widths = {"channels": count if along_channels else 1, "pixels": count if along_pixels else 1}
    return Variant.of("conv3d/bias_gradient.cu", "bias_gradient", type=dtype.in_kernels, **widths)


def default_variants() -> list[Variant]:
    return [_variant(dtypes.BFLOAT16, along_channels=True), _variant(dtypes.BFLOAT16, along_pixels=True)]


@Filling
def bias_gradient(dy: Operand, out: tuple[Array], stream: StreamLike) -> None:
    """The sum of ``dy``, which is indexed NCDHW, over all but its channels: in float32, and in a fixed order."""
    dy = importing.view(dy, "conv3d: dy")
    if dy.ndim != 5:
        raise ValueError(f"conv3d: dy has shape {dy.shape}, but needs five axes")
    check_type("conv3d: dy", dy._type, FLOATS)
    output = ArrayOutput(dy.shape[1:2], check_type("conv3d: out", out[0]._type, FLOATS))
    output.check("conv3d", out[0], dy.device, {"dy": dy})
    if not output.is_empty:
        _sum(out[0], dy.transpose((0, 2, 3, 4, 1)), streams.resolve(stream, dy.device, [dy._buffer]))


def _sum(out: Array, dy: Array, stream: Stream) -> None:
    device, dtype = dy.device, dy._type
    axes = merge_axes(dy.shape[:4], dy.strides[:4])[::-1]
    extents, strides = zip(*axes, *[(1, 0)] * (_AXES - len(axes)), strict=True)
    merged, count = (
        Spec((*extents, len(out)), (*strides, dy.strides[4]), dtype, dy._ptr % CHUNK_BYTES),
        CHUNK_BYTES // dtype.itemsize,
    )
    along_pixels, along_channels = (
        merged.shape[axis] % count == 0 and matrices.is_chunked(merged, axis) for axis in (0, 4)
    )
    columns = len(out) // (count if along_channels else 1)
    across = 1 if abs(dy.strides[4]) > abs(strides[0]) > 0 else min(specs.bucket(columns), _THREADS)
    turns = ceil_div(extents[0], _THREADS // across * _IN_FLIGHT * (count if along_pixels else 1)) * math.prod(
        extents[1:]
    )
    strips = ceil_div(columns, across)
    splits = max(min(device.info.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // strips, turns), 1)

    partial = arrays.new(stream, (splits, len(out)), dtypes.FLOAT32, purpose="scratch")
    lines = _LINES.pack(dy._ptr, *extents, *(stride // dtype.itemsize for stride in merged.strides))
    values = partial._ptr, lines, turns, len(out), across, splits
    kernel = kernels.own(device, _variant(dtype, along_channels, along_pixels))
    kernel._submit(stream, strips * splits, _THREADS, 0, values, [dy._buffer], [partial._buffer])
    shares.add(out, partial, None, stream)
