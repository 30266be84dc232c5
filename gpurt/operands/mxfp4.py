"""MXFP4: e2m1 codes, two to a byte with the low nibble first, and a power of two for each 32 of them."""

from typing import NamedTuple

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.operands.checks import Values, check_type, common_device
from gpurt.operands.factors import Factor, FactorSpec
from gpurt.runtime import Queue, View, elementwise
from gpurt.runtime.arrays.elementwise import Shape, Strided

NAME = "mxfp4"
BLOCK, BLOCK_BYTES = 32, 16
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of the codes 0 to 7; the next eight are their negatives

_PAIRS = {2: dtypes.BITS[4], 4: dtypes.BITS[8], 8: dtypes.BY_NAME["complex128"]}  # types that move two values


class _DequantizeArguments(NamedTuple):
    shape: Shape
    out: Strided
    codes: Strided
    scales: Strided


def block(rank: int) -> Ints:
    return *[1] * (rank - 1), BLOCK


def packed_bytes(op: str, blocks: View, scales: View) -> View:
    """Check a checkpoint's two arrays, and return the first as [..., k / 2]."""
    check_type(f"{op}: blocks", blocks.dtype, [dtypes.UINT8])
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


def dequantize_variant(dtype: DType) -> Variant:
    return Variant("mxfp4/dequantize.cu", "dequantize", _DequantizeArguments).also(to=dtype)


def launch_dequantize(out: View, factor: Factor, stream: Queue) -> None:
    """``out`` must be dense, with the packed axis fastest."""
    assert factor.scales is not None
    axis = packed_axis(factor)
    order = [*range(axis), *range(axis + 1, out.ndim), axis]
    codes, scales = factor.data.transpose(order), factor.scales.transpose(order)
    pairs = out.transpose(order)[..., ::2].reinterpret(_PAIRS[out.itemsize])
    arrays = [in_blocks(pairs), in_blocks(codes), scales[..., None]]
    elementwise.launch(stream, dequantize_variant(out.dtype), arrays)


def unpack(packed: Values, axis: int) -> Values:
    """The codes' values on the host, before their scales."""
    table = np.array([*MAGNITUDES, *np.negative(MAGNITUDES)], np.float32)
    shape = (*packed.shape[:axis], 2 * packed.shape[axis], *packed.shape[axis + 1 :])
    return table[np.stack([packed & 15, packed >> 4], axis + 1).reshape(shape)]
