"""Brings fp8 factors, each indexed [..., row, k], into a form that an engine can multiply."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.layout import Ints, ceil_div, round_up
from gpurt.ops import rescaling
from gpurt.ops.factors import BLOCK, Factor, pieces
from gpurt.ops.matmul import stacks
from gpurt.ops.matrices import CHUNK_BYTES
from gpurt.ops.rescaling import Part
from gpurt.ops.script import Script
from gpurt.runtime import copies
from gpurt.runtime.arrays import Array

SCALE_CHUNK = 4  # libraries read scales 16 bytes at a time


def halved_to_fnuz(script: Script, name: str, factor: Factor) -> Factor:
    """Half of every e4m3fn value is an e4m3fnuz value."""
    data = stacks.padded(script, factor.data.shape, dtypes.E4M3FNUZ)
    note = f"{name} is converted exactly to {data._type}"
    script.do(functools.partial(rescaling.launch, factor=0.5), data, factor.data, None, note=note)
    return factor._replace(data=data)


def absorbed(script: Script, a: Factor, b: Factor, dtype: DType) -> tuple[Factor, Factor]:
    """Factors whose scales no longer vary along k, since they have been multiplied in.

    bfloat16 would round those products. So each is split into its rounding and the remainder, and the
    parts are laid side by side along k: that keeps 16 bits, and the matrix unit.
    """
    terms: list[tuple[Part, Part]] = [("rounded", "rounded")]
    dtype = dtype if dtype is dtypes.BFLOAT16 else dtypes.FLOAT32
    if dtype is dtypes.BFLOAT16 and a.varies_along(-1):
        terms.append(("remainder", "finite"))
    if dtype is dtypes.BFLOAT16 and b.varies_along(-1):
        terms.append(("finite", "remainder"))
    script.notes[f"block scales are multiplied in, as {len(terms)} product(s) in {dtype}"] = None
    left, right = zip(*terms, strict=True)
    return _side_by_side(script, a, left, dtype), _side_by_side(script, b, right, dtype)


def _side_by_side(script: Script, factor: Factor, parts: Sequence[Part], dtype: DType) -> Factor:
    *rows, k = factor.data.shape
    data = stacks.padded(script, (*rows, len(parts) * k), dtype, stacks.is_row_major(factor.data))
    for index, part in enumerate(parts):
        target, step = data[..., index * k : (index + 1) * k], functools.partial(rescaling.launch, part=part)
        if factor.varies_along(-1):
            for scales, codes, piece in factor.pieces(target):
                script.do(step, piece, codes, scales)
        else:
            script.do(step, target, factor.data, None)
    if factor.scales is None or factor.varies_along(-1):
        return Factor(data)
    return Factor(data, factor.scales, (*factor.extents[:-1], data.shape[-1]))


def by_row(script: Script, factor: Factor) -> Array | None:
    """Scales that are constant along k, as an array that broadcasts to [..., row, 1]."""
    if factor.scales is None:
        return None
    shape = tuple([size if factor.varies_along(axis) else 1 for axis, size in enumerate(factor.data.shape)])
    if shape == factor.scales.shape:
        return factor.scales
    finer = script.scratch(shape, dtypes.FLOAT32)
    _spread(script, factor, finer, (1,) * len(shape))
    return finer


def follows_blocks(factor: Factor) -> bool:
    return not factor.varies_along(-1) or factor.extents[-1] % BLOCK == 0


def has_square_blocks(factor: Factor) -> bool:
    return factor.varies_along(-1) and (not factor.varies_along(-2) or factor.extents[-2] % BLOCK == 0)


def aligned(script: Script, scale: Array | None) -> Array | None:
    """cuBLASLt refuses even a single scale, at launch, unless it starts a chunk."""
    if scale is None or not scale._ptr % CHUNK_BYTES:
        return scale
    copy = script.scratch(scale.shape, scale._type)
    script.do(copies.copy, copy, scale, note="a scale is copied to align it")
    return copy


def for_library(script: Script, name: str, factor: Factor, mode: str, rows: int) -> Array:
    """A matrix's scales as BLASLt reads them in this mode, for the matrix padded to ``rows``."""
    true_rows, k = factor.data.shape
    extents = {"row": (1, k), "1x128": (1, BLOCK), "128x128": (BLOCK, BLOCK)}[mode]
    grid = down, across = ceil_div(true_rows, extents[0]), ceil_div(k, extents[1])
    square = mode == "128x128"
    shape = (ceil_div(rows, BLOCK), round_up(across, SCALE_CHUNK)) if square else (across, rows)
    if factor.scales is not None and factor.scales.shape == grid and _has_blocks(factor, extents):
        given = factor.scales if square else factor.scales.mT
        dense = given.shape == shape and layout.same_layout(shape, given.strides, layout.dense_strides(shape, 4))
        if dense and not given._ptr % CHUNK_BYTES:
            return given
    whole = script.scratch(shape, dtypes.FLOAT32)
    script.notes[f"{name}'s scales are copied to suit the engine"] = None
    if factor.scales is None or whole.size != down * across:
        script.fill(whole, 1)
    if factor.scales is not None:
        _spread(script, factor, (whole if square else whole.mT)[:down, :across], extents)
    return whole


def _has_blocks(factor: Factor, extents: Ints) -> bool:
    return all(factor.extents[axis] == extent for axis, extent in enumerate(extents) if factor.varies_along(axis))


def _spread(script: Script, factor: Factor, finer: Array, extents: Ints) -> None:
    """Repeat the scales over a grid of smaller blocks."""
    assert factor.scales is not None
    ratios = [
        coarse // fine if count > 1 else size
        for coarse, fine, count, size in zip(factor.extents, extents, factor.scales.shape, finer.shape, strict=True)
    ]
    for scales, target in pieces(tuple(ratios), factor.scales, finer):
        script.do(copies.copy, target, scales)
