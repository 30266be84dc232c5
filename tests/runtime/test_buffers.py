import weakref

import numpy as np
import pytest
from support import fill, stall

import gpurt as rt


@pytest.mark.parametrize("pinned", [False, True])
def test_a_buffer_is_viewed_as_any_type(device, pinned):
    buffer = device.allocate(24, pinned=pinned)
    buffer.view((2, 3), "float32").copy_from(1.0)
    assert buffer.view(6, "uint32").numpy().tolist() == [0x3F800000] * 6
    assert (buffer.nbytes, buffer.ptr % 256, buffer.pinned) == (24, 0, pinned)
    with pytest.raises(ValueError, match="needs 28 bytes"):
        buffer.view(7, "float32")


def test_reading_pinned_memory_waits_for_the_copy_into_it(device):
    array, pinned = rt.zeros(8, "float32", device), device.allocate(32, pinned=True).view(8, "float32")
    with device.stream() as stream:
        stall(device, stream)
        fill(array, 3)
        pinned.copy_from(array)
    assert (pinned.numpy() == 3).all()
    assert pinned.numpy().ctypes.data == pinned.ptr


def test_use_after_close_is_an_error(device):
    buffer = device.allocate(16)
    array = buffer.view(4, "float32")
    buffer.close(), buffer.close()
    for use in (lambda: buffer.ptr, array.numpy, array.__dlpack__, lambda: fill(array, 1), lambda: array.copy_from(1)):
        with pytest.raises(ValueError, match="Buffer is closed"):
            use()


@pytest.mark.parametrize("nbytes", [2**50, 2**70])
def test_running_out_of_memory_is_an_error_to_recover_from(device, nbytes):
    with pytest.raises(rt.OutOfMemoryError, match=f"{nbytes:,}") as caught:
        device.allocate(nbytes)
    assert isinstance(caught.value, MemoryError)
    assert not rt.zeros(4, "int8", device).numpy().any()


def test_bad_sizes(device):
    with pytest.raises(ValueError, match="-1 bytes"):
        device.allocate(-1)
    with pytest.raises(ValueError, match="negative"):
        rt.empty((2, -1), "float32", device)
    with pytest.raises(TypeError, match="shape"):
        rt.empty(2.5, "float32", device)
    with pytest.raises(TypeError, match="bfloat16"):
        rt.empty(2, "float33", device)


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
