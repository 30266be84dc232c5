import ctypes
import functools
import threading

import numpy as np
import pytest
from support import fill

import gpurt as rt

SOURCE = """
struct Pair { int a; double b; };
enum class Mode : short { off, on };

extern "C" __global__ void echo(double* out, char c, Pair pair, unsigned u, float f, bool flag, long long big,
                                Mode mode, const void* maybe) {
  double all[] = {double(c), double(pair.a), pair.b, double(u), f, double(flag), double(big), double(mode),
                  double(!maybe)};
  for (int i = 0; i < 9; ++i) out[i] = all[i];
}
extern "C" __global__ void scale(float* out, const float* in, float by, int count) {}
extern "C" __global__ void last(int* out, int words) {
  extern __shared__ int memory[];
  memory[words - 1] = 7;
  __syncthreads();
  *out = memory[words - 1];
}
"""


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_double))


@functools.cache
def module(device):
    return rt.compile(SOURCE, device=device)


def test_arguments_arrive_in_the_kernels_own_types(device):
    out = rt.zeros(9, "float64", device)
    module(device)["echo"].launch(1, 1, out, -3, Pair(4, 0.5), 2**32 - 1, 2, True, np.int32(-7), 1, None)
    assert out.numpy().tolist() == [-3, 4, 0.5, 2**32 - 1, 2, 1, -7, 1, 1]


def test_a_block_can_have_all_the_shared_memory(device):
    out, limit = rt.zeros(1, "int32", device), device.info.shared_bytes
    module(device)["last"].launch(1, 1, out, limit // 4, shared=limit)
    assert out.numpy()[0] == 7
    with pytest.raises(ValueError, match=f"room for 0 to {limit}"):
        module(device)["last"].launch(1, 1, out, 1, shared=limit + 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            lambda x: (x, x, 1.0),
            TypeError,
            r"takes 4 arguments \(float32\*, const float32\*, float32, int32\), but got 3",
        ),
        (lambda x: (x, x, 1.0, 4.0), TypeError, "argument 3 is a int32, but got float 4.0"),
        (lambda x: (x, x, 1.0, 2**31), ValueError, "outside its range"),
        (lambda x: (x, x, x, 4), TypeError, "argument 2 .* got Array"),
        (lambda x: (x, 4, 1.0, 4), TypeError, "not an address"),
        (lambda x: (x, 1.5, 1.0, 4), TypeError, "argument 1 .* float"),
        (lambda x: (x, x.astype("float64"), 1.0, 4), TypeError, "array of float64"),
        (lambda x: (np.broadcast_to(np.float32(0), 4), x, 1.0, 4), ValueError, "read-only"),
    ],
)
def test_arguments_are_checked_against_the_kernel(device, arguments, error, message):
    with pytest.raises(error, match=message):
        module(device)["scale"].launch(1, 1, *arguments(rt.zeros(4, "float32", device)))


def test_a_struct_must_have_the_right_size(device):
    with pytest.raises(TypeError, match="struct of 16 bytes, but got 12"):
        module(device)["echo"].launch(1, 1, None, 0, bytes(12), 0, 0, 0, 0, 0, None)


def test_host_memory_is_refused_on_a_gpu(gpu):
    with pytest.raises(ValueError, match="memory on cpu"):
        module(gpu)["scale"].launch(1, 1, np.zeros(4, np.float32), None, 1.0, 4)


@pytest.mark.parametrize(
    ("grid", "block"), [(0, 1), (1, 2048), (1, (32, 32, 2)), ((1, 1, 1, 1), 1), (2**32, 1), ((), 1)]
)
def test_impossible_grids_and_blocks(device, grid, block):
    with pytest.raises(ValueError, match=r"scale: (grid|block)"):
        module(device)["scale"].launch(grid, block, None, None, 1.0, 4)


def test_threads_do_not_mix_their_arguments(device):
    out = rt.zeros((4, 100, 1), "float32", device)
    fill(out, 0)

    def work(row):
        for i in range(100):
            fill(out[row, i], 100 * row + i)

    threads = [threading.Thread(target=work, args=(row,)) for row in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    np.testing.assert_array_equal(out.numpy().ravel(), np.arange(400))


def test_a_configuration_that_only_equals_an_earlier_one_is_checked_again(device):
    kernel, grid = module(device)["scale"], [2, 1]
    for good in (2, (2, 1), grid):
        kernel.launch(good, 1, None, None, 1.0, 4)
    grid[0] = 0
    for bad, error in [(2.0, TypeError), ((2.0, 1), TypeError), (grid, ValueError)]:
        with pytest.raises(error, match="scale: grid"):
            kernel.launch(bad, 1, None, None, 1.0, 4)
