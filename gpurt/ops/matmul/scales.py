"""Brings fp8 factors, each indexed [..., row, k], into a form that an engine can multiply."""

from collections.abc import Sequence

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.layout import Ints, ceil_div, round_up
from gpurt.operands import CHUNK_BYTES, rescaling, staging
from gpurt.operands.factors import BLOCK, Factor, pieces
from gpurt.operands.rescaling import Part
from gpurt.ops.matmul import batches
from gpurt.runtime import Queue, View, copies, views

SCALE_CHUNK = 4  # The libraries read scales 16 bytes at a time.


def halved_to_fnuz(stream: Queue, name: str, factor: Factor) -> Factor:
    """Half of every e4m3fn value is an e4m3fnuz value."""
    data = staging.padded(stream, factor.data.shape, dtypes.E4M3FNUZ)
    stream.note(f"{name} is converted exactly to {data.dtype}")
    rescaling.launch(data, factor.data, None, stream, factor=0.5)
    return factor._replace(data=data)


def with_scales_applied(stream: Queue, a: Factor, b: Factor, dtype: DType) -> tuple[Factor, Factor]:
    """Factors whose scales no longer vary along k, since they have been multiplied in.

    bfloat16 would round those products. So each is split into its rounding and the remainder, and the
    parts are concatenated along k: that keeps 16 bits, and still runs on the matrix unit.
    """
    terms: list[tuple[Part, Part]] = [("rounded", "rounded")]
    dtype = dtype if dtype is dtypes.BFLOAT16 else dtypes.FLOAT32
    if dtype is dtypes.BFLOAT16 and a.varies_along(-1):
        terms.append(("remainder", "finite"))
    if dtype is dtypes.BFLOAT16 and b.varies_along(-1):
        terms.append(("finite", "remainder"))
    stream.note(f"block scales are multiplied in, as {len(terms)} product(s) in {dtype}")
    left, right = zip(*terms, strict=True)
    return _concatenated(stream, a, left, dtype), _concatenated(stream, b, right, dtype)


def _concatenated(stream: Queue, factor: Factor, parts: Sequence[Part], dtype: DType) -> Factor:
    *rows, k = factor.data.shape
    data = staging.padded(stream, (*rows, len(parts) * k), dtype, batches.is_row_major(factor.data))
    for index, part in enumerate(parts):
        target = data[..., index * k : (index + 1) * k]
        if factor.varies_along(-1):
            for scales, codes, piece in factor.pieces(target):
                rescaling.launch(piece, codes, scales, stream, part=part)
        else:
            rescaling.launch(target, factor.data, None, stream, part=part)
    if factor.scales is None or factor.varies_along(-1):
        return Factor(data)
    return Factor(data, factor.scales, (*factor.extents[:-1], data.shape[-1]))


def by_row(stream: Queue, factor: Factor) -> View | None:
    """Scales that are constant along k, as an array that broadcasts to [..., row, 1]."""
    if factor.scales is None:
        return None
    shape = tuple([size if factor.varies_along(axis) else 1 for axis, size in enumerate(factor.data.shape)])
    if shape == factor.scales.shape:
        return factor.scales
    finer = views.new(stream, shape, dtypes.FLOAT32)
    _repeat(stream, factor, finer, (1,) * len(shape))
    return finer


def aligned(stream: Queue, scale: View | None) -> View | None:
    """cuBLASLt refuses even a single scale, at launch, unless it is aligned to 16 bytes."""
    if scale is None or not scale.address % CHUNK_BYTES:
        return scale
    stream.note("a scale is copied to align it")
    return copies.clone(scale, scale.dtype, stream)


def for_library(stream: Queue, name: str, factor: Factor, mode: str, rows: int) -> View:
    """A matrix's scales as BLASLt reads them in this mode, for the matrix padded to ``rows``."""
    true_rows, k = factor.data.shape
    extents = {"row": (1, k), "1x128": (1, BLOCK), "128x128": (BLOCK, BLOCK)}[mode]
    grid = down, across = ceil_div(true_rows, extents[0]), ceil_div(k, extents[1])
    square = mode == "128x128"
    shape = (ceil_div(rows, BLOCK), round_up(across, SCALE_CHUNK)) if square else (across, rows)
    same_blocks = (factor.extents[axis] == extents[axis] for axis in (0, 1) if factor.varies_along(axis))
    if factor.scales is not None and factor.scales.shape == grid and all(same_blocks):
        given = factor.scales if square else factor.scales.mT
        dense = given.shape == shape and layout.same_layout(shape, given.strides, layout.dense_strides(shape, 4))
        if dense and not given.address % CHUNK_BYTES:
            return given
    whole = views.new(stream, shape, dtypes.FLOAT32)
    stream.note(f"{name}'s scales are copied to suit the engine")
    if factor.scales is None or whole.size != down * across:
        copies.assign_number(whole, 1, stream)
    if factor.scales is not None:
        _repeat(stream, factor, (whole if square else whole.mT)[:down, :across], extents)
    return whole


def _repeat(stream: Queue, factor: Factor, finer: View, extents: Ints) -> None:
    """Repeat the scales over a grid of smaller blocks."""
    assert factor.scales is not None
    ratios = [
        coarse // fine if count > 1 else size
        for coarse, fine, count, size in zip(factor.extents, extents, factor.scales.shape, finer.shape, strict=True)
    ]
    for scales, target in pieces(tuple(ratios), factor.scales, finer):
        copies.copy(target, scales, stream)
