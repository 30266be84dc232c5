"""Kernel arguments in the form that every driver takes: an array of pointers to the values."""

import ctypes
import functools
import struct
from typing import Any

from gpurt.backends.protocol import Packing


class ArgumentBuffer:
    """Memory for one launch's values, after a ``header`` of the driver's own, and the pointers into it."""

    def __init__(self, packing: Packing, header: str = "") -> None:
        packer = struct.Struct(f"={header}{packing.codes}")
        self.memory = ctypes.create_string_buffer(packer.size)
        self.pack = functools.partial(packer.pack_into, self.memory, 0)
        start = ctypes.addressof(self.memory) + struct.calcsize(f"={header}")
        self.pointers: Any = (ctypes.c_void_p * len(packing.offsets))(*[start + each for each in packing.offsets])
