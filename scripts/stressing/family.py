"""What describes one kind of call, and the random operands that several kinds share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

import gpurt as rt
from stressing import references
from stressing.references import Values

Shape: TypeAlias = tuple[int, ...]
Generator: TypeAlias = np.random.Generator

BF16 = np.dtype(ml_dtypes.bfloat16)
GROUPS, BLOCK = 4, 128
LAST_BIT = 0.01  # It lets a bfloat16 result round the other way.


class Family(NamedTuple):
    """Its shapes differ only in run-time sizes, so they share a few kernels."""

    operands: Callable[[Generator, int], list[Values]]  # on the host, for a size from 1 up
    call: Callable[..., Any]
    reference: Callable[..., list[Values]]
    share: int  # of the shapes, which is small where a new one takes long to plan
    tolerance: float = 0  # as a share of the largest value. Sums of small integers need none.
    most_shapes: int | None = None  # for a family in which each new shape may need its own plan or kernel
    needs_library: bool = False  # If so, it is skipped where that library refuses it.


def on_cudnn(family: Family) -> Family:
    """The same family with impl="cudnn", whose engines may round more often than gpurt's kernels."""

    def call(*operands: rt.Array) -> Any:
        return family.call(*operands, impl="cudnn")

    return family._replace(call=call, tolerance=max(family.tolerance, 0.02), most_shapes=2, needs_library=True)


def integers(rng: Generator, *shapes: Shape, most: int = 2) -> list[Values]:
    return [rng.integers(-most, most + 1, shape, np.int8).astype(BF16) for shape in shapes]


def fractions(rng: Generator, *shapes: Shape, most: int = 7) -> list[Values]:
    """They are less than 1, and exact if ``most`` is one less than a power of two."""
    return [each / BF16.type(most + 1) for each in integers(rng, *shapes, most=most)]


def group_sizes(rng: Generator, total: int) -> Values:
    """They leave a few rows over."""
    return rng.multinomial(total, [0.4, 0.05, 0.3, 0.2, 0.05])[:GROUPS].astype(np.int32)


class Format(NamedTuple):
    """A kind of quantized operand, which is a pair of arrays. Its scales are powers of two, so no product rounds."""

    draw: Callable[[Generator, Shape], list[Values]]
    wrap: Callable[[rt.Array, rt.Array], rt.Scaled]
    values: Callable[[Values, Values], Values]


def _fp8(rows: int) -> Format:
    def block(rank: int) -> Shape:
        return *[1] * (rank - 2), rows, BLOCK

    def draw(rng: Generator, shape: Shape) -> list[Values]:
        scales = 2.0 ** rng.integers(-3, 0, np.floor_divide(shape, block(len(shape))))
        return [integers(rng, shape)[0].astype(ml_dtypes.float8_e4m3fn), scales.astype(np.float32)]

    return Format(draw, lambda codes, scales: rt.Scaled(codes, scales, block(codes.ndim)), references.from_fp8)


def _mxfp4(rng: Generator, shape: Shape) -> list[Values]:
    *outer, k = shape
    return [rng.integers(0, 256, (*outer, k // 2), np.uint8), rng.integers(123, 126, (*outer, k // 32), np.uint8)]


FP8_TOKENS = _fp8(rows=1)
WEIGHT_FORMATS = {
    "fp8_weights": _fp8(rows=BLOCK),
    "mxfp4": Format(_mxfp4, rt.Scaled.mxfp4, references.from_mxfp4),
    "prepacked": Format(_mxfp4, lambda *parts: rt.Scaled.mxfp4(*parts).prepack(), references.from_mxfp4),
}


def quantized(family: Family, formats: dict[int, Format]) -> Family:
    """The same family, with the operand at each of these positions drawn in that format instead."""

    def operands(rng: Generator, size: int) -> list[Values]:
        drawn = enumerate(family.operands(rng, size))
        return [part for at, each in drawn for part in (formats[at].draw(rng, each.shape) if at in formats else [each])]

    def joined(arrays: tuple[Any, ...], on_device: bool) -> list[Any]:
        found = list(arrays)
        for at, each in sorted(formats.items()):
            found[at : at + 2] = [(each.wrap if on_device else each.values)(*found[at : at + 2])]
        return found

    return family._replace(
        operands=operands,
        call=lambda *arrays: family.call(*joined(arrays, on_device=True)),
        reference=lambda *arrays: family.reference(*joined(arrays, on_device=False)),
        tolerance=max(family.tolerance, LAST_BIT),
    )
