"""What the Hopper convolutions' designs may use, and what they pay for it, as measured on one multiprocessor."""

from __future__ import annotations

from gpurt.layout import ceil_div

MULTIPROCESSORS = 132  # of an H100, for choosing kernels with no device at hand
SHARED_BYTES = 227 << 10
MOST_SUMS = 192  # registers of a thread
MOST_TILES = 2**31 - 2**16
WIDTHS = (8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256)
MEMORY_BYTES_PER_CYCLE, LAUNCH_CYCLES = 1500, 6000  # for the whole chip

_L2_BYTES_PER_CYCLE, _CYCLES_PER_TMA_ROW, _STAGE_CYCLES = 44, 3, 40


def widths(filters: int) -> list[int]:
    """For each number of tiles across the filters, the narrowest that covers them."""
    shares = (ceil_div(filters, ceil_div(filters, width)) for width in WIDTHS if width >= min(filters, 32))
    return sorted({next(width for width in WIDTHS if width >= share) for share in shares})


def load(nbytes: int, rows: int) -> float:
    return max(nbytes / _L2_BYTES_PER_CYCLE, rows * _CYCLES_PER_TMA_ROW)


def step(wgmmas: int, width: int, nbytes: int, rows: int, stages: int) -> float:
    """The cycles that it takes to load some boxes' rows and multiply them."""
    multiply = max(wgmmas * width / 2, wgmmas * (16 + width / 4) + nbytes / 256)  # tensor cores, or shared memory
    both = float((multiply**8 + load(nbytes, rows) ** 8) ** 0.125)  # they overlap less well the closer they are
    return both + stages * _STAGE_CYCLES + nbytes / 400  # traffic costs power, which is what limits large layers
