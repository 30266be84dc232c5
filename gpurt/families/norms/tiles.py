"""Plans how the norms' blocks walk over their arrays; see kernels_src/norm/tiles.cuh."""

from typing import Any, NamedTuple, Self

from gpurt import symbols
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div, round_up
from gpurt.operands import CHUNK_BYTES
from gpurt.runtime import Queue, View, elementwise, launch

THREADS = 256
REGISTERS = 104  # the most that a thread's arrays may take, of the 128 that it gets
_SPARE_REGISTERS = 24  # for addresses and temporaries
_REGISTER_FILE, _MOST_RESIDENT_THREADS = 65536, 1024  # of a multiprocessor
_EVEN_SHARES = 4


class Setting(NamedTuple):
    """What the autotuner may vary."""

    depth: int = 4  # the most accesses that a thread has in flight along the pixels
    waves: int = 1  # the blocks in a launch, over those that run at once

    def __str__(self) -> str:
        return f"depth {self.depth}, waves {self.waves}"


SETTINGS = Setting(), Setting(waves=2), Setting(waves=4), Setting(waves=8), Setting(depth=2), Setting(depth=8)


class Design(NamedTuple):
    """The defines of a tiled kernel."""

    channels_last: bool
    run: int
    held: int
    depth: int
    threads: int  # the most in a block
    resident: int  # the blocks of that size that must fit on a multiprocessor
    short_rows: bool = False  # whether a block reads less than a cache line of each channel
    reads_ahead: int = 0  # the inputs whose next step waits in shared memory

    @classmethod
    def fitted(
        cls, channels_last: bool, run: int, depth: int, fixed: int, each: float, held: int = 1, threads: int = THREADS
    ) -> Self:
        """The deepest design that fits. A thread takes ``fixed`` registers, and ``each`` more per unit of depth."""
        while depth > 1 and fixed + depth * each > REGISTERS:
            depth //= 2
        resident = min(int(_REGISTER_FILE / (fixed + depth * each + _SPARE_REGISTERS)), _MOST_RESIDENT_THREADS)
        return cls(channels_last, run, held, depth, threads, max(resident, 2 * THREADS) // threads)

    @property
    def channels(self) -> int:
        """The channels in one access."""
        return self.run if self.channels_last else 1

    @property
    def shared_bytes(self) -> int:
        return self.reads_ahead * self.depth * self.held * self.threads * CHUNK_BYTES

    def of(self, kernel: Variant) -> Variant:
        return kernel.also(**self._asdict())


class Tiling(NamedTuple):
    tiles: int
    pixels: int
    steps: int
    whole_slots: int
    last_pixels: int
    channels: int
    across: int
    down: int
    strips: int
    splits: int


class Tensor(NamedTuple):
    data: View | None = None
    sample_stride: int = 0
    pixel_stride: int = 0
    channel_stride: int = 0
    slot_stride: int = 0
    held_stride: int = 0


class Walk:
    """One pass over arrays of the shape of ``flat``, by blocks of ``across`` x ``down`` threads."""

    def __init__(self, flat: View, design: Design, across: int, down: int, waves: int) -> None:
        (samples, pixels, channels), info = flat.shape, flat.device.info
        self.design, self.width = design, across * design.channels  # the channels in one access of each thread
        self._slot, self._threads = down * (design.run // design.channels), round_up(across * down, info.warp_size)
        strips, steps = ceil_div(channels, self.width * design.held), ceil_div(pixels, self._slot * design.depth)
        resident = design.resident * design.threads // self._threads * info.multiprocessors
        splits = symbols.apply(_splits, samples * strips, steps, resident * waves)
        slots = pixels // self._slot, pixels % self._slot
        self.tiling = Tiling(samples * strips * splits, pixels, steps, *slots, channels, across, down, strips, splits)

    def tensor(self, flat: View | None) -> Tensor:
        if not flat:
            return Tensor()
        sample, pixel, channel = flat.strides
        return Tensor(flat, sample, pixel, channel, pixel * self._slot, channel * self.width)

    def launch(self, stream: Queue, kernel: Variant, *arguments: Any) -> None:
        """The kernel takes the tiling, and then the arguments."""
        blocks = elementwise.grid(stream.device, self.tiling.tiles)
        given = kernel.arguments(self.tiling, *arguments)
        launch(stream, self.design.of(kernel), blocks, self._threads, given, self.design.shared_bytes)


def _splits(lines: int, steps: int, blocks: int) -> int:
    """The tiles of each sample's strip. Where those cannot share the blocks evenly, many small ones fill the gaps."""
    splits = blocks // lines if _EVEN_SHARES * lines <= blocks else ceil_div(_EVEN_SHARES * blocks, lines)
    return min(splits, steps)
