import numpy as np
import pytest
from support import normal

import gpurt as rt
from gpurt.backends.protocol import TensorMap
from gpurt.runtime.kernels import tensor_maps

COPY_BOX = """
#include <cuda.h>
#include <cuda/barrier>
#include <cuda/ptx>
extern "C" __global__ void copy_box(const __grid_constant__ CUtensorMap map, float* out, int column, int row) {
  alignas(1024) __shared__ float box[8 * 32];
  __shared__ cuda::barrier<cuda::thread_scope_block> loaded;
  init(&loaded, 1);
  cuda::ptx::fence_proxy_async();
  int corner[] = {column, row};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, box, &map, corner,
                                  cuda::device::barrier_native_handle(loaded));
  loaded.wait(cuda::device::barrier_arrive_tx(loaded, 1, sizeof box));
  for (int i = 0; i < 8 * 32; ++i) out[i] = box[i];
}
"""


def describe(array, box, swizzle=None):
    return tensor_maps.describe(array.internal, box, swizzle)


def test_the_axes_are_reversed_for_the_driver():
    array = rt.empty((5, 1, 7, 40), "bfloat16", "cpu")[:, :, ::2, 8:29]
    expected = TensorMap(2, (21, 4, 1, 5), (160, 640, 560), (16, 2, 1, 3), swizzle=64, element="bfloat16")
    assert describe(array, (3, 1, 2, 16), 64) == expected
    assert describe(rt.empty((1, 3), "float32", "cpu"), (1, 4))[2:6] == ((16,), (4, 1), (), None)
    assert describe(rt.empty(3, "float32", "cpu"), (4,)).swizzle == 0


@pytest.mark.parametrize(
    ("view", "box", "swizzle", "message"),
    [
        (lambda x: x, (8,), None, "for each axis"),
        (lambda x: x, (257, 4), None, "1 to 256"),
        (lambda x: x, (0, 4), None, "1 to 256"),
        (lambda x: x, (8, 3), None, "rows of 12 bytes"),
        (lambda x: x, (8, 16), 32, "more than the 32"),
        (lambda x: x, (8, 4), 16, "32, 64 or 128"),
        (lambda x: x, (256, 256), None, "takes 262144 bytes"),
        (lambda x: x.T, (8, 4), None, "contiguous last axis"),
        (lambda x: x[::-1], (8, 4), None, "positive multiples of 16"),
        (lambda x: x.reshape(32, 2), (8, 4), None, "positive multiples of 16"),
        (lambda x: x[:, 1:], (8, 4), None, "address"),
        (lambda x: x[:0], (8, 4), None, r"shape is \(0, 8\)"),
        (lambda x: x.reshape(2, 2, 2, 1, 2, 4), (1,) * 6, None, "1 to 5 axes"),
        (lambda x: x.view("complex128"), (1, 1), None, "up to 8 bytes"),
    ],
)
def test_what_tma_cannot_take(view, box, swizzle, message):
    with pytest.raises(ValueError, match=message):
        describe(view(rt.empty((8, 8), "float32", "cpu")), box, swizzle)


@pytest.mark.full
def test_the_kernel_of_the_next_test_compiles():
    assert list(rt.compile(COPY_BOX, arch="sm_90a")) == ["copy_box"]


@pytest.mark.parametrize("swizzle", [None, 128])
def test_a_box_arrives_in_shared_memory_or_the_device_has_no_tma(device, swizzle):
    array = rt.asarray(values := normal((20, 48), np.float32), device=device)
    if not device.internal.driver.has_tensor_maps:
        with pytest.raises(rt.UnsupportedError, match="has no TMA"):
            rt.tensor_map(array, (8, 32), swizzle=swizzle)
        return
    out, tiles = rt.zeros((8, 8, 4), "float32", device), rt.tensor_map(array, (8, 32), swizzle=swizzle)
    del array
    rt.compile(COPY_BOX, device=device)["copy_box"].launch(1, 1, tiles, out, 32, 16)
    expected, (rows, chunks) = np.pad(values[16:, 32:], ((0, 4), (0, 16))).reshape(8, 8, 4), np.indices((8, 8))
    np.testing.assert_array_equal(out.numpy(), expected[rows, chunks ^ rows] if swizzle else expected)


def test_a_launch_passes_the_encoding_and_is_ordered_on_the_array(device):
    source = "struct Map { int words[32]; }; __global__ void k(Map map, int* out) { *out = map.words[31]; }"
    array, out, stream = rt.zeros(4, "float32", device), rt.zeros(1, "int32", device), device.stream()
    tiles = tensor_maps.TensorMap(array, np.arange(32, dtype=np.int32).tobytes())
    rt.compile(source, device=device)["k"].launch(1, 1, tiles, out, stream=stream)
    assert array.internal.memory.usage.writer is stream.internal
    assert out.numpy()[0] == 31
