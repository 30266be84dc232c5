"""What a plan knows of an array: everything but its memory."""

from __future__ import annotations

from typing import NamedTuple

from gpurt import layout
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import ALIGNMENT


class Spec(NamedTuple):
    shape: Ints
    strides: Ints
    dtype: DType
    misalignment: int = 0  # in bytes

    @classmethod
    def of(cls, array: Array) -> Spec:
        return tuple.__new__(cls, (array.shape, array.strides, array._type, array._ptr % ALIGNMENT))  # twice as fast

    @classmethod
    def dense(cls, shape: Ints, dtype: DType, order: Ints | None = None) -> Spec:
        return cls(shape, layout.dense_strides(shape, dtype.itemsize, order), dtype)

    @property
    def mT(self) -> Spec:  # noqa: N802
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in self[:2])
        return self._replace(shape=shape, strides=strides)

    def bucket(self) -> tuple[object, ...]:
        """Arrays with the same bucket share their tuning."""
        aligned = [stride % ALIGNMENT == 0 for stride in (self.misalignment, *self.strides)]
        return self.dtype, [bucket(extent) for extent in self.shape], layout.memory_order(self.strides), aligned


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()
