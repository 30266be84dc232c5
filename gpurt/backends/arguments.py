"""Kernel arguments in the form that every driver takes: an array of pointers to the values."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence


class ArgumentBlock(threading.local):
    """One kernel's argument memory. Each thread has its own, since a launch releases the GIL."""

    def __init__(self, offsets: Sequence[int], nbytes: int) -> None:
        self._values = ctypes.create_string_buffer(nbytes)
        base = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(base + offset for offset in offsets))
        self._address = ctypes.addressof(self._pointers)

    def fill(self, arguments: bytes) -> int:
        """Take the packed values, and return the address of the pointers to them."""
        self._values.raw = arguments
        return self._address
