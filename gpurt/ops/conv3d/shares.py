"""Adds up partial sums in a fixed order, through kernels_src/conv3d/add_shares.cu."""

from __future__ import annotations

import functools

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.runtime import elementwise
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream


@functools.cache
def _variant(out: DType, addend: DType) -> Variant:
    return Variant.of("conv3d/add_shares.cu", "add_shares", out=out.in_kernels, addend=addend.in_kernels)


def default_variants() -> list[Variant]:
    return [elementwise.specialise(_variant(dtypes.BFLOAT16, dtypes.BFLOAT16), 4)]


def add(out: Array, shares: Array, addend: Array | None, stream: Stream) -> None:
    """``out = shares.sum(0) + addend``, in float32. It may be the addend, or one of the shares."""
    variant = _variant(out._type, (out if addend is None else addend)._type)
    # A second view of the shares keeps the kernel's accesses aligned in all of them.
    views = [out, shares[0], shares[min(len(shares) - 1, 1)], addend]
    elementwise.launch(variant, views, stream, len(shares))
