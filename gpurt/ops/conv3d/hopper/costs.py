"""What the Hopper convolutions' designs may use, and what they pay for it, as measured on one multiprocessor."""

from typing import Any, TypeAlias

import numpy as np

from gpurt.layout import ceil_div

Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]

MULTIPROCESSORS = 132  # of an H100, for choosing kernels with no device at hand
SHARED_BYTES = 227 << 10
MOST_ACCS = 192  # accumulator registers of a thread
MOST_TILES = 2**31 - 2**16
WIDTHS = (8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256)
MEMORY_BYTES_PER_CYCLE, LAUNCH_CYCLES = 1500, 6000  # for the whole chip

_L2_BYTES_PER_CYCLE, _CYCLES_PER_TMA_ROW, _STAGE_CYCLES = 44, 3, 40


def widths(filters: int) -> list[int]:
    """For each number of tiles across the filters, the narrowest that covers them."""
    needed = (ceil_div(filters, ceil_div(filters, width)) for width in WIDTHS if width >= min(filters, 32))
    return sorted({next(width for width in WIDTHS if width >= each) for each in needed})


def load(nbytes: int, rows: int) -> float:
    return max(nbytes / _L2_BYTES_PER_CYCLE, rows * _CYCLES_PER_TMA_ROW)


def step(wgmmas: int, width: int, nbytes: int, rows: int, stages: int) -> float:
    """The cycles that it takes to load some boxes' rows and multiply them."""
    multiply = max(wgmmas * width / 2, wgmmas * (16 + width / 4) + nbytes / 256)  # tensor cores, or shared memory
    both = float((multiply**8 + load(nbytes, rows) ** 8) ** 0.125)  # They overlap less well the closer they are.
    return both + stages * _STAGE_CYCLES + nbytes / 400  # Traffic costs power, which limits large layers.


def cheapest(cycles: Floats, most: int | None) -> list[int]:
    """The positions of the lowest finite costs, the lowest first, and the earlier first among equals."""
    order = [int(cycles.argmin())] if most == 1 else cycles.argsort(kind="stable")[:most].tolist()
    return [index for index in order if cycles[index] < np.inf]
