"""Hands Arrays to other libraries, without a copy and only after the work that fills them."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpurt.runtime import captures, dlpack, frameworks, streams
from gpurt.runtime.ordering import Ordered

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array

_NO_ORDERING = -1


def is_on_host(array: Array) -> bool:
    return array.device._is_host or array._buffer.pinned


def host_view(array: Array) -> np.ndarray[Any, Any]:
    """A NumPy array over memory that the host can reach. It waits for nothing."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    interface = {**_interface(array), "typestr": f"|V{array.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array._buffer._owner)).view(array.dtype)


def wait_for(array: Array) -> None:
    """Block until no stream is using the array."""
    buffer = array._buffer
    streams.resolve(None, array.device)._refuse_capture("read an array on the host")
    if buffer._framework:
        buffer._framework.current_stream(array.device).synchronize()
    for mark in buffer._usage.marks():
        mark.synchronize()


def wait_to_read(array: Array) -> None:
    """The same, for the host itself to read it."""
    wait_for(array)
    captures.refuse_pending([array._buffer])


def dlpack_device(array: Array) -> tuple[int, int]:
    return (dlpack.HOST, 0) if is_on_host(array) else (array.device._backend.DLPACK_DEVICE, array.device.index)


def to_dlpack(array: Array, stream: int | None, max_version: tuple[int, int] | None, is_copy: bool) -> Any:
    memory = dlpack.Strided(array.ptr, array.shape, array.strides, array._type, array._writable)
    if is_on_host(array):
        wait_for(array)
    elif stream != _NO_ORDERING:
        frameworks.current_streams(array.device)  # they vouch for their own
        consumer = streams.borrow(array.device, stream or 0)
        with Ordered(consumer, writes=[array._buffer], runs=False):
            array._buffer._usage.guests |= {consumer}
    versioned = (max_version or (0, 0)) >= (1, 0)
    return dlpack.make(memory, dlpack_device(array), array._buffer._owner, versioned, is_copy)


def to_cuda_array_interface(array: Array) -> dict[str, Any]:
    if array.device._is_host:
        raise AttributeError("an Array on cpu has no __cuda_array_interface__")
    wait_for(array)  # PyTorch ignores the interface's own stream field
    array._buffer._usage.guests |= frozenset(frameworks.current_streams(array.device))
    code = f"<V{array.itemsize}" if array._type.needs_ml_dtypes else array.dtype.str
    name = array._type.name if array._type.needs_ml_dtypes else ""
    return {**_interface(array), "typestr": code, "descr": [(name, code)], "stream": None}


def _interface(array: Array) -> dict[str, Any]:
    data = (array.ptr if array.size else 0, not array._writable)
    return {"version": 3, "data": data, "shape": array.shape, "strides": array.strides}
