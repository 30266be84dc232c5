"""Chooses the shape of rms_norm's blocks, which try to hold all of a pixel's channels in their registers."""

import functools
import math
from typing import NamedTuple

from gpurt.backends.protocol import Target
from gpurt.families.norms.tiles import REGISTERS, THREADS, Design
from gpurt.layout import ceil_div, next_power_of_two, round_up
from gpurt.operands import CHUNK_BYTES

_MOST_HELD = 8
_SUMMING_REGISTERS = 14  # for adding up over the channels, and for the statistics
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_SUMMING_BYTES = 32 << 10  # of shared memory, at most


class Needs(NamedTuple):
    """What a kernel asks of a thread."""

    channels_last: bool
    run: int
    itemsize: int  # x's
    per_channel: int  # registers
    per_pixel: int  # registers
    per_element: int  # bytes of registers
    reads_ahead: int  # the inputs, each of x's item size, that gain by waiting in shared memory

    def registers(self, held: int) -> tuple[int, float]:
        """The registers that a thread always takes, and those that it takes for each unit of depth."""
        channels, pixels = (self.run, 1) if self.channels_last else (1, self.run)
        elements = held * max(self.run * self.per_element / 4, self.per_element / 2)
        return _SUMMING_REGISTERS + held * channels * self.per_channel, elements + pixels * self.per_pixel

    @property
    def most_held(self) -> int:
        return next((held for held in (_MOST_HELD, 4, 2) if sum(self.registers(held)) <= REGISTERS), 1)


class Block(NamedTuple):
    design: Design
    across: int
    down: int
    lanes: int  # of one warp, which share a pixel
    is_whole: bool  # whether it has all the channels


@functools.lru_cache(maxsize=256)
def choose(needs: Needs, channels: int, depth: int, target: Target) -> Block:
    if needs.reads_ahead and target.async_copies and needs.run * needs.itemsize == CHUNK_BYTES:
        # A block that has a multiprocessor to itself must read ahead, or memory idles while it adds up its sums.
        block = _block(needs, channels, depth, target.warp_size, prefers_large=True)
        design = block.design._replace(reads_ahead=needs.reads_ahead)
        if block.is_whole and design.resident == 1 and design.shared_bytes + _SUMMING_BYTES <= target.shared_bytes:
            return block._replace(design=design)
    return _block(needs, channels, depth, target.warp_size, prefers_large=False)


def _block(needs: Needs, channels: int, depth: int, warp_size: int, prefers_large: bool) -> Block:
    shape = _along_rows(needs, channels) if needs.channels_last else _across_rows(needs, channels, prefers_large)
    held, across, down = shape
    threads = THREADS if across * down <= THREADS else 2 * THREADS
    if needs.run > 1:  # Otherwise accesses are so small that a thread needs them all.
        depth = max(2 * depth // next_power_of_two(held + 1), 1) if needs.channels_last else 1
    design = Design.fitted(needs.channels_last, needs.run, depth, *needs.registers(held), held, threads)
    design = design._replace(short_rows=not needs.channels_last and down * needs.run * needs.itemsize < _LINE_BYTES)
    lanes = math.gcd(across, warp_size if needs.channels_last else ceil_div(warp_size, down))
    return Block(design, across, down, lanes, across * held * design.channels >= channels)


def _along_rows(needs: Needs, channels: int) -> tuple[int, int, int]:
    """The accesses held, and the threads across and down, when a pixel's channels are adjacent."""
    accesses = channels // needs.run
    for threads in (THREADS, 2 * THREADS):
        if (held := ceil_div(accesses, threads)) <= needs.most_held:
            across = ceil_div(accesses, held)
            # Shuffles add up aligned runs of lanes, and a few idle lanes keep those runs long.
            across = round_up(across, max(next_power_of_two(across) // 8, 1) if across <= THREADS else 32)
            return held, across, threads // across
    return 1, THREADS, 1


def _across_rows(needs: Needs, channels: int, prefers_large: bool) -> tuple[int, int, int]:
    """The same when a channel's pixels are adjacent. The more channels a block has, the fewer pixels of each."""
    across = next_power_of_two(ceil_div(channels, needs.most_held))
    access_bytes = needs.run * needs.itemsize
    small, large = (THREADS, 2 * _SECTOR_BYTES), (2 * THREADS, _SECTOR_BYTES)
    for threads, least_bytes in (large,) if prefers_large else (small, large):
        if threads // across * access_bytes >= least_bytes:
            return ceil_div(channels, across), across, threads // across
    down = _LINE_BYTES // access_bytes
    return needs.most_held, THREADS // down, down
