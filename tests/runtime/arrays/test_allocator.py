import weakref

import numpy as np
import pytest

import gpurt as rt


def test_an_allocator_supplies_memory_and_keeps_it_as_long_as_it_is_used(device):
    given, stream = [], device.stream()

    def allocate(nbytes, on):
        buffer = device.allocate(nbytes)
        given.append((nbytes, on, buffer.ptr, weakref.ref(buffer)))
        return buffer

    with rt.allocator(allocate), stream:
        array = rt.zeros((3, 5), "float32", device)
    rt.empty(1, "float32", device)
    ((nbytes, on, ptr, buffer),) = given
    assert (nbytes, on, ptr) == (60, stream, array.ptr)
    assert buffer() is not None
    del array
    assert buffer() is None


@pytest.mark.parametrize(
    "allocate",
    [
        lambda nbytes, stream: stream.device.allocate(nbytes - 1),
        lambda nbytes, stream: rt.empty(nbytes + 1, "uint8", stream.device)[1:],
        lambda nbytes, stream: rt.empty(2 * nbytes, "uint8", stream.device)[::2],
        lambda nbytes, stream: rt.empty(nbytes, "uint8", "cpu:1"),
    ],
    ids=["short", "misaligned", "strided", "elsewhere"],
)
def test_unfit_memory_from_an_allocator_is_refused(device, allocate):
    with rt.allocator(allocate), pytest.raises(ValueError, match="must return 64 dense bytes"):
        rt.empty(16, np.float32, device)
