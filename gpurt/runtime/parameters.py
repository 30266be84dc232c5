"""Checks a launch's arguments against the kernel's parameters, and packs them."""

from __future__ import annotations

import ctypes
import itertools
import numbers
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpurt import dtypes, layout
from gpurt.dtypes import DType
from gpurt.jit.signature import Parameter, Passing
from gpurt.runtime import arrays, buffers, frameworks, importing

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.devices import Device
    from gpurt.runtime.streams import Stream

_CODES = {"b": {1: "?"}, "i": {1: "b", 2: "h", 4: "i", 8: "q"}, "u": {1: "B", 2: "H", 4: "I", 8: "Q"}}
_CODES["f"] = {4: "f", 8: "d"}
_LOWEST_ADDRESS = 1 << 16  # a smaller number is a size in the wrong place
_NUMBERS = frozenset((int, float, np.int32, np.int64, np.uint32, np.uint64, np.float32, np.float64))


def packer(parameters: Sequence[Parameter]) -> tuple[struct.Struct, list[int]]:
    """Packs the values back to back, and says where each one starts."""

    def code(parameter: Parameter) -> str:
        if parameter.passing != Passing.BY_VALUE:
            return "Q"
        return _CODES.get(parameter.kind, {}).get(parameter.size, f"{parameter.size}s")

    codes = [code(parameter) for parameter in parameters]
    *offsets, _ = itertools.accumulate((struct.calcsize(f"={each}") for each in codes), initial=0)
    return struct.Struct(f"={''.join(codes)}"), offsets


def bind(
    kernel: str, parameters: Sequence[Parameter], args: Sequence[Any], device: Device
) -> tuple[list[Any], list[Buffer], list[Buffer]]:
    """The values to pack, the buffers that the kernel reads, and those that it may write."""
    if len(args) != len(parameters):
        declared = ", ".join(map(str, parameters))
        raise TypeError(f"{kernel} takes {len(parameters)} arguments ({declared}), but got {len(args)}")
    values = []
    reads: list[Buffer] = []
    writes: list[Buffer] = []
    for position, (parameter, arg) in enumerate(zip(parameters, args, strict=True)):
        try:
            if parameter.passing == Passing.BY_VALUE:
                values.append(_value(parameter, arg))
            else:
                values.append(
                    _address(parameter, arg, device, writes if parameter.passing == Passing.POINTER else reads)
                )
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{kernel}: argument {position} is a {parameter}, but {error}") from None
    return values, reads, writes


class UsualArguments:
    """A quick ``bind``, for numbers and for arrays that need no ordering on the stream."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._numbers: list[tuple[int, frozenset[type]]] = []  # packing checks their range
        self._pointers: list[tuple[int, set[DType], bool]] = []
        for position, parameter in enumerate(parameters):
            if parameter.passing == Passing.BY_VALUE:
                self._numbers.append((position, _NUMBERS if parameter.kind in "iuf" else frozenset()))
            else:
                types = {dtype for dtype in dtypes.ALL if _can_point_at(parameter, dtype)}
                self._pointers.append((position, types, parameter.passing == Passing.POINTER))

    def values(self, args: Sequence[Any], stream: Stream) -> list[Any] | None:
        for position, kinds in self._numbers:
            if type(args[position]) not in kinds:
                return None
        values = [*args]
        for position, types, is_written in self._pointers:
            if type(arg := args[position]) is arrays.Array:
                buffer = arg._buffer
                usage = buffer._usage
                if (
                    arg._type not in types
                    or buffer._owner is None
                    or type(buffer._owner) is frameworks.TensorMemory
                    or buffer._framework
                    or usage.guests
                    or (usage.writer is not stream and (is_written or stream not in usage.readers))
                    or (is_written and (usage.readers or not arg._writable))
                ):
                    return None
                values[position] = arg._ptr
            elif (address := frameworks.address_on(arg, stream)) and dtypes.resolve(arg.dtype) in types:
                values[position] = address
            else:
                return None
        return values


def _value(parameter: Parameter, arg: Any) -> Any:
    if parameter.kind == "V":
        return _struct_bytes(parameter, arg)
    if isinstance(arg, ctypes._SimpleCData):
        arg = arg.value
    if parameter.kind == "f":
        if not isinstance(arg, numbers.Real):
            raise TypeError(f"got {_describe(arg)}; pass a number")
        number = layout.as_float(arg, "its value")
        return ctypes.c_float(number).value if parameter.size == 4 else number
    if not isinstance(arg, numbers.Integral | np.bool_):
        raise TypeError(f"got {_describe(arg)}; pass an integer")
    count = 2 if parameter.kind == "b" else 256**parameter.size
    lowest = -count // 2 if parameter.kind == "i" else 0
    if not lowest <= int(arg) < lowest + count:
        raise ValueError(f"{arg} is outside its range")
    return int(arg)


def _struct_bytes(parameter: Parameter, arg: Any) -> bytes:
    if isinstance(arg, np.generic) or (isinstance(arg, np.ndarray) and arg.size == 1):
        data = arg.tobytes()
    elif isinstance(arg, bytes | bytearray | ctypes.Structure | ctypes.Array):
        data = bytes(arg)
    else:
        raise TypeError(f"got {_describe(arg)}; pass bytes, a ctypes.Structure or a NumPy scalar")
    if len(data) != parameter.size:
        raise TypeError(f"got {len(data)} bytes")
    return data


def _address(parameter: Parameter, arg: Any, device: Device, used: list[Buffer]) -> int:
    if isinstance(arg, ctypes.c_void_p):
        arg = arg.value
    if arg is None:
        return 0
    if isinstance(arg, numbers.Integral) and not isinstance(arg, bool):
        if int(arg) and not _LOWEST_ADDRESS <= int(arg) < 2**64:
            raise TypeError(f"got {arg}, which is not an address; pass an array")
        return int(arg)
    if isinstance(arg, buffers.Buffer):
        buffer, address = arg, arg.ptr
    else:
        array = importing.view(arg, "this")
        if not _can_point_at(parameter, array._type):
            raise TypeError(f"got an array of {array._type}; convert it, or pass its ptr to reinterpret it")
        if parameter.passing == Passing.POINTER and not array._writable:
            raise ValueError("got a read-only array; declare the pointer const")
        buffer, address = array._buffer, array.ptr
    if buffer.device is not device and not (buffer.device._is_host and device._is_host):
        raise ValueError(f"got memory on {buffer.device} for a kernel on {device}; move it with gpurt.asarray")
    used.append(buffer)
    return address


def _can_point_at(parameter: Parameter, dtype: DType) -> bool:
    if parameter.kind == "f":
        return dtype.kind in "fc" and dtype.itemsize == parameter.size * (2 if dtype.kind == "c" else 1)
    if parameter.kind == "V" or parameter.size == 1:  # bytes may view anything
        return True
    # With no bfloat16 or half in the language, kernels take those as 16-bit integers.
    return dtype.itemsize == parameter.size and (dtype.kind in "iu" or dtype.itemsize == 2)


def _describe(arg: Any) -> str:
    return f"{type(arg).__name__} {arg!r}" if isinstance(arg, numbers.Number | str) else type(arg).__name__
