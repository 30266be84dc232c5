"""Guard bands round allocations, to catch kernels that write out of bounds."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpurt import dtypes
from gpurt.errors import RedzoneError, UnsupportedError
from gpurt.jit.build import Variant
from gpurt.runtime import arrays, buffers, kernels

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.streams import Stream

BAND_BYTES = 64 << 10

VARIANT = Variant.of("checks/redzones.cu", "bands", band_bytes=BAND_BYTES)
_THREADS = 256
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class _Zone(NamedTuple):
    name: str
    whole: Buffer  # a twin of the user's, which the user may close
    address: int  # of the first band
    nbytes: int  # between the bands


_zones: ContextVar[list[_Zone] | None] = ContextVar("gpurt_redzones", default=None)


@contextlib.contextmanager
def redzones() -> Iterator[None]:
    """Put guard bands round every allocation that this thread makes in the block.

    At its end, wait for the devices and raise RedzoneError if a band has changed. Until then nothing
    allocated in the block is freed.
    """
    zones: list[_Zone] = []
    token = _zones.set(zones)
    try:
        yield
    finally:
        _zones.reset(token)
    with buffers.allocating_with(None), unguarded():
        _check(zones)


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    token = _zones.set(None)
    try:
        yield
    finally:
        _zones.reset(token)


def margin() -> int:
    """The bytes to add on each side of an allocation."""
    return 0 if _zones.get() is None else BAND_BYTES


def guard(stream: Stream, whole: Buffer, address: int, nbytes: int, purpose: str) -> Buffer:
    """Paint the bands at both ends of new memory, and return what lies between."""
    zones = _zones.get()
    assert zones is not None
    if stream._in_foreign_capture():
        raise UnsupportedError("redzones cannot guard memory from another library's capture")
    caller = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_PACKAGE))
    origin = f"{caller.filename}:{caller.lineno}"
    name = f"allocation {len(zones)} ({purpose}, {nbytes} bytes on {stream.device}, from {origin})"
    zones.append(_Zone(name, whole._part(address, nbytes + 2 * BAND_BYTES), address, nbytes))
    # A launch of a graph must not repair the bands.
    _launch(stream.device._side_stream if stream._graph else stream, zones[-1], 0)
    return whole._part(address + BAND_BYTES, nbytes)


def _launch(stream: Stream, zone: _Zone, report: int, *written: Buffer) -> None:
    """Paints the bands, or with ``report``, checks them."""
    kernel = kernels.own(stream.device, VARIANT)
    kernel._submit(stream, 1, _THREADS, 0, (zone.address, zone.nbytes, report), [], [zone.whole, *written])


def _check(zones: list[_Zone]) -> None:
    faults = []
    for device in dict.fromkeys(zone.whole.device for zone in zones):
        device.synchronize()  # a kernel that was given a raw address is on no stream that we know of
        own, stream = [zone for zone in zones if zone.whole.device is device], device._side_stream
        report = arrays.new(stream, (len(own), 2), dtypes.INT32)
        buffers.fill(stream, report._buffer, report.ptr, report.nbytes)
        for zone, row in zip(own, report, strict=True):
            _launch(stream, zone, row.ptr, report._buffer)
        # For each band, how far its nearest damage lies from the band's outer end.
        nearness = report.numpy()
        for index, side in np.argwhere(nearness):
            zone, distance = own[index], BAND_BYTES - int(nearness[index, side])
            faults.append(
                (zone.name, "after", zone.nbytes + distance) if side else (zone.name, "before", -1 - distance)
            )
    if faults:
        lines = [f"a kernel wrote {side} {name}, at byte offset {offset}" for name, side, offset in faults]
        raise RedzoneError("\n".join(lines), *faults[0])
