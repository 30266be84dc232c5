"""An operand of a product, with or without scales, and the arithmetic of its blocks."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpurt import dtypes, layout
from gpurt.layout import Ints
from gpurt.operands.specs import Spec
from gpurt.runtime import Queue, View, copies

BLOCK = 128  # the extent along k of the scales that matrix units can follow


class Factor(NamedTuple):
    """``scales`` has the axes of ``data``, and one entry for each block of ``extents`` elements.

    MXFP4's data is packed along the axis of its blocks, so only ``shape`` counts its values.
    """

    data: View
    scales: View | None = None
    extents: Ints = ()

    @property
    def shape(self) -> Ints:
        return _unpacked_shape(self)

    @property
    def mT(self) -> Factor:  # noqa: N802
        extents = *self.extents[:-2], *reversed(self.extents[-2:])
        return Factor(self.data.mT, self.scales and self.scales.mT, extents)

    def with_first_axis(self) -> Factor:
        return Factor(self.data[None], self.scales and self.scales[None], self.extents and (1, *self.extents))

    def at(self, index: int) -> Factor:
        """One position of the first axis, which broadcasts."""
        index = index if self.data.shape[0] > 1 else 0
        return Factor(self.data[index], self.scales and self.scales[index // self.extents[0]], self.extents[1:])

    def varies_along(self, axis: int) -> bool:
        return self.scales is not None and self.scales.shape[axis] > 1

    def with_float32_scales(self, stream: Queue) -> Factor:
        """Kernels and libraries read no other scales of fp8."""
        if not self.scales or self.scales.dtype is dtypes.FLOAT32 or self.data.dtype in dtypes.MXFP4:
            return self
        stream.note(f"{self.scales.dtype} scales are converted to float32")
        order = layout.memory_order(self.scales.strides)
        return self._replace(scales=copies.clone(self.scales, dtypes.FLOAT32, stream, order))

    def spec(self) -> FactorSpec:
        return FactorSpec(Spec.of(self.data), None if self.scales is None else Spec.of(self.scales), self.extents)

    def pieces(self, *alike: View) -> Iterator[tuple[View, ...]]:
        assert self.scales is not None
        return pieces(self.extents, self.scales, self.data, *alike)


class FactorSpec(NamedTuple):
    data: Spec
    scales: Spec | None = None
    extents: Ints = ()

    @property
    def shape(self) -> Ints:
        return _unpacked_shape(self)

    def make(self, array: Callable[[Spec], View]) -> Factor:
        return Factor(array(self.data), array(self.scales) if self.scales else None, self.extents)

    def varies_along(self, axis: int) -> bool:
        return self.scales is not None and self.scales.shape[axis] > 1

    def bucket(self) -> tuple[object, ...]:
        return self.data.bucket(), self.scales and [count > 1 for count in self.scales.shape]

    def __str__(self) -> str:
        scales = f" with {list(self.scales.shape)} scales" if self.scales else ""
        return f"{self.data.dtype} {list(self.shape)}{scales}"


def _unpacked_shape(factor: Factor | FactorSpec) -> Ints:
    if factor.data.dtype not in dtypes.MXFP4:
        return factor.data.shape
    return tuple(
        [2 * size if extent > 1 else size for size, extent in zip(factor.data.shape, factor.extents, strict=True)]
    )


def pieces(extents: Ints, scales: View, *arrays: View) -> Iterator[tuple[View, ...]]:
    """Views of ``scales`` and of arrays of one shape, cut so that the scales simply broadcast.

    A piece holds blocks of one size. Its axes first count the blocks, and then run within one.
    """

    def cuts(size: int, extent: int) -> list[tuple[int, int, int]]:  # the first block, how many, and their length
        whole, rest = size // extent, size % extent
        return [cut for cut in ((0, whole, extent), (whole, 1, rest)) if cut[1] and cut[2]]

    def view(array: View, steps: Ints, firsts: Ints, shape: Ints) -> View:
        strides = [stride * step for stride, step in zip(array.strides, steps, strict=True)]
        return array.strided(shape, (*strides, *array.strides), sum(map(operator.mul, firsts, strides)))

    ones = (1,) * len(extents)
    for chosen in itertools.product(*map(cuts, arrays[0].shape, extents)):
        firsts, counts, lengths = zip(*chosen, strict=True) if chosen else ((), (), ())
        split = [view(array, extents, firsts, counts + lengths) for array in arrays]
        yield view(scales, ones, firsts, counts + ones), *split
