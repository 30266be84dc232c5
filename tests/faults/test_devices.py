"""Running out of memory, kernels that fault, and two devices in one process."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BF16, chip, fill, run_python, stall

import gpurt as rt
from gpurt.backends.cuda import loading as cuda
from gpurt.backends.hip import loading as hip


def share(gpu, fraction):
    return int(gpu.info.memory_bytes * fraction)


def test_out_of_memory_names_the_sizes_and_the_next_call_works(gpu):
    column = rt.zeros((2**20, 8), BF16, gpu)
    for _ in range(3):  # The later calls fail in their script.
        with pytest.raises(rt.OutOfMemoryError, match=f"{2**41:,} bytes on {gpu}.* {gpu.info.memory_bytes:,}"):
            rt.matmul(column, column.T)
    assert not rt.matmul(column[:8], column[:8].T).numpy().any()


@pytest.mark.parametrize("holder", ["the pool", "a cycle", "a busy stream"])
@pytest.mark.usefixtures("most_of_the_gpu")
def test_out_of_memory_takes_back_what_was_dropped_and_tries_again(gpu, holder):
    first, second = gpu.stream(), gpu.stream()
    with first:
        try:
            held = [gpu.allocate(share(gpu, 0.55))]
        except rt.OutOfMemoryError:
            if gpu.internal.is_small:
                raise
            pytest.skip("needs more than half of the GPU's memory to be free")
        if holder == "a cycle":
            held.append(held)
        elif holder == "a busy stream":
            stall(gpu, first)
        del held
    with second:
        array = gpu.allocate(share(gpu, 0.54)).view(4, "float32")
        fill(array, 3)
    assert (array.numpy() == 3).all()


FAULTS = {
    "trap": "#ifdef __CUDA_ARCH__\n__trap();\n#else\n__builtin_trap();\n#endif",
    "address": "*(volatile int*)8 = 1;",
    "alignment": "*(volatile int*)((char*)out + 1) = 1;",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulting_kernel_is_reported_and_the_process_still_exits(gpu, fault):
    if fault != "trap" and gpu.backend != "cuda":
        pytest.skip("only NVIDIA's driver survives it")
    source = f"__global__ void bad(int* out) {{\n{FAULTS[fault]}\n}}"
    printed = run_python(f"""
        import gpurt as rt
        device = rt.device("{gpu}")
        stream, out = device.stream(), rt.zeros(4, "int32", device)
        rt.compile({source!r}, device=device)["bad"].launch(1, 1, out, stream=stream)
        for wait in (stream.synchronize, device.synchronize, out.numpy):
            try:
                wait()
            except rt.DeviceError as error:
                print(error)
        del stream, out
        print(rt.matmul(*[rt.zeros((2, 2), "float32", "cpu")] * 2).shape)
    """).splitlines()
    assert ["A kernel faulted" in line for line in printed] == [True, True, True, False]


CUDA_FAULTS = """ILLEGAL_ADDRESS LAUNCH_TIMEOUT ASSERT HARDWARE_STACK_ERROR ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS
    INVALID_ADDRESS_SPACE INVALID_PC LAUNCH_FAILED TENSOR_MEMORY_LEAK CONTAINED"""


def faults(check, statuses):
    def is_fault(status):
        with pytest.raises(rt.GpurtError) as caught:
            check((status,))
        return "A kernel faulted" in str(caught.value)

    return {status.name for status in statuses if status and is_fault(status)}


def test_every_cuda_fault_is_known_as_one_and_nothing_else_is(monkeypatch):
    api = pytest.importorskip("cuda.bindings.driver", reason="needs cuda-python")
    monkeypatch.setattr(api, "cuGetErrorString", lambda status: (0, b"text"))  # it needs a driver
    assert faults(cuda.check, api.CUresult) == {f"CUDA_ERROR_{name}" for name in CUDA_FAULTS.split()}


@pytest.mark.usefixtures("stand_in")
def test_every_hip_fault_is_known_as_one_and_nothing_else_is():
    names = {f"hipError{name}" for name in ("IllegalAddress", "LaunchTimeOut", "Assert", "LaunchFailure")}
    assert faults(hip.check, hip.package("hip").hipError_t) == names


@pytest.fixture
def pair(stand_in):
    """The stand-in refuses one device's pointer, stream, module or handle on another."""
    return chip("gfx942"), chip("gfx950")


def test_two_devices_have_their_own_handles_and_plans(pair):
    handles = [library().handle for device in pair for library in (device.blas, device.blaslt)]
    assert len(set(handles)) == 4
    first, second = (rt.zeros((8, 64), BF16, device) for device in pair)
    plan = rt.plan(rt.matmul, first, first.T)
    assert plan is not rt.plan(rt.matmul, second, second.T)
    for _ in range(3):
        plan(first, first.T), rt.matmul(first, first.T, out=rt.empty((8, 8), BF16, pair[0]))
    mixtures = [
        lambda: plan(second, second.T),
        lambda: rt.matmul(first, second.T),
        lambda: rt.matmul(first, first.T, out=rt.empty((8, 8), BF16, pair[1])),
        lambda: rt.matmul(first, first.T, stream=pair[1].stream()),
        lambda: pair[0].blas(pair[1].stream()),
    ]
    for mixture in mixtures:
        with pytest.raises(ValueError, match=f"{pair[0]}.*{pair[1]}|{pair[1]}.*{pair[0]}"):
            mixture()


def test_threads_alternate_between_two_devices_with_the_same_shapes(pair):
    """On the default streams, whose handle is 0 on both, and often enough to run from scripts."""

    def work(seed):
        api, rng = pair[0].internal.driver.api, np.random.default_rng(seed)
        api.hipSetDevice(1)
        for _, impl, device in itertools.product(range(4), ("blas", "blaslt", None), pair):
            x = rng.integers(-2, 3, (8, 64)).astype(np.float32)
            there = rt.asarray(x.astype(BF16), device=device)
            got = rt.matmul(there, there.T, impl=impl) if impl else rt.top_k(there, 8)[0]
            assert got.device is device
            assert np.array_equal(got.numpy(), x @ x.T if impl else -np.sort(-x)[:, :8])
        return api.hipGetDevice()[1]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(4))) == {1}
