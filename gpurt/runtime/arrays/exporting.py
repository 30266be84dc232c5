"""Hands Arrays to other libraries, without a copy and only after the work that fills them."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from gpurt.runtime.arrays import dlpack
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core import current, frameworks
from gpurt.runtime.core.ordering import Ordered

ON_HOST = dlpack.HOST, 0

_NO_ORDERING = -1


def is_on_host(array: View) -> bool:
    return array.device.internal.is_host or array.memory.pinned


def host_view(array: View) -> np.ndarray[Any, Any]:
    """A NumPy array over memory that the host can reach. It waits for nothing."""
    if not array.size:
        return np.empty(array.shape, array.dtype.numpy)
    interface = {**_interface(array), "typestr": f"|V{array.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array.memory.owner)).view(array.dtype.numpy)


def wait_for(array: View) -> None:
    """Block until no stream is using the array."""
    memory = array.memory
    current.resolve(None, array.device).refuse_capture("read an array on the host")
    if memory.framework:
        memory.framework.current_stream(array.device).synchronize()
    for mark in memory.usage.marks():
        mark.synchronize()


def dlpack_device(array: View) -> tuple[int, int]:
    return ON_HOST if is_on_host(array) else (array.device.internal.backend.DLPACK_DEVICE, array.device.index)


def to_dlpack(array: View, stream: int | None, max_version: tuple[int, int] | None, is_copy: bool) -> Any:
    array.memory.check_open()
    elements = dlpack.Strided(array.address, array.shape, array.strides, array.dtype, array.writable)
    if is_on_host(array):
        wait_for(array)
    elif stream != _NO_ORDERING:
        frameworks.current_streams(array.device)  # They vouch for their own.
        consumer = array.device.internal.borrow(stream or 0)
        with Ordered(consumer, writes=[array.memory], runs=False):
            array.memory.usage.guests |= {consumer}
    versioned = (max_version or (0, 0)) >= (1, 0)
    return dlpack.make(elements, dlpack_device(array), array.memory.owner, versioned, is_copy)


def to_cuda_array_interface(array: View) -> dict[str, Any]:
    if array.device.internal.is_host:
        raise AttributeError("an Array on cpu has no __cuda_array_interface__")
    wait_for(array)  # PyTorch ignores the interface's own stream field.
    array.memory.usage.guests |= frozenset(frameworks.current_streams(array.device))
    code = f"<V{array.itemsize}" if array.dtype.needs_ml_dtypes else array.dtype.numpy.str
    name = array.dtype.name if array.dtype.needs_ml_dtypes else ""
    return {**_interface(array), "typestr": code, "descr": [(name, code)], "stream": None}


def _interface(array: View) -> dict[str, Any]:
    array.memory.check_open()
    data = (array.address if array.size else 0, not array.writable)
    return {"version": 3, "data": data, "shape": array.shape, "strides": array.strides}
