"""Copies and conversions: on the host, on a device, and between them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpurt import layout
from gpurt.backends.cpu.driver import CpuDriver
from gpurt.backends.protocol import Launch
from gpurt.dtypes import DType
from gpurt.errors import UnsupportedError
from gpurt.runtime import arrays, buffers, copy_kernels, exporting, importing
from gpurt.runtime.ordering import Ordered

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.devices import Device
    from gpurt.runtime.streams import Stream

_OVERLAP_EFFORT = 10_000


def clone(source: Array, dtype: DType, stream: Stream, order: Sequence[int] | None = None) -> Array:
    target = arrays.new(stream, source.shape, dtype, order)
    copy(target, source, stream)
    return target


def copy(target: Array, source: Array, stream: Stream) -> None:
    """``stream`` is on the target's device, unless only the source is on a GPU."""
    strides = layout.broadcast_strides(source.shape, source.strides, target.shape)
    if strides is None:
        raise ValueError(f"cannot copy shape {source.shape} into shape {target.shape}")
    if source._type.kind == "c" and target._type.kind != "c":
        raise TypeError(f"converting {source._type} to {target._type} would drop the imaginary part")
    if not target.size:
        return
    if target.device._is_host and source.device._is_host:
        into, values = exporting.host_view(target), exporting.host_view(source)
        run_on_host(stream, lambda: assign(into, values), [source], [target])
    elif target.device is source.device:
        if overlap(target, source):
            copy(target, clone(source, source._type, stream), stream)
        else:
            _on_gpu(target, source._view(target.shape, strides), stream)
    elif stream._is_capturing():
        raise UnsupportedError("a graph cannot copy from or to ordinary host memory; use a pinned buffer")
    elif target.device._is_host:
        _download(target, source, stream)
    else:
        _upload(target, exporting.host_view(source) if source.device._is_host else source.numpy(), stream)


def assign(target: np.ndarray[Any, Any], values: np.ndarray[Any, Any]) -> None:
    """NumPy's conversion, which the kernels' conversions match bit for bit."""
    with np.errstate(all="ignore"):
        if not np.can_cast(values.dtype, target.dtype, "unsafe"):  # some pairs of ml_dtypes' types
            values = values.astype(np.float32)
        np.copyto(target, values, casting="unsafe")


def run_on_host(stream: Stream, work: Callable[[], None], reads: Sequence[Array], writes: Sequence[Array]) -> None:
    """Run Python code in the order of a stream of the cpu device."""
    driver = stream.device._driver
    assert isinstance(driver, CpuDriver)
    with Ordered(stream, [array._buffer for array in reads], [array._buffer for array in writes]):
        driver.submit(stream.handle, work)


def overlap(first: Array, second: Array) -> bool:
    """Whether two arrays on one device share a byte, or might and it is too hard to tell."""
    a, b = first._buffer, second._buffer
    if a._ptr + a.nbytes <= b._ptr or b._ptr + b.nbytes <= a._ptr or not first.size or not second.size:
        return False

    def outline(array: Array) -> np.ndarray[Any, Any]:  # NumPy only does arithmetic on its address
        interface = {"data": (array.ptr, True), "shape": array.shape, "strides": array.strides}
        return np.asarray(
            SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{array.itemsize}", "version": 3})
        )

    try:
        return np.shares_memory(outline(first), outline(second), max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _is_plain_copy(target: Array, source: Array) -> bool:
    alike = target._type is source._type and target.shape == source.shape
    return alike and target._is_dense() and layout.same_layout(target.shape, target.strides, source.strides)


def _move_bytes(target: Array, source: Array, stream: Stream) -> None:
    reads, writes = ([array._buffer] if array.device is stream.device else [] for array in (source, target))
    driver, nbytes = stream.device._driver, target.nbytes

    def work(handle: int, arguments: bytearray) -> Launch:
        addresses = memoryview(arguments).cast("Q")
        return lambda: driver.copy(addresses[0], addresses[1], nbytes, handle)

    stream._submit(work, struct.pack("QQ", target.ptr, source.ptr), reads, writes)


def _on_gpu(target: Array, source: Array, stream: Stream) -> None:
    if _is_plain_copy(target, source):
        _move_bytes(target, source, stream)
    else:
        copy_kernels.copy(target, source, stream)


def _download(target: Array, source: Array, stream: Stream) -> None:
    if not source._is_dense():
        source = clone(source, source._type, stream)
    landing = target if _is_plain_copy(target, source) else _host_twin(source)
    _move_bytes(landing, source, stream)
    stream.synchronize()
    if landing is not target:
        assign(exporting.host_view(target), exporting.host_view(landing))


def _upload(target: Array, values: np.ndarray[Any, Any], stream: Stream) -> None:
    source = importing.view(values, "src")
    landing = target
    if values.shape != target.shape or not target._is_dense():
        landing = arrays.new(stream, values.shape, target._type)
    if not _is_plain_copy(landing, source):
        source = _host_twin(landing)
        assign(exporting.host_view(source), values)
    _move_bytes(landing, source, stream)
    stream.synchronize()  # the caller may change its array as soon as we return
    if landing is not target:
        copy(target, landing, stream)


def _host_twin(array: Array) -> Array:
    """Host memory with the layout of a dense array."""
    memory = importing.view(np.empty(array.nbytes, np.uint8), "staging")
    return arrays.Array(memory._buffer, memory.ptr, array.shape, array.strides, array._type)


def from_small_host_array(values: np.ndarray[Any, Any], stream: Stream) -> Array:
    """A dense copy of whole words on the stream's device. It never waits, and it can be captured."""
    source = importing.view(np.array(values, order="C"), "values")
    if stream.device._is_host:
        return source
    target = arrays.new(stream, source.shape, source._type)
    copy_kernels.write_words(target, values.tobytes(), stream)
    return target


def upload_number(number: float, device: Device) -> Array:
    """A float32 that is valid from now on, for any stream or graph, whatever is being captured."""
    array = buffers.allocate(device._side_stream, 4).view((), "float32")
    array._buffer._usage.is_internal = True
    if device._is_host:
        exporting.host_view(array)[...] = number
    else:
        copy_kernels.write_words(array, struct.pack("f", number), device._side_stream)
    return array


def assign_number(target: Array, number: float, stream: Stream) -> None:
    copy(target, from_small_host_array(np.array(number, np.float32), stream), stream)
