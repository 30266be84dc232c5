"""Tells the stand-in what gpurt's block cache hands out and takes back, as allocators do for AddressSanitizer.

Otherwise an idle block would look live to it, and a use after a free or past the requested size would go unnoticed.
"""

import ctypes
import functools

from gpurt.backends.hip import loading
from gpurt.backends.hip.pool import Pool


@functools.cache
def install():
    runtime, allocate, free = loading.library("amdhip64"), Pool.allocate, Pool.free

    def annotated_allocate(cache, nbytes, stream):
        address = allocate(cache, nbytes, stream)
        status = runtime.standInMarkUsed(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))
        assert not status, f"the stand-in refused to mark {address:#x} as used, with error {status}"
        return address

    def annotated_free(cache, address, stream):
        status = cache._driver.on_device(runtime.standInMarkIdle, ctypes.c_void_p(address), ctypes.c_void_p(stream))
        assert not status, f"the stand-in refused to mark {address:#x} as idle, with error {status}"
        free(cache, address, stream)

    Pool.allocate, Pool.free = annotated_allocate, annotated_free
