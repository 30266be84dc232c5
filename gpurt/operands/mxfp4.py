"""MXFP4: e2m1 codes, two to a byte with the low nibble first, and a power of two for each 32 of them.

Hopper widens them faster if each block's bits are in another order. An array in that prepacked order is int8, and one
in a checkpoint's is uint8, so that neither can be taken for the other.
"""

from typing import NamedTuple

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.operands.checks import Values, check_type, common_device
from gpurt.operands.factors import Factor, FactorSpec
from gpurt.runtime import Device, Queue, View, copies, elementwise, host_view, views
from gpurt.runtime.arrays.elementwise import Shape, Strided

NAME, PREPACKED_NAME = "mxfp4", "mxfp4.prepacked"  # Only gpurt's own code uses the second.
BLOCK, BLOCK_BYTES = 32, 16
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of the codes 0 to 7; the next eight are their negatives

CODES = {dtypes.UINT8: dtypes.FP4, dtypes.INT8: dtypes.FP4_PREPACKED}  # by the type of the array that holds them
BYTE_TYPES = {NAME: dtypes.UINT8, PREPACKED_NAME: dtypes.INT8}
PREPACKING_ARCH = "sm_90a"

_PAIRS = {2: dtypes.BITS[4], 4: dtypes.BITS[8], 8: dtypes.BY_NAME["complex128"]}  # types that move two values


class _DequantizeArguments(NamedTuple):
    shape: Shape
    out: Strided
    codes: Strided
    scales: Strided


class _ReorderArguments(NamedTuple):
    shape: Shape
    out: Strided
    codes: Strided
    out_step: int
    codes_step: int


def block(rank: int) -> Ints:
    return *[1] * (rank - 1), BLOCK


def prepacks_on(device: Device) -> bool:
    return device.info.arch == PREPACKING_ARCH


def packed_bytes(op: str, blocks: View, scales: View, byte_type: DType = dtypes.UINT8) -> View:
    """Check a checkpoint's two arrays, and return the first as [..., k / 2]."""
    check_type(f"{op}: blocks", blocks.dtype, [byte_type])
    check_type(f"{op}: scales", scales.dtype, [dtypes.UINT8, dtypes.E8M0])
    common_device(op, {"blocks": blocks, "scales": scales})
    flat = (*scales.shape[:-1], *[count * BLOCK_BYTES for count in scales.shape[-1:]])
    if not flat or (blocks.shape != flat and blocks.shape != (*scales.shape, BLOCK_BYTES)):
        needs = "blocks [..., k/2] or [..., k/32, 16] need scales [..., k/32]"
        raise ValueError(f"{op}: blocks has shape {blocks.shape} and scales {scales.shape}, but {needs}")
    if not (packed := blocks.reshaped(flat) if blocks.ndim > scales.ndim else blocks):
        raise ValueError(f"{op}: blocks has strides {blocks.strides}, so its last two axes are not one run; copy it")
    return packed


def packed_axis(factor: Factor | FactorSpec) -> int:
    return factor.extents.index(BLOCK)


def in_blocks(array: View) -> View:
    """The last axis in runs of 16, for an array with one element for each byte of codes."""
    (*outer, length), step = array.shape, array.strides[-1]
    return array.strided((*outer, length // BLOCK_BYTES, BLOCK_BYTES), (*array.strides[:-1], BLOCK_BYTES * step, step))


def reorder_variant(prepacks: bool) -> Variant:
    return Variant("mxfp4/reorder.cu", "reorder", _ReorderArguments).also(prepacks=prepacks)


def reorder(out: View, codes: View, stream: Queue) -> None:
    """Prepack them if ``out`` is int8, and otherwise restore them. Both are packed along their last axis."""
    prepacks, views_of = out.dtype is dtypes.INT8, [each.reinterpret(dtypes.UINT8) for each in (out, codes)]
    if stream.runs_python:
        target, source = map(host_view, views_of)
        copies.run_on_host(stream, lambda: copies.assign(target, _reordered(source, prepacks)), [codes], [out])
    else:
        firsts = [each[..., ::BLOCK_BYTES] for each in views_of]
        elementwise.launch(stream, reorder_variant(prepacks), firsts, out.strides[-1], codes.strides[-1])


def dense_copy(array: View, axis: int, dtype: DType, stream: Queue, purpose: str = "scratch") -> View:
    """Copy codes or scales so that ``axis`` is contiguous. Codes are reordered if ``dtype`` has the other order."""
    order = sorted(range(array.ndim), key=axis.__eq__)
    copy = views.new(stream, array.shape, dtype, order, purpose)
    (copies.copy if dtype is array.dtype else reorder)(copy.transpose(order), array.transpose(order), stream)
    return copy


def in_checkpoint_order(factor: Factor, stream: Queue) -> Factor:
    """Copy a prepacked factor into a checkpoint's byte order, and return any other as it is."""
    if factor.data.dtype is not dtypes.FP4_PREPACKED:
        return factor
    stream.note("prepacked MXFP4 is copied into a checkpoint's order")
    return factor._replace(data=dense_copy(factor.data, packed_axis(factor), dtypes.FP4, stream))


def _reordered(packed: Values, prepacks: bool) -> Values:
    """Convert codes to or from the prepacked order, as kernels_src/mxfp4/reorder.cu does."""
    pair, lane, half, part = np.indices((4, 4, 2, 4)).reshape(4, -1)
    field, left_over = np.where(part == 3, 15, 6 + part), (part + 3) % 5
    places = 32 * lane + (16 * half + np.where(pair == 3, left_over, field + 3 * pair)) % 32
    bits = np.unpackbits(packed.reshape(-1, BLOCK_BYTES), -1, bitorder="little")
    return np.packbits(bits[:, places.argsort() if prepacks else places], -1, bitorder="little").reshape(packed.shape)


def dequantize_variant(dtype: DType) -> Variant:
    return Variant("mxfp4/dequantize.cu", "dequantize", _DequantizeArguments).also(to=dtype)


def launch_dequantize(out: View, factor: Factor, stream: Queue) -> None:
    """``out`` must be dense, with the packed axis fastest."""
    assert factor.scales is not None
    axis = packed_axis(factor)
    order = [*range(axis), *range(axis + 1, out.ndim), axis]
    codes, scales = in_checkpoint_order(factor, stream).data.transpose(order), factor.scales.transpose(order)
    pairs = out.transpose(order)[..., ::2].reinterpret(_PAIRS[out.itemsize])
    arrays = [in_blocks(pairs), in_blocks(codes), scales[..., None]]
    elementwise.launch(stream, dequantize_variant(out.dtype), arrays)


def unpack(packed: Values, dtype: DType, axis: int) -> Values:
    """The codes' values on the host, before their scales."""
    if dtype is dtypes.FP4_PREPACKED:
        packed = _reordered(packed.swapaxes(axis, -1), prepacks=False).swapaxes(axis, -1)
    table = np.array([*MAGNITUDES, *np.negative(MAGNITUDES)], np.float32)
    shape = (*packed.shape[:axis], 2 * packed.shape[axis], *packed.shape[axis + 1 :])
    return table[np.stack([packed & 15, packed >> 4], axis + 1).reshape(shape)]
