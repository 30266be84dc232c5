"""What a plan knows of an array: everything but its memory."""

from typing import NamedTuple, Self

from gpurt import layout
from gpurt.dtypes import DType
from gpurt.layout import Ints, next_power_of_two, round_up
from gpurt.runtime import View
from gpurt.runtime.arrays.elementwise import CHUNK_BYTES


class Spec(NamedTuple):
    shape: Ints
    strides: Ints
    dtype: DType
    misalignment: int = 0  # in bytes

    @classmethod
    def of(cls, array: View) -> Self:
        return cls(array.shape, array.strides, array.dtype, array.address % CHUNK_BYTES)

    @classmethod
    def dense(cls, shape: Ints, dtype: DType, order: Ints | None = None) -> Self:
        return cls(shape, layout.dense_strides(shape, dtype.itemsize, order), dtype)

    @classmethod
    def padded(cls, shape: Ints, dtype: DType) -> Self:
        """C order, with each row padded to whole chunks."""
        return cls.dense(padded_shape(shape, dtype), dtype)._replace(shape=shape)

    @property
    def mT(self) -> Self:  # noqa: N802
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in self[:2])
        return self._replace(shape=shape, strides=strides)

    def is_chunked(self, axis: int) -> bool:
        """Whether ``axis`` is contiguous and every run of it starts on a chunk, going forwards."""
        for index, (extent, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            if (stride != self.dtype.itemsize if index == axis else stride < 0 or stride % CHUNK_BYTES) and extent > 1:
                return False
        return self.misalignment == 0

    def is_broadcast(self) -> bool:
        return any(not stride and extent > 1 for extent, stride in zip(self.shape, self.strides, strict=True))

    def bucket(self) -> tuple[object, ...]:
        """Arrays with the same bucket share their tuning."""
        aligned = [stride % CHUNK_BYTES == 0 for stride in (self.misalignment, *self.strides)]
        return self.dtype, list(map(next_power_of_two, self.shape)), layout.memory_order(self.strides), aligned


def padded_shape(shape: Ints, dtype: DType) -> Ints:
    """The shape with each row padded to whole chunks."""
    return *shape[:-1], round_up(shape[-1], CHUNK_BYTES // dtype.itemsize)
