import ctypes
import functools
import threading

import numpy as np
import pytest
from support import BF16, FP8, chip, fill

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


SMALL_FLOATS = {
    "float16": ["half", "half2", "gpurt::f16"],
    "bfloat16": ["__nv_bfloat16", "nv_bfloat162", "gpurt::bf16", "gpurt::Vector<gpurt::bf16, 8>"],
    "float8_e4m3fn": ["__nv_fp8_e4m3", "gpurt::e4m3fn"],
    "float8_e5m2": ["__nv_fp8_e5m2", "gpurt::e5m2"],
    "float8_e4m3fnuz": ["gpurt::e4m3fnuz"],
    "float8_e5m2fnuz": ["gpurt::e5m2fnuz"],
}


def test_a_pointer_to_small_floats_refuses_every_other_float_type(device):
    pointers = [(dtype, name) for dtype, names in SMALL_FLOATS.items() for name in names]
    source = "".join(f"__global__ void k{at}(const {name}*) {{}}\n" for at, (_, name) in enumerate(pointers))
    kernels = rt.compile(f"#include <cuda_fp8.h>\n{source}", device=device)
    arrays = {dtype: rt.zeros(8, dtype, device) for dtype in ("float16", "bfloat16", *FP8, "float32", "int16", "uint8")}
    for at, (wanted, _) in enumerate(pointers):
        for dtype in (wanted, "int16", "uint8", wanted):  # The quick path must refuse them too.
            kernels[f"k{at}"].launch(1, 1, arrays[dtype])
        for dtype in arrays.keys() - {wanted, "int16", "uint8"}:
            with pytest.raises(TypeError, match=rf"is a const {wanted}\*, but got an array of {dtype};"):
                kernels[f"k{at}"].launch(1, 1, arrays[dtype])


def test_scalars_of_any_float_type_are_converted_by_value(device):
    source = """#include <cuda_bf16.h>
    __global__ void k(double* out, float a, double b, __nv_bfloat16 c, __nv_bfloat162 d) {
      out[0] = a, out[1] = b, out[2] = float(c), out[3] = float(d.y);
    }"""
    kernel, out = rt.compile(source, device=device)["k"], rt.zeros(4, "float64", device)
    pair = np.array([1, 3], BF16).tobytes()
    for value in (1.5, 1.501, BF16.type(1.5), np.float16(1.5), np.array([1.5], "f2"), np.uint16(0x3FC0), b"\xc0\x3f"):
        kernel.launch(1, 1, out, BF16.type(2.5), np.dtype(FP8[1]).type(-0.25), value, pair)
        assert out.numpy().tolist() == [2.5, -0.25, 1.5, 3]
    for value in (1.5, np.float32(1.5)):
        with pytest.raises(TypeError, match="argument 4 is a struct of 4 bytes"):
            kernel.launch(1, 1, out, 0, 0, 0, value)


def test_occupancy_falls_with_shared_memory(device):
    kernel = module(device)["last"]
    assert kernel.occupancy((8, 8)) == kernel.occupancy(64) >= kernel.occupancy(1024) >= 1
    assert kernel.occupancy(64, shared=device.info.shared_bytes) == 1
    assert device.backend == "cpu" or kernel.occupancy(64) > 1
    with pytest.raises(ValueError, match="block"):
        kernel.occupancy(2048)
    with pytest.raises(rt.UnsupportedError, match="device="):
        rt.compile(SOURCE, arch="cpu")["last"].occupancy(64)


def test_a_cooperative_grid_must_fit(gpu):
    if gpu.internal.is_small and gpu.info.warp_size == 32:
        pytest.skip("the stand-in's RDNA chips have no cooperative launches")
    kernel, out = module(gpu)["last"], rt.zeros(1, "int32", gpu)
    most = kernel.occupancy(256, 4) * gpu.info.multiprocessors
    kernel.launch(most + 1, 256, rt.zeros(1, "int32", gpu), 1, shared=4)
    kernel.launch(most, 256, out, 1, shared=4, cooperative=True)
    assert out.numpy()[0] == 7
    with pytest.raises(ValueError, match=f"must fit on the device at once, but it has {most + 1} blocks"):
        kernel.launch(most + 1, 256, out, 1, shared=4, cooperative=True)


@pytest.mark.parametrize("arch", ["cpu", "gfx1100"])
@pytest.mark.parametrize("how", [{"cooperative": True}, {"cluster": 2}])
def test_a_launch_that_the_device_lacks(stand_in, arch, how):
    with pytest.raises(rt.UnsupportedError, match=r"no (clusters|cooperative)"):
        module(chip(arch))["scale"].launch(2, 1, None, None, 1.0, 4, **how)


def test_clusters(gpu):
    if not gpu.internal.driver.has_tensor_maps:
        pytest.skip("needs an NVIDIA GPU from sm_90 on")
    source = """__global__ void k(int* out) {
      asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(out[blockIdx.y * gridDim.x + blockIdx.x]));
    }"""
    kernel, out = rt.compile(source, device=gpu)["k"], rt.zeros(32, "int32", gpu)
    for cluster, size in [(2, 2), (None, 1), ((4, 2), 8), (2, 2), ((8, 2), 16)]:
        kernel.launch((16, 2), 1, out, cluster=cluster)
        assert set(out.numpy()) == {size}
    for cluster, message in [(3, "multiple of cluster"), (0, "cluster is"), ((16, 2), "at most 16")]:
        with pytest.raises(ValueError, match=message):
            kernel.launch((16, 2), 1, out, cluster=cluster)
