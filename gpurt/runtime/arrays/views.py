"""View: an array as gpurt's own code sees it. ``Array`` is its public face."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpurt import layout
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.queue import Queue


class View:
    """Strided elements of some memory. Strides are in bytes.

    While a call is traced, its sizes may be Symbols, and its address can only be added to or asked for its remainder
    by a divisor of 16. It has no ``len``, which would pin its first extent.
    """

    __slots__ = ("address", "device", "dtype", "memory", "shape", "strides", "writable")

    def __init__(
        self, memory: Memory, address: int, shape: Ints, strides: Ints, dtype: DType, writable: bool = True
    ) -> None:
        self.memory, self.device, self.address = memory, memory.device, address
        self.shape, self.strides, self.dtype, self.writable = shape, strides, dtype, writable

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def steps(self) -> Ints:
        """The strides in elements, as kernels take them."""
        return tuple([stride // self.itemsize for stride in self.strides])

    @property
    def mT(self) -> View:  # noqa: N802
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, and the shape is {self.shape}")
        return self.transpose((*range(self.ndim - 2), -1, -2))

    def transpose(self, axes: Sequence[int]) -> View:
        return self.strided(tuple([self.shape[axis] for axis in axes]), tuple([self.strides[axis] for axis in axes]))

    def __getitem__(self, key: Any) -> View:
        offset, shape, strides = layout.index(self.shape, self.strides, key)
        return self.strided(shape, strides, offset)

    def strided(self, shape: Ints, strides: Ints, offset: int = 0) -> View:
        """Any other elements of the same memory, from ``offset`` bytes after element zero."""
        return View(self.memory, self.address + offset, shape, strides, self.dtype, self.writable)

    def reshaped(self, shape: Ints) -> View | None:
        """The same elements in C order, or None if no view has that shape."""
        strides = layout.reshaped_strides(self.shape, self.strides, self.itemsize, shape)
        return None if strides is None else self.strided(shape, strides)

    def reshape(self, *shape: int) -> View:
        """Reshape without a copy. The caller knows that the strides allow it."""
        view = self.reshaped(shape)
        assert view
        return view

    def broadcast(self, shape: Ints) -> View:
        strides = layout.broadcast_strides(self.shape, self.strides, shape)
        assert strides is not None
        return self.strided(shape, strides)

    def reinterpret(self, dtype: DType) -> View:
        """The same bytes as another type of that size."""
        return View(self.memory, self.address, self.shape, self.strides, dtype, self.writable)

    def is_dense(self) -> bool:
        return layout.is_dense(self.shape, self.strides, self.itemsize)

    def check_writable(self, what: str) -> None:
        if not self.writable:
            raise ValueError(f"{what} is read-only, or is a misaligned or byte-swapped NumPy array")
        if layout.may_repeat(self.shape, self.strides, self.itemsize):
            raise ValueError(f"{what} has elements that share memory: shape {self.shape}, strides {self.strides}")

    def __repr__(self) -> str:
        return f"Array({self.shape}, {self.dtype}, {self.device})"


def new(stream: Queue, shape: Ints, dtype: DType, order: Sequence[int] | None = None, purpose: str = "scratch") -> View:
    """Dense, uninitialised memory. ``order`` lists the axes from slowest to fastest, and is C order by default."""
    memory = stream.obtain(math.prod(shape) * dtype.itemsize, purpose)
    return View(memory, memory.address, shape, layout.dense_strides(shape, dtype.itemsize, order), dtype)


def clear(dense: View, stream: Queue, byte: int = 0) -> View:
    stream.fill(dense.memory, dense.address, dense.nbytes, byte)
    return dense
