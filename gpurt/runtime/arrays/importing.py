"""Views other libraries' arrays without a copy."""

import math
import sys
from typing import Any

import numpy as np

from gpurt import backends, dtypes, layout
from gpurt.dtypes import DType
from gpurt.runtime.arrays import dlpack, tensors
from gpurt.runtime.arrays.dlpack import Strided
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core import current, devices, frameworks
from gpurt.runtime.core.devices import Device
from gpurt.runtime.core.frameworks import Framework
from gpurt.runtime.core.memory import Loan, Memory, TensorOwner
from gpurt.runtime.core.ordering import Ordered, Usage


def is_array(x: Any) -> bool:
    return hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")


def view(x: Any, what: str, untyped_as: DType | None = None) -> View:
    """``x`` as a View of the same memory. ``what`` names it in errors."""
    if type(own := getattr(x, "internal", x)) is View:
        own.memory.check_open()
        return own
    try:
        if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
            return _from_torch(x)
        if isinstance(x, np.ndarray):
            return _from_numpy(x)
        if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
            elements = Strided(x.data.ptr, x.shape, x.strides, dtypes.resolve(x.dtype), True)
            return _wrap(dlpack_device(*x.__dlpack_device__()), elements, x, Usage(), frameworks.CUPY)
        if hasattr(x, "__dlpack__"):
            return _from_dlpack(x)
        if interface := getattr(x, "__cuda_array_interface__", None):
            return _from_cuda_array_interface(x, interface, untyped_as)
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from None
    raise TypeError(f"{what} has the type {type(x).__name__}; pass an Array, a NumPy array or a framework's tensor")


def _wrap(device: Device, elements: Strided, owner: Any, usage: Usage, framework: Framework | None = None) -> View:
    ptr, shape, strides, dtype, writable = elements
    if math.gcd(ptr, *strides) % dtype.itemsize and not device.internal.is_host:
        raise TypeError(f"its address and strides are not multiples of the {dtype.itemsize} bytes of {dtype}")
    low, high = layout.span(shape, strides, dtype.itemsize)
    memory = Memory(device, ptr + low, high - low, owner, usage, framework)
    return View(memory, ptr, shape, strides, dtype, writable)


def _from_torch(tensor: Any) -> View:
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("this tensor is a lazy view; call resolve_conj() and resolve_neg() on it")
    try:
        ptr, steps, storage = tensor.data_ptr(), tensor.stride(), tensor.untyped_storage()
    except (RuntimeError, ValueError) as error:
        raise TypeError(f"this tensor has no strided memory that gpurt can reach ({error})") from None
    device, dtype = tensors.device_of(tensor), dtypes.resolve(tensor.dtype)
    elements = Strided(ptr, tuple(tensor.shape), tuple([step * dtype.itemsize for step in steps]), dtype, True)
    owner = TensorOwner(tensor, storage)
    array = _wrap(device, elements, owner, Usage(), None if device.internal.is_host else frameworks.TORCH)
    if not owner.holds(ptr, array.memory.nbytes):
        raise TypeError(
            "this tensor has no memory of its own, or its storage has shrunk; "
            "if it is distributed, call to_local() or wait() on it"
        )
    return array


def _from_numpy(x: np.ndarray[Any, Any]) -> View:
    if hasattr(x, "mask"):
        raise TypeError("it has a mask, which gpurt cannot honour")
    dtype = dtypes.resolve(x.dtype.newbyteorder("="))
    if not x.dtype.isnative or math.gcd(x.ctypes.data, *x.strides) % min(dtype.itemsize, 8):
        x = np.array(x, dtype.numpy)
        x.flags.writeable = False  # writes to this copy would be lost
    return _wrap(devices.host(), Strided(x.ctypes.data, x.shape, x.strides, dtype, x.flags.writeable), x, Usage())


def dlpack_device(kind: int, index: int) -> Device:
    kind = dlpack.SAME_DEVICE_AS.get(kind, kind)
    if kind == dlpack.HOST:
        return devices.host()
    for backend in backends.GPUS:
        if kind == backend.DLPACK_DEVICE:
            return devices.at(backend, index)
    raise TypeError(f"gpurt has no back end for DLPack's device type {int(kind)}")


def _from_dlpack(x: Any) -> View:
    device = dlpack_device(*x.__dlpack_device__())
    stream = current.resolve(None, device)
    if stream.is_capturing():
        stream = device.internal.side_stream
    handle = None if device.internal.is_host else stream.handle or device.internal.backend.DLPACK_DEFAULT_STREAM
    try:
        capsule = x.__dlpack__(stream=handle, max_version=dlpack.VERSION)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = x.__dlpack__(stream=handle)
    usage = Usage(stream)
    return _wrap(device, dlpack.read(capsule), Loan(device, capsule, usage), usage)


def _from_cuda_array_interface(x: Any, interface: dict[str, Any], untyped_as: DType | None) -> View:
    if interface.get("mask") is not None:
        raise TypeError("it has a mask, which gpurt cannot honour")
    (ptr, read_only), shape = interface["data"], tuple(interface["shape"])
    dtype = _interface_dtype(interface, untyped_as)
    strides = tuple(interface.get("strides") or layout.dense_strides(shape, dtype.itemsize))
    device = _holder_of(ptr) if ptr else devices.device()
    handle = interface.get("stream")
    producer = device.internal.borrow(handle or 0)
    usage = Usage()
    array = _wrap(device, Strided(ptr, shape, strides, dtype, not read_only), Loan(device, x, usage), usage)
    with Ordered(producer, writes=[array.memory], runs=False):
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
        if gpu.internal.backend.device_of(ptr) == gpu.index:
            return gpu
    raise TypeError(f"its address {ptr:#x} is not in the memory of any GPU that gpurt can use")
