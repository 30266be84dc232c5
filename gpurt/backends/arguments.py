"""Kernel arguments in the form that every driver takes: an array of pointers to the values."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any


def pointers_into(memory: bytearray, offsets: Sequence[int]) -> Any:
    """The array keeps ``memory`` alive, and in place."""
    values = (ctypes.c_char * len(memory)).from_buffer(memory)
    base = ctypes.addressof(values)
    pointers: Any = (ctypes.c_void_p * len(offsets))(*[base + offset for offset in offsets])
    pointers.values = values
    return pointers
