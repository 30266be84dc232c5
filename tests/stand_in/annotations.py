"""Tells the stand-in what gpurt's pool and block cache hand out and take back, as one would tell a sanitizer.

Otherwise an idle block would look live to it, and a use after a free or past the requested size would go unnoticed.
"""

import ctypes
import functools

from gpurt.backends.hip import loading
from gpurt.backends.hip.pool import Pool
from gpurt.runtime.core import allocation
from gpurt.runtime.core.memory import Memory


@functools.cache
def install():
    runtime, allocate, free, borrow = loading.library("amdhip64"), Pool.allocate, Pool.free, allocation.borrow

    def mark_used(address, nbytes):
        status = runtime.standInMarkUsed(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))
        assert not status, f"the stand-in refused to mark {address:#x} as used, with error {status}"

    def annotated_allocate(pool, nbytes, stream):
        mark_used(address := allocate(pool, nbytes, stream), nbytes)
        return address

    def annotated_memory(device, address, nbytes, owner, usage):
        if device.backend == "hip" and isinstance(owner, allocation._PoolBlock):  # The block is a whole size class.
            mark_used(address, nbytes or 1)
        return Memory(device, address, nbytes, owner, usage)

    def annotated_borrow(stream, nbytes):
        if (found := borrow(stream, nbytes)) and stream.device.backend == "hip":
            mark_used(found[0], nbytes or 1)
        return found

    def annotated_free(pool, address, stream):
        status = pool._driver.on_device(runtime.standInMarkIdle, ctypes.c_void_p(address), ctypes.c_void_p(stream))
        assert not status, f"the stand-in refused to mark {address:#x} as idle, with error {status}"
        free(pool, address, stream)

    Pool.allocate, Pool.free = annotated_allocate, annotated_free
    allocation.Memory, allocation.borrow = annotated_memory, annotated_borrow
