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
