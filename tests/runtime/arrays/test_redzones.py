import numpy as np
import pytest

import gpurt as rt

POKE = 'extern "C" __global__ void poke(char* bytes, long long offset) { bytes[offset] = 0; }'


def poke(array, offset):
    rt.compile(POKE, device=array.device)["poke"].launch(1, 1, array, offset)


@pytest.mark.parametrize(("offset", "side"), [(13, "after"), (-1, "before"), (13 + 65535, "after"), (-65536, "before")])
def test_one_stray_byte_is_caught_and_located(device, offset, side):
    def run():
        with rt.redzones():
            rt.zeros(5, "float32", device)
            poke(rt.empty(13, "uint8", device), offset)

    with pytest.raises(
        rt.RedzoneError, match=rf"{side} allocation 1 .*13 bytes.*test_redzones.py.*offset {offset}$"
    ) as caught:
        run()
    assert (caught.value.side, caught.value.offset) == (side, offset)


def test_writes_within_bounds_pass_and_the_arrays_outlive_the_block(device):
    with rt.redzones():
        poke(array := rt.asarray(np.ones(13), "int8", device), 12)
        matrix = rt.asarray(np.ones((3, 5)), "float16", device)
        product = rt.matmul(matrix, matrix.T)
    assert (array.numpy()[12], product.numpy().tolist()) == (0, [[5] * 3] * 3)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_buffer_that_was_closed_is_still_checked(device, pinned):
    def run():
        with rt.redzones():
            poke(buffer := device.allocate(16, pinned), 16)
            buffer.close()

    with pytest.raises(rt.RedzoneError, match="after"):
        run()


def test_a_graphs_stray_write_is_caught_in_memory_from_an_allocator(device):
    def run():
        with rt.redzones(), rt.allocator(lambda nbytes, stream: device.allocate(nbytes)):
            with device.stream().capture() as graph:
                poke(rt.empty(4, "uint8", device), 4)
            graph.launch()

    with pytest.raises(rt.RedzoneError, match="offset 4"):
        run()


def test_the_blocks_own_error_comes_first(device):
    def run():
        with rt.redzones():
            poke(rt.empty(1, "uint8", device), 1)
            raise KeyError

    with pytest.raises(KeyError):
        run()
