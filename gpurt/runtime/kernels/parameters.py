"""Checks a launch's arguments against the kernel's parameters, and converts them."""

import ctypes
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpurt import dtypes, layout
from gpurt.bounded import Bounded
from gpurt.dtypes import DType
from gpurt.jit.signature import SMALL_FLOATS, UNKNOWN, Parameter, Passing
from gpurt.runtime.arrays import copies, importing, tensors
from gpurt.runtime.arrays.array import Array
from gpurt.runtime.core.devices import Device
from gpurt.runtime.core.frameworks import CUPY, TORCH
from gpurt.runtime.core.memory import Buffer, Memory, TensorOwner
from gpurt.runtime.core.stream_state import StreamState
from gpurt.runtime.kernels.tensor_maps import TensorMap

_LOWEST_ADDRESS = 1 << 16  # A smaller number is a size in the wrong place.
_ADDRESS_BYTES = 8
_CTYPES_SCALAR: Any = ctypes.c_int.__base__
_NUMBERS = frozenset((int, float, np.int32, np.int64, np.uint32, np.uint64, np.float32, np.float64))


def bind(
    kernel: str, parameters: Sequence[Parameter], args: Sequence[Any], device: Device
) -> tuple[list[Any], list[Memory], list[Memory]]:
    """The values to pack, the buffers that the kernel reads, and those that it may write."""
    if len(args) != len(parameters):
        declared = ", ".join(map(str, parameters))
        raise TypeError(f"{kernel} takes {len(parameters)} arguments ({declared}), but got {len(args)}")
    values: list[Any] = []
    reads: list[Memory] = []
    writes: list[Memory] = []
    for position, (parameter, arg) in enumerate(zip(parameters, args, strict=True)):
        try:
            if isinstance(arg, TensorMap) and parameter.passing == Passing.BY_VALUE:
                _any_address(arg.array, device, reads, writes)
                values.append(_struct_bytes(parameter, bytes(arg)))
            elif parameter.kind == UNKNOWN:
                values.append(_untyped(parameter, arg, device, reads, writes))
            elif parameter.passing == Passing.BY_VALUE:
                values.append(_value(parameter, arg))
            else:
                used = writes if parameter.passing == Passing.POINTER else reads
                values.append(_address(parameter, arg, device, used))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{kernel}: argument {position} is a {parameter}, but {error}") from None
    return values, reads, writes


class UsualArguments:
    """A quick ``bind``, for numbers and for arrays that need no ordering on the stream."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._numbers: list[tuple[int, frozenset[type]]] = []  # Packing checks their range.
        self._pointers: list[tuple[int, set[DType], bool]] = []
        for position, parameter in enumerate(parameters):
            if parameter.passing == Passing.BY_VALUE:
                self._numbers.append((position, _NUMBERS if parameter.kind in "iuf" else frozenset()))
            else:
                types = {dtype for dtype in dtypes.ALL if _can_point_at(parameter, dtype)}
                self._pointers.append((position, types, parameter.passing == Passing.POINTER))

    def values(self, args: Sequence[Any], stream: StreamState) -> list[Any] | None:
        """The values to pack, or None if the launch needs ``bind``."""
        for position, kinds in self._numbers:
            if type(args[position]) not in kinds:
                return None
        values = [*args]
        for position, types, is_written in self._pointers:
            if type(arg := args[position]) is Array:
                view = arg.internal
                memory, usage = view.memory, view.memory.usage
                if (
                    view.dtype not in types
                    or memory.owner is None
                    or type(memory.owner) is TensorOwner
                    or memory.framework
                    or usage.guests
                    or (usage.writer is not stream and (is_written or stream not in usage.readers))
                    or (is_written and (usage.readers or not view.writable))
                ):
                    return None
                values[position] = view.address
            elif (address := _address_on(arg, stream)) and dtypes.resolve(arg.dtype) in types:
                values[position] = address
            else:
                return None
        return values


class UntypedArguments:
    """The same where only the parameters' sizes are known. Whatever is not a number is tried as a pointer."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self._by_types: Bounded[tuple[type, ...], UsualArguments] = Bounded(64)

    def values(self, args: Sequence[Any], stream: StreamState) -> list[Any] | None:
        if not (usual := self._by_types.get(types := tuple(map(type, args)))):
            pointer, number = Parameter(Passing.POINTER, "V", 0), Parameter(Passing.BY_VALUE, "i", 0)
            pairs = zip(self._parameters, types, strict=True)
            kinds = [
                pointer if each.size == _ADDRESS_BYTES and kind not in _NUMBERS else number for each, kind in pairs
            ]
            self._by_types[types] = usual = UsualArguments(kinds)
        values = usual.values(args, stream)
        return values and list(map(_own_bytes, self._parameters, values))


def _address_on(x: Any, stream: StreamState) -> int:
    """The address of a plain array that needs no ordering, since its framework is using ``stream``. Otherwise 0."""
    device = stream.device
    if type(x) in tensors.PLAIN_TYPES and x.is_cuda and x.is_contiguous() and not (x.is_neg() or x.is_conj()):
        is_there = tensors.device_of(x) is device and TORCH.current_stream(device) is stream
        address: int = x.data_ptr()
        return address if is_there and TensorOwner(x, x.untyped_storage()).holds(address, x.nbytes) else 0
    if (cupy := sys.modules.get("cupy")) and type(x) is cupy.ndarray and not device.internal.is_host:
        return int(x.data.ptr) if x.data.device_id == device.index and CUPY.current_stream(device) is stream else 0
    return 0


def _value(parameter: Parameter, arg: Any) -> Any:
    if parameter.kind in SMALL_FLOATS:
        return _small_floats(parameter, arg)
    if parameter.kind == "V":
        return _struct_bytes(parameter, arg)
    if isinstance(arg, _CTYPES_SCALAR):
        arg = arg.value
    if parameter.kind == "f":
        if not _is_real(arg):
            raise TypeError(f"got {_describe(arg)}; pass a number")
        number = layout.as_float(arg if isinstance(arg, numbers.Real) else float(arg), "its value")
        return ctypes.c_float(number).value if parameter.size == 4 else number
    if not isinstance(arg, numbers.Integral | np.bool_):
        raise TypeError(f"got {_describe(arg)}; pass an integer")
    count = 2 if parameter.kind == "b" else 256**parameter.size
    lowest = -count // 2 if parameter.kind == "i" else 0
    if not lowest <= int(arg) < lowest + count:
        raise ValueError(f"{arg} is outside its range")
    return int(arg)


def _is_real(arg: Any) -> bool:
    """ml_dtypes' scalars are not among Python's numbers."""
    return isinstance(arg, numbers.Real) or (isinstance(arg, np.generic) and _is_float(arg.dtype))


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def _small_floats(parameter: Parameter, arg: Any) -> bytes:
    """A number is rounded to the type. Bytes and NumPy's integers are taken as its bits."""
    own = dtypes.BY_NAME.get(SMALL_FLOATS[parameter.kind])
    value = arg.ravel()[0] if isinstance(arg, np.ndarray) and arg.size == 1 else arg
    if own and not parameter.is_struct and _is_real(value) and not isinstance(value, np.integer):
        copies.assign(rounded := np.empty(1, own.numpy), np.array(float(value)))
        return rounded.tobytes()
    if isinstance(value, np.generic) and _is_float(value.dtype) and value.dtype.name != SMALL_FLOATS[parameter.kind]:
        raise TypeError(f"got a {value.dtype}; pass the bytes of {SMALL_FLOATS[parameter.kind]} values")
    return _struct_bytes(parameter, arg)


def _untyped(parameter: Parameter, arg: Any, device: Device, reads: list[Memory], writes: list[Memory]) -> bytes:
    """Only the parameter's size is known, so the argument's own type decides what its bytes are."""
    is_value = isinstance(arg, np.generic) or (isinstance(arg, np.ndarray) and (arg.dtype.names or not arg.ndim))
    if arg is None or isinstance(arg, Buffer) or (importing.is_array(arg) and not is_value):
        if parameter.size != _ADDRESS_BYTES:
            raise TypeError(f"got {_describe(arg)}, whose address takes {_ADDRESS_BYTES}")
        arg = _any_address(arg, device, reads, writes)
    return _own_bytes(parameter, arg)


def _own_bytes(parameter: Parameter, arg: Any) -> bytes:
    size = parameter.size
    if type(arg) in (int, bool) and size <= 8:
        try:
            return int.to_bytes(arg, size, "little", signed=arg < 0)
        except OverflowError:
            raise ValueError(f"{arg} is outside its range") from None
    if type(arg) is float and size in (4, 8):
        return bytes(ctypes.c_float(arg) if size == 4 else ctypes.c_double(arg))
    return _struct_bytes(parameter, bytes(arg) if isinstance(arg, _CTYPES_SCALAR) else arg)


def _any_address(arg: Any, device: Device, reads: list[Memory], writes: list[Memory]) -> int:
    """Nothing says what the kernel does with this memory, so it counts as written unless it is read-only."""
    if arg is None or isinstance(arg, Buffer) or importing.view(arg, "this").writable:
        return _address(Parameter(Passing.POINTER, "V", 0), arg, device, writes)
    return _address(Parameter(Passing.CONST_POINTER, "V", 0), arg, device, reads)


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


def _address(parameter: Parameter, arg: Any, device: Device, used: list[Memory]) -> int:
    if isinstance(arg, ctypes.c_void_p):
        arg = arg.value
    if arg is None:
        return 0
    if isinstance(arg, numbers.Integral) and not isinstance(arg, bool):
        if int(arg) and not _LOWEST_ADDRESS <= int(arg) < 2**64:
            raise TypeError(f"got {arg}, which is not an address; pass an array")
        return int(arg)
    if isinstance(arg, Buffer):
        memory, address = arg.internal, arg.ptr
    else:
        array = importing.view(arg, "this")
        if not _can_point_at(parameter, array.dtype):
            raise TypeError(f"got an array of {array.dtype}; convert it, or pass its ptr to reinterpret it")
        if parameter.passing == Passing.POINTER and not array.writable:
            raise ValueError("got a read-only array; declare the pointer const")
        memory, address = array.memory, array.address
    if memory.device is not device and not (memory.device.internal.is_host and device.internal.is_host):
        raise ValueError(f"got memory on {memory.device} for a kernel on {device}; move it with gpurt.asarray")
    used.append(memory)
    return address


def _can_point_at(parameter: Parameter, dtype: DType) -> bool:
    if parameter.kind == "f":
        return dtype.kind in "fc" and dtype.itemsize == parameter.size * (2 if dtype.kind == "c" else 1)
    if parameter.kind in SMALL_FLOATS:  # Integers may hold their bits.
        return dtype.kind not in "fc" or dtype.name == SMALL_FLOATS[parameter.kind]
    if parameter.kind == "V" or parameter.size == 1:  # Bytes may view anything.
        return True
    # A kernel may take bfloat16 or float16 as 16-bit integers.
    return dtype.itemsize == parameter.size and (dtype.kind in "iu" or dtype.itemsize == 2)


def _describe(arg: Any) -> str:
    return f"{type(arg).__name__} {arg!r}" if isinstance(arg, numbers.Number | str) else type(arg).__name__
