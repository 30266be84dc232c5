"""Reads and makes DLPack capsules."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.layout import Ints

VERSION = (1, 0)
HOST = 1
# Pinned memory is the host's, and managed memory the device's.
SAME_DEVICE_AS = {3: HOST, 11: HOST, 13: 2}

_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since other libraries set their own types on ctypes.pythonapi's functions.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Strided(NamedTuple):
    """An array's elements in memory."""

    ptr: int
    shape: Ints
    strides: Ints  # in bytes
    dtype: DType
    writable: bool


def read(capsule: Any) -> Strided:
    """What a capsule describes. It stays unconsumed, so dropping it calls the producer's deleter."""
    tensor, flags = _contents(capsule)
    dtype = dtypes.BY_DLPACK.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise TypeError(f"gpurt has no dtype for DLPack's type code {tensor.code} with {tensor.bits} bits")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = layout.dense_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    return Strided((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, not flags & _READ_ONLY)


class _Carrier(np.ndarray[Any, Any]):
    cargo: Any


def make(array: Strided, device: tuple[int, int], owner: Any, versioned: bool, is_copy: bool) -> Any:
    """A capsule that keeps ``owner`` alive until its consumer is done.

    A deleter written in Python would turn any exception in flight into a SystemError. So NumPy exports
    a small array that holds the owner, and that capsule is pointed at our memory.
    """
    if not array.writable and not versioned:
        raise BufferError("a read-only array needs DLPack 1.0, which this consumer does not speak; copy it first")
    extents = ctypes.c_int64 * len(array.shape)
    shape, strides = extents(*array.shape), extents(*(stride // array.dtype.itemsize for stride in array.strides))
    carrier = np.empty(1).view(_Carrier)
    carrier.cargo = owner, shape, strides
    carrier.flags.writeable = array.writable
    capsule = carrier.__dlpack__(max_version=VERSION if versioned else None)
    if versioned and is_copy:
        _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned")).flags |= _IS_COPIED
    tensor, _ = _contents(capsule)
    tensor.data, tensor.byte_offset, tensor.device = array.ptr, 0, device
    tensor.code, tensor.bits = array.dtype.dlpack_code, 8 * array.dtype.itemsize
    tensor.ndim, tensor.shape, tensor.strides = len(array.shape), shape, strides
    return capsule


def _contents(capsule: Any) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise TypeError(f"__dlpack__ returned a capsule named {name!r}, which is not an unused tensor")
    managed = _Versioned.from_address(_capsule_pointer(capsule, name))
    if managed.version[0] != VERSION[0]:
        raise TypeError(f"this array uses DLPack {managed.version[0]}, and gpurt reads version {VERSION[0]}")
    return managed.tensor, managed.flags
