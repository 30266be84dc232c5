"""Copies and conversions: on the host, on a device, and between them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpurt import dtypes, layout, settings
from gpurt.backends.cpu.driver import CpuDriver
from gpurt.dtypes import DType
from gpurt.errors import GpurtError, UnsupportedError
from gpurt.runtime.arrays import copy_kernels, importing, views
from gpurt.runtime.arrays.exporting import host_view
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core import allocation, current
from gpurt.runtime.core.devices import Device
from gpurt.runtime.core.ordering import Ordered
from gpurt.runtime.core.queue import NUMBERS, Queue
from gpurt.runtime.core.stream_state import StreamState


def clone(
    source: View, dtype: DType, stream: Queue, order: Sequence[int] | None = None, purpose: str = "scratch"
) -> View:
    target = views.new(stream, source.shape, dtype, order, purpose)
    copy(target, source, stream)
    return target


def copy(target: View, source: View, stream: Queue) -> None:
    """Broadcast and convert as needed. ``stream`` is on the target's device, unless only the source is on a GPU.

    While a call is traced, the two must not overlap.
    """
    strides = layout.broadcast_strides(source.shape, source.strides, target.shape)
    if strides is None:
        raise ValueError(f"cannot copy shape {source.shape} into shape {target.shape}")
    if source.dtype.kind == "c" and target.dtype.kind != "c":
        raise TypeError(f"converting {source.dtype} to {target.dtype} would drop the imaginary part")
    if not target.size:
        return
    if not isinstance(stream, StreamState):
        _on_gpu(target, source.strided(target.shape, strides), stream)
    elif target.device.internal.is_host and source.device.internal.is_host:
        into, values = host_view(target), host_view(source)
        run_on_host(stream, lambda: assign(into, values), [source], [target])
    elif target.device is source.device:
        if overlap(target, source):
            source = clone(source, source.dtype, stream)
        _on_gpu(target, source.broadcast(target.shape), stream)
    elif stream.is_capturing():
        raise UnsupportedError("a graph cannot copy between GPUs, nor from or to host memory that is not pinned")
    elif not (target.memory.pinned or source.memory.pinned) and _has_peer_access(target.device, source.device):
        _from_peer(target, source, stream)
    elif target.device.internal.is_host:
        _download(target, source, stream)
    else:
        _upload(target, host_view(source) if source.device.internal.is_host else to_numpy(source), stream)


def to_numpy(source: View, stream: StreamState | None = None) -> np.ndarray[Any, Any]:
    """A copy on the host, once the work that fills the source is done."""
    host = np.empty(source.shape, source.dtype.numpy)
    stream = stream or current.resolve(None, source.device, [source.memory])
    stream.refuse_capture("read an array on the host")
    copy(importing.view(host, "the result"), source, stream)
    return host


def assign(target: np.ndarray[Any, Any], values: np.ndarray[Any, Any]) -> None:
    """NumPy's conversion, which the kernels' conversions match bit for bit."""
    with np.errstate(all="ignore"):
        if not np.can_cast(values.dtype, target.dtype, "unsafe"):  # That is so for some pairs of ml_dtypes' types.
            values = values.astype(np.float32)
        np.copyto(target, values, casting="unsafe")


def run_on_host(stream: Queue, work: Callable[[], None], reads: Sequence[View], writes: Sequence[View]) -> None:
    """Run Python code in the order of a stream of the cpu device."""
    driver = stream.device.internal.driver
    assert isinstance(driver, CpuDriver)
    stream.submit(driver.submit, (stream.handle, work), *([each.memory for each in side] for side in (reads, writes)))


def overlap(first: View, second: View) -> bool:
    """Whether two arrays on one device share a byte, or might and it is too hard to tell."""
    a, b = first.memory, second.memory
    if a.address + a.nbytes <= b.address or b.address + b.nbytes <= a.address:
        return False
    layouts = [(each.shape, each.strides, each.itemsize) for each in (first, second)]
    return layout.overlap(*layouts, second.address - first.address)


def _is_plain_copy(target: View, source: View) -> bool:
    alike = target.dtype is source.dtype and target.shape == source.shape
    return alike and target.is_dense() and layout.same_layout(target.shape, target.strides, source.strides)


def _move_bytes(target: View, source: View, stream: Queue) -> None:
    reads, writes = ([each.memory] if each.device is stream.device else [] for each in (source, target))
    arguments = target.address, source.address, target.nbytes, stream.handle
    stream.submit(stream.device.internal.driver.copy, arguments, reads, writes)


def _on_gpu(target: View, source: View, stream: Queue) -> None:
    (_move_bytes if _is_plain_copy(target, source) else copy_kernels.copy)(target, source, stream)


@functools.cache
def _has_peer_access(reader: Device, owner: Device) -> bool:
    driver, peer = reader.internal.driver, owner.internal.driver
    if reader.backend != owner.backend or not driver.reaches(peer):
        return False
    try:
        driver.enable_peer(peer)
    except GpurtError as error:
        settings.warn_once(f"copies from {owner} to {reader} go through the host: {error}")
        return False
    return True


def _from_peer(target: View, source: View, stream: StreamState) -> None:
    """Each array is ordered on a stream of its own device, and the two streams wait for each other."""
    home = current.resolve(None, source.device, [source.memory])
    if home.is_capturing():
        raise UnsupportedError("a graph cannot copy between GPUs")
    if not source.is_dense():
        source = clone(source, source.dtype, home)
    landing = target
    if not _is_plain_copy(target, source):
        landing = views.new(stream, source.shape, source.dtype, layout.memory_order(source.strides))
    with Ordered(home, [source.memory]):
        home.catch_up()
        stream.follow(home)
        arguments = landing.address, source.address, source.nbytes, stream.handle, home.driver
        stream.submit(stream.driver.copy_from_peer, arguments, [], [landing.memory])
        home.follow(stream)
    if landing is not target:
        copy(target, landing, stream)


def _download(target: View, source: View, stream: StreamState) -> None:
    if not source.is_dense():
        source = clone(source, source.dtype, stream)
    landing = target if _is_plain_copy(target, source) else _host_twin(source)
    _move_bytes(landing, source, stream)
    stream.synchronize()
    if landing is not target:
        assign(host_view(target), host_view(landing))


def _upload(target: View, values: np.ndarray[Any, Any], stream: StreamState) -> None:
    source, landing = importing.view(values, "src"), target
    if values.shape != target.shape or not target.is_dense():
        landing = views.new(stream, values.shape, target.dtype)
    if not _is_plain_copy(landing, source):
        source = _host_twin(landing)
        assign(host_view(source), values)
    _move_bytes(landing, source, stream)
    stream.synchronize()  # The caller may change its array as soon as we return.
    if landing is not target:
        copy(target, landing, stream)


def _host_twin(dense: View) -> View:
    """Host memory with the same layout."""
    raw = importing.view(np.empty(dense.nbytes, np.uint8), "staging")
    return View(raw.memory, raw.address, dense.shape, dense.strides, dense.dtype)


def from_numbers(values: tuple[float, ...], dtype: DType, stream: Queue) -> View:
    """A vector of 4-byte or 8-byte numbers, which travel in a launch. So it never waits, and it can be captured."""
    if stream.runs_python:
        return importing.view(np.array(values, dtype.numpy), "values")
    target = views.new(stream, (len(values),), dtype, purpose=NUMBERS)
    copy_kernels.write_numbers(target, values, stream)
    return target


def assign_number(target: View, number: float, stream: Queue) -> None:
    if target.dtype is dtypes.FLOAT32 and not target.ndim and not stream.runs_python:
        copy_kernels.write_numbers(target, (number,), stream)
    else:
        copy(target, from_numbers((number,), dtypes.FLOAT32, stream)[0], stream)


def upload_number(number: float, beside: View) -> View:
    """A float32 for use with an array. It is valid from now on, for any stream or graph, whatever is being captured."""
    device = beside.device
    stream = current.resolve(None, device, [beside.memory])
    memory = allocation.allocate(
        stream := stream if stream.is_plain() else device.internal.side_stream, 4, capturing=False
    )
    memory.usage.is_internal = True
    target = View(memory, memory.address, (), (), dtypes.FLOAT32)
    if device.internal.is_host:
        host_view(target)[...] = number
    else:
        copy_kernels.write_numbers(target, (number,), stream)
    return target
