"""Views other libraries' arrays as Arrays, without a copy."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from gpurt import backends, dtypes, layout
from gpurt.dtypes import DType
from gpurt.runtime import arrays, buffers, devices, dlpack, frameworks, streams
from gpurt.runtime.dlpack import Strided
from gpurt.runtime.ordering import Ordered, Usage

if TYPE_CHECKING:
    from gpurt.runtime.arrays import Array
    from gpurt.runtime.devices import Device
    from gpurt.runtime.frameworks import Framework


def is_array(x: Any) -> bool:
    return hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")


def view(x: Any, what: str, untyped_as: DType | None = None) -> Array:
    """``x`` as an Array over the same memory. ``what`` names it in errors."""
    if isinstance(x, arrays.Array):
        x._buffer._check_open()
        return x
    try:
        if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
            return _from_torch(x)
        if isinstance(x, np.ndarray):
            return _from_numpy(x)
        if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
            memory = Strided(x.data.ptr, x.shape, x.strides, dtypes.resolve(x.dtype), True)
            return _wrap(_dlpack_device(*x.__dlpack_device__()), memory, x, Usage(), frameworks.CUPY)
        if hasattr(x, "__dlpack__"):
            return _from_dlpack(x)
        if interface := getattr(x, "__cuda_array_interface__", None):
            return _from_cuda_array_interface(x, interface, untyped_as)
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from None
    raise TypeError(f"{what} is a {type(x).__name__}; pass an Array, a NumPy array or a framework's tensor")


def _wrap(device: Device, memory: Strided, owner: Any, usage: Usage, framework: Framework | None = None) -> Array:
    ptr, shape, strides, dtype, writable = memory
    if math.gcd(ptr, *strides) % dtype.itemsize and not device._is_host:
        raise TypeError(f"its address and strides are not multiples of the {dtype.itemsize} bytes of {dtype}")
    low, high = layout.span(shape, strides, dtype.itemsize)
    buffer = buffers.Buffer(device, ptr + low, high - low, owner, usage, framework)
    return arrays.Array(buffer, ptr, shape, strides, dtype, writable)


def _from_torch(tensor: Any) -> Array:
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("this tensor is a lazy view; call resolve_conj() and resolve_neg() on it")
    try:
        ptr, steps, storage = tensor.data_ptr(), tensor.stride(), tensor.untyped_storage()
    except (RuntimeError, ValueError) as error:
        raise TypeError(f"this tensor has no strided memory that gpurt can reach ({error})") from None
    device, dtype = frameworks.TORCH.device(tensor.device), dtypes.resolve(tensor.dtype)
    memory = Strided(ptr, tuple(tensor.shape), tuple([step * dtype.itemsize for step in steps]), dtype, True)
    owner = frameworks.TensorMemory(tensor, storage)
    array = _wrap(device, memory, owner, Usage(), None if device._is_host else frameworks.TORCH)
    if not owner.holds(ptr, array._buffer.nbytes):
        raise TypeError(
            "this tensor has no memory of its own, or its storage has shrunk; "
            "if it is distributed, call to_local() or wait() on it"
        )
    return array


def _from_numpy(x: np.ndarray[Any, Any]) -> Array:
    if hasattr(x, "mask"):
        raise TypeError("it has a mask, which gpurt cannot honour")
    dtype = dtypes.resolve(x.dtype.newbyteorder("="))
    if not x.dtype.isnative or math.gcd(x.ctypes.data, *x.strides) % min(dtype.itemsize, 8):
        x = np.array(x, dtype.numpy)
        x.flags.writeable = False  # writes to this copy would be lost
    return _wrap(devices.host(), Strided(x.ctypes.data, x.shape, x.strides, dtype, x.flags.writeable), x, Usage())


def _dlpack_device(kind: int, index: int) -> Device:
    kind = dlpack.SAME_DEVICE_AS.get(kind, kind)
    if kind == dlpack.HOST:
        return devices.host()
    for backend in backends.GPUS:
        if kind == backend.DLPACK_DEVICE:
            return devices.at(backend, index)
    raise TypeError(f"gpurt has no back end for DLPack's device type {int(kind)}")


def _from_dlpack(x: Any) -> Array:
    device = _dlpack_device(*x.__dlpack_device__())
    stream = streams.resolve(None, device)
    if stream._is_capturing():
        stream = device._side_stream
    handle = None if device._is_host else stream.handle or device._backend.DLPACK_DEFAULT_STREAM
    try:
        capsule = x.__dlpack__(stream=handle, max_version=dlpack.VERSION)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = x.__dlpack__(stream=handle)
    usage = Usage(stream)
    return _wrap(device, dlpack.read(capsule), buffers.Loan(device, capsule, usage), usage)


def _from_cuda_array_interface(x: Any, interface: dict[str, Any], untyped_as: DType | None) -> Array:
    if interface.get("mask") is not None:
        raise TypeError("it has a mask, which gpurt cannot honour")
    (ptr, read_only), shape = interface["data"], tuple(interface["shape"])
    dtype = _interface_dtype(interface, untyped_as)
    strides = tuple(interface.get("strides") or layout.dense_strides(shape, dtype.itemsize))
    device = _holder_of(ptr) if ptr else devices.device()
    handle = interface.get("stream")
    producer = streams.borrow(device, handle or 0)
    usage = Usage()
    array = _wrap(device, Strided(ptr, shape, strides, dtype, not read_only), buffers.Loan(device, x, usage), usage)
    with Ordered(producer, writes=[array._buffer], runs=False):
        return array


def _interface_dtype(interface: dict[str, Any], untyped_as: DType | None) -> DType:
    """The interface has no codes for bfloat16 and fp8, which travel as untyped bytes."""
    code = interface["typestr"]
    if code[1:] == "f1":
        return dtypes.BY_NAME["float8_e5m2"]  # as ml_dtypes spells it
    if code[1] != "V":
        return dtypes.resolve(code)
    size = int(code[2:])
    named = dtypes.BY_NAME.get((interface.get("descr") or [("",)])[0][0])
    for candidate in (named, dtypes.BFLOAT16, untyped_as):
        if candidate and candidate.itemsize == size:
            return candidate
    raise TypeError(f"its elements are untyped ({code}); say what they are with gpurt.asarray(x, dtype)")


def _holder_of(ptr: int) -> Device:
    for gpu in devices.devices()[:-1]:
        if gpu._backend.device_of(ptr) == gpu.index:
            return gpu
    raise TypeError(f"its address {ptr:#x} is not in the memory of any GPU that gpurt can use")
