"""The shim that runs kernel source on the host. Where there is a GPU, it must agree."""

import numpy as np
import pytest

import gpurt as rt

REVERSE = """
extern "C" __global__ void reverse(int* data) {
  extern __shared__ int staged[];
  staged[threadIdx.x] = data[threadIdx.x];
  if (BARRIER) __syncthreads();
  data[threadIdx.x] = staged[(threadIdx.x + SHIFT) % blockDim.x];
}
"""


def test_threads_see_their_place_in_the_grid(kernel_device):
    source = """extern "C" __global__ void place(int* out) {
      int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      atomicAdd(out + block * 30 + thread, 1000 * block + thread);
    }"""
    out = rt.zeros((24, 30), "int32", kernel_device)
    rt.compile(source, device=kernel_device)["place"].launch((2, 3, 4), (5, 3, 2), out)
    np.testing.assert_array_equal(out.numpy(), 1000 * np.arange(24)[:, None] + np.arange(30))


@pytest.mark.parametrize("name", ["cpu", "cpu:1"])
def test_warp_operations(name):
    source = """extern "C" __global__ void warps(long long* out) {
      int t = threadIdx.x, lane = t % warpSize;
      out += 6 * t;
      out[0] = __shfl_sync(~0u, t, 3);
      out[1] = __shfl_up_sync(~0u, t, 2);
      out[2] = __shfl_down_sync(~0u, t, 1, 8);
      out[3] = __popcll(__ballot_sync(~0u, t % 4 == 0));
      if (lane < 4) out[4] = __shfl_xor_sync(0xf, t, 1);
      out[5] = __shfl_xor_sync(~0u, t, 16);
    }"""
    device = rt.device(name)
    out = rt.zeros((128, 6), "int64", device)
    rt.compile(source, device=device)["warps"].launch(1, 128, out)
    t, size = np.arange(128), device.info.warp_size
    lane = t % size
    expected = [t - lane + 3, t - 2 * (lane >= 2), t + (t % 8 < 7), t * 0 + size // 4, (t ^ 1) * (lane < 4), t ^ 16]
    np.testing.assert_array_equal(out.numpy().T, expected)


def rotated(device, barrier, shift):
    data = rt.asarray(np.arange(128, dtype=np.int32), device=device)
    module = rt.compile(REVERSE, device=device, defines={"BARRIER": barrier, "SHIFT": shift})
    module["reverse"].launch(1, 128, data, shared=512)
    return data.numpy()


def test_a_barrier_orders_shared_memory(kernel_device):
    np.testing.assert_array_equal(rotated(kernel_device, True, 65), np.roll(np.arange(128), -65))


def test_a_missing_barrier_shows_in_one_thread_order_or_the_other():
    forward, backward = (rotated(name, False, 1) == np.roll(np.arange(128), -1) for name in ("cpu", "cpu:1"))
    assert not forward[:-1].any()
    assert not backward[-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [("if (threadIdx.x) __syncthreads(); else __syncwarp();", "at a barrier"), ("__trap();", "__trap")],
)
def test_a_kernel_that_would_hang_or_trap_raises(body, message):
    kernel = rt.compile(f'extern "C" __global__ void bad() {{ {body} }}', device="cpu")["bad"]
    with pytest.raises(rt.DeviceError, match=message):
        kernel.launch(2, 32)


def test_a_dropped_module_is_never_mistaken_for_the_next():
    out = np.zeros(1, np.int32)
    for value in (1, 2, 1, 2):
        source = f'extern "C" __global__ void put(int* out) {{ __shared__ int s; s = {value}; *out = s; }}'
        rt.compile(source, device="cpu")["put"].launch(1, 1, out)
        assert out[0] == value


def test_a_missing_compiler_is_explained(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(rt.CompileError, match="install g"):
        rt.compile("", device="cpu")
