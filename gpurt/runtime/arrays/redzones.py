"""Guard bands round allocations, to catch kernels that write out of bounds."""

import contextlib
import functools
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpurt import dtypes
from gpurt.errors import RedzoneError, UnsupportedError
from gpurt.jit.build import Variant
from gpurt.runtime.arrays import copies, views
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core import allocation
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.stream_state import StreamState
from gpurt.runtime.launch.launching import launch

BAND_BYTES = 64 << 10

_THREADS = 256
_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"


class BandArguments(NamedTuple):
    first_band: View
    nbytes: int  # between the bands
    report: View | None  # Without one, the kernel paints the bands.


BANDS = Variant("checks/redzones.cu", "bands", BandArguments).also(band_bytes=BAND_BYTES)


@contextlib.contextmanager
def redzones() -> Iterator[None]:
    """Within a ``with`` block, put guard bands around this thread's allocations, to catch writes out of bounds.

    At the end of the block it waits for the devices, and raises RedzoneError if a band has changed. Until then, nothing
    that was allocated in the block is freed.
    """
    zones: dict[str, BandArguments] = {}
    guard = allocation.Redzones(BAND_BYTES, functools.partial(_guard, zones))
    with allocation.intercepted(allocation.PROVIDER.get(), guard):
        yield
    with allocation.intercepted(None, None):
        _check(zones)


def _guard(zones: dict[str, BandArguments], stream: StreamState, whole: Memory, purpose: str) -> Memory:
    if stream.in_foreign_capture():
        raise UnsupportedError("redzones cannot guard memory from another library's capture")
    caller = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_PACKAGE))
    nbytes, origin = whole.nbytes - 2 * BAND_BYTES, f"{caller.filename}:{caller.lineno}"
    name = f"allocation {len(zones)} ({purpose}, {nbytes} bytes on {stream.device}, from {origin})"
    twin = whole.part(whole.address, whole.nbytes)  # The user may close the original.
    zones[name] = zone = BandArguments(View(twin, twin.address, (), (), dtypes.UINT8), nbytes, None)
    # A launch of a graph must not repair the bands.
    launch(stream.device.internal.side_stream if stream.capture else stream, BANDS, 1, _THREADS, zone)
    return whole.part(whole.address + BAND_BYTES, nbytes)


def _check(zones: dict[str, BandArguments]) -> None:
    faults = []
    for device in dict.fromkeys(zone.first_band.device for zone in zones.values()):
        device.synchronize()  # A kernel that was given a raw address is on no stream that we know of.
        names = [name for name, zone in zones.items() if zone.first_band.device is device]
        stream = device.internal.side_stream
        report = views.clear(views.new(stream, (len(names), 2), dtypes.INT32), stream)
        for index, name in enumerate(names):
            launch(stream, BANDS, 1, _THREADS, zones[name]._replace(report=report[index]))
        nearness = copies.to_numpy(report)  # For each band, how far its nearest damage lies from its outer end.
        for index, side in np.argwhere(nearness):
            name, distance = names[index], BAND_BYTES - int(nearness[index, side])
            faults.append((name, "after", zones[name].nbytes + distance) if side else (name, "before", -1 - distance))
    if faults:
        lines = [f"a kernel wrote {side} {name}, at byte offset {offset}" for name, side, offset in faults]
        raise RedzoneError("\n".join(lines), *faults[0])
