"""Reads a call's arguments into what chooses its script, and what that script takes."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpurt.dtypes import DType
from gpurt.operands import Scaled
from gpurt.runtime import Array, View, importing
from gpurt.runtime.arrays.tensors import PLAIN_TYPES, tracks_gradient
from gpurt.runtime.core.memory import ALIGNMENT

MOST_INTEGERS = 1024  # A longer list would make too long a script.


class Constant:
    """An argument of gpurt's own, which a key holds by its identity."""


class UnreadableError(TypeError):
    """The argument could change without the key showing it, so the call must take the slow path."""


CONSTANT_TYPES = {str, bool, type, DType}  # Other types of dtype join when they are met.
_INTEGERS, _ALL_INTEGERS = {int}, object()


def read(values: Iterable[Any], pattern: list[Any], sizes: list[Any], arrays: list[Any], addresses: list[int]) -> None:
    """Add to the four lists. tracing.py makes its stand-ins in the same order.

    The ``pattern`` is what a script is made for: types, options and alignments. The ``sizes`` are its arguments:
    shapes, strides and numbers. For values that seldom change, pass the pattern as the sizes too.
    """
    for value in values:
        if value is None:
            pattern.append(None)
        elif (kind := type(value)) in PLAIN_TYPES:
            address, shape, dtype = value.data_ptr(), value.shape, value.dtype
            is_lazy = value.is_neg() or (dtype.is_complex and value.is_conj())
            pattern += dtype, value.device, len(shape), address % ALIGNMENT if address else None, is_lazy
            sizes += shape, value.stride()
            arrays.append(value)
            addresses.append(address)
        elif kind in CONSTANT_TYPES:
            pattern += kind, value
        elif kind is int or (kind is float and value):
            pattern.append(kind)
            sizes.append(value)
        elif kind is Array:
            view = value.internal
            view.memory.check_open()
            pattern += view.dtype, view.device, len(view.shape), view.address % ALIGNMENT
            pattern += view.writable, view.memory.framework
            sizes += view.shape, view.strides
            arrays.append(value)
            addresses.append(view.address)
        elif isinstance(value, tuple | list):
            pattern += kind, len(value)
            if is_integers(value):
                pattern.append(_ALL_INTEGERS)
                sizes.append(tuple(value))
            else:
                read(value, pattern, sizes, arrays, addresses)
        elif kind is Scaled:
            pattern.append(kind)
            read((value.data, value.scale, value.block), pattern, sizes, arrays, addresses)
        elif kind in (float, complex):  # As numbers, 0.0 equals -0.0.
            pattern += kind, repr(value)
        elif isinstance(value, Constant):
            pattern.append(value)
        else:
            pattern += kind, value.dtype if kind is np.ndarray else tracks_gradient(value)
            read((plainer(value),), pattern, sizes, arrays, addresses)


def is_integers(items: Any) -> bool:
    if len(items) > MOST_INTEGERS:
        raise UnreadableError
    return set(map(type, items)) == _INTEGERS


def plainer(value: Any) -> Any:
    """The same argument in a form that ``read`` knows."""
    if type(value) is View:
        return Array(value)
    if isinstance(value, np.number | np.bool_) and not isinstance(number := value.item(), np.generic):
        return number
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        return tuple(value[: MOST_INTEGERS + 1].tolist())
    if isinstance(value, type | np.dtype | getattr(sys.modules.get("torch"), "dtype", DType)):
        CONSTANT_TYPES.add(type(value))
        return value
    if not importing.is_array(value):
        raise UnreadableError
    view = importing.view(value, "an operand")
    return value if type(value) in PLAIN_TYPES else Array(view)
