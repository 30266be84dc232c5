"""Views a norm's arrays as (sample, pixel, channel), and stages those that cannot be viewed so."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurt.layout import Ints, merge_axes
from gpurt.operands import CHUNK_BYTES, staging
from gpurt.runtime import Queue, View, views


class Axes(NamedTuple):
    """Which of x's axes make each of the three, from the slowest to the fastest."""

    samples: Ints
    pixels: Ints
    channel: int
    channels_last: bool

    @property
    def order(self) -> Ints:
        inner = (*self.pixels, self.channel) if self.channels_last else (self.channel, *self.pixels)
        return *self.samples, *inner

    @property
    def contiguous(self) -> int:
        """Which of the three has adjacent elements."""
        return 2 if self.channels_last else 1

    def flat(self, array: View) -> View | None:
        """View the array as [samples, pixels, channels], or return None if the kernels cannot read it in place."""
        merged = [
            merge_axes(tuple([array.shape[axis] for axis in axes]), tuple([array.strides[axis] for axis in axes]))
            for axes in (self.samples, self.pixels, (self.channel,))
        ]
        if any(len(each) > 1 for each in merged) or any(run[1] != array.itemsize for run in merged[self.contiguous]):
            return None
        shape, strides = zip(*(each[0] if each else (1, 0) for each in merged), strict=True)
        return array.strided(shape, strides)

    def new(self, like: View, stream: Queue) -> View:
        return views.new(stream, like.shape, like.dtype, self.order)

    def readable(self, array: View, name: str, stream: Queue) -> View:
        note = f"{name} is copied, for its strides"
        flat = self.flat(array) or self.flat(staging.copied_in(stream, array, self.new(array, stream), note))
        assert flat
        return flat

    @contextlib.contextmanager
    def writable(self, array: View, stream: Queue) -> Iterator[View]:
        scratch = None if self.flat(array) else self.new(array, stream)
        with staging.copied_out(stream, array, scratch, "the result is copied, for its strides") as target:
            flat = self.flat(target)
            assert flat
            yield flat


def is_fastest(axis: int, shape: Ints, order: Ints) -> bool:
    """Whether every axis that follows it in memory has one element."""
    return math.prod([shape[each] for each in order[order.index(axis) + 1 :]]) == 1


def longest_run(*arrays: tuple[View, int]) -> int:
    """The elements in one access: a chunk of the widest type, or else one. Each array comes with the axis to run on."""
    run = CHUNK_BYTES // max(array.itemsize for array, _ in arrays)
    for array, axis in arrays:
        starts = array.address % CHUNK_BYTES, *array.strides[:axis], *array.strides[axis + 1 :]
        is_adjacent = array.strides[axis] == array.itemsize and array.shape[axis] % run == 0
        if not is_adjacent or any(start % (run * array.itemsize) for start in starts):
            return 1
    return run
