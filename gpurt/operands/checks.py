"""Checks that every op makes of its operands."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gpurt import dtypes, settings, symbols
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints, as_int
from gpurt.runtime import Device, View

Operand: TypeAlias = Any  # an Array, a NumPy array or a framework's tensor
Values: TypeAlias = np.ndarray[Any, Any]

FLOATS = (dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32)


def frozen_integers(value: Any, what: str) -> Any:
    """A string, an integer or nested sequences of integers, as plain values that can be a key."""
    if isinstance(value, int | str):
        return value
    if isinstance(value, Iterable) and getattr(value, "ndim", None) != 0:
        return tuple([frozen_integers(each, what) for each in value])
    return as_int(value, what)


def host_integers(given: Any, what: str) -> Ints | None:
    """A list, tuple, range or NumPy vector of integers, as a tuple. None if it is none of those kinds of object."""
    if not isinstance(given, list | tuple | range | np.ndarray) or hasattr(given, "mask"):  # Importing refuses a mask.
        return None
    array = given if isinstance(given, np.ndarray) else np.array(symbols.example(tuple(given)), object)
    for each in () if array.dtype.kind in "iu" else array.flat:
        if not isinstance(each, int | np.integer) or isinstance(each, bool | np.timedelta64):
            raise TypeError(f"{what} holds {type(each).__name__}, and must hold integers")
    if array.ndim != 1:
        raise ValueError(f"{what} has shape {array.shape}, and must have one axis")
    return tuple([as_int(each, what) for each in given])


def present(names: Iterable[str], arrays: Iterable[Any]) -> dict[str, View]:
    return {name: array for name, array in zip(names, arrays, strict=True) if type(array) is View}


def common_device(op: str, operands: Mapping[str, View]) -> Device:
    (first_name, first), *others = operands.items()
    for name, array in others:
        if array.device is not first.device:
            advice = "move one with gpurt.asarray(x, device=...)"
            raise ValueError(f"{op}: {first_name} is on {first.device} but {name} is on {array.device}; {advice}")
    return first.device


def check_type(what: str, dtype: DTypeLike, allowed: Collection[DType]) -> DType:
    if not isinstance(dtype, DType):
        with contextlib.suppress(TypeError):
            dtype = dtypes.resolve(dtype)
    if not isinstance(dtype, DType) or dtype not in allowed:
        raise TypeError(f"{what} is {dtype}; use one of {', '.join(map(str, allowed))}")
    return dtype


def permits_tf32(op: str, precision: str) -> bool:
    return precision != "highest" and settings.one_of(precision, ("highest", "tf32"), f"{op}: precision") == "tf32"


def product_type(op: str, factors: Mapping[str, DType], allowed: Collection[DType]) -> DType:
    """The type that holds every value of two factors. A quantized one goes with any real type of up to 32 bits."""
    (first_name, first), (second_name, second) = factors.items()
    for name, dtype, other in ((first_name, first, second), (second_name, second, first)):
        check_type(f"{op}: {name}", dtype, (*(FLOATS if other in dtypes.QUANTIZED else allowed), *dtypes.QUANTIZED))
    wide = {first, second}.difference(dtypes.QUANTIZED)
    if len(wide) > 1:
        raise TypeError(f"{op}: {first_name} is {first} but {second_name} is {second}; convert one with astype")
    return wide.pop() if wide else dtypes.BFLOAT16
