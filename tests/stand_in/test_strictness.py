"""The stand-in is only evidence if it refuses what HIP refuses. These tests call it through hip-python alone."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
from support import chip

import gpurt as rt
from gpurt import backends
from gpurt.backends.protocol import Program
from gpurt.jit import programs
from stand_in import annotations

hip = pytest.importorskip("rocm.bindings.hip", reason="needs hip-python")
pytestmark = pytest.mark.usefixtures("stand_in")

Error = hip.hipError_t
DEFAULT = hip.hipMemcpyKind.hipMemcpyDefault
RELAXED = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
SOURCE = """extern "C" __global__ void __launch_bounds__(2 * 48) touch(int* out) {
  __shared__ volatile int staged[256];
  staged[threadIdx.x] = 1;
  *out = staged[0];
}"""


def ok(result):
    assert result[0] == Error.hipSuccess
    return result[-1]


def status(result):
    hip.hipGetLastError()
    return result[0]


def new_stream():
    return int(ok(hip.hipStreamCreateWithPriority(hip.hipStreamNonBlocking, 0)))


def record(stream):
    event = ok(hip.hipEventCreateWithFlags(0))
    ok(hip.hipEventRecord(event, stream))
    return event


def read(address, stream):
    byte = np.zeros(1, np.uint8)
    ok(hip.hipMemcpyAsync(byte.ctypes.data, address, 1, DEFAULT, stream))
    return byte[0]


@pytest.fixture
def stream():
    return new_stream()


@pytest.fixture
def pool():
    properties = hip.hipMemPoolProps()
    properties.allocType = hip.hipMemAllocationType.hipMemAllocationTypePinned
    properties.location.type = hip.hipMemLocationType.hipMemLocationTypeDevice
    return ok(hip.hipMemPoolCreate(properties))


@pytest.fixture
def memory(pool, stream):
    return int(ok(hip.hipMallocFromPoolAsync(64, pool, stream)))


@pytest.fixture
def launch(stream, memory):
    module = ok(hip.hipModuleLoadData(programs.compile(SOURCE, rt.device("hip").info.arch, {}, {}).binary))
    function = ok(hip.hipModuleGetFunction(module, b"touch"))

    def launch(grid=1, block=1, shared=0, on=stream, pointer=memory):
        value = ctypes.c_void_p(pointer)
        values = ctypes.c_void_p(ctypes.addressof(value))
        shape = (grid, 1, 1, block, 1, 1, shared)
        return status(hip.hipModuleLaunchKernel(function, *shape, on, ctypes.addressof(values), None))

    yield launch
    ok(hip.hipModuleUnload(module))


def test_properties_lie_where_hip_python_reads_them():
    found = ok(hip.hipGetDeviceProperties(chip("gfx950").index))
    assert found.c_sizeof() == 1472
    assert "stand-in" in str(found.name)
    assert "gfx950:sramecc+:xnack-" in str(found.gcnArchName)
    assert (found.totalGlobalMem, found.sharedMemPerBlock) == (16 << 30, 160 << 10)
    assert (found.warpSize, found.multiProcessorCount, found.maxThreadsPerBlock) == (64, 3, 1024)
    assert list(found.maxGridSize) == [2**31 - 1, 2**16, 2**16]


def test_destroyed_handles_are_refused(stream):
    event = record(stream)
    ok(hip.hipEventDestroy(event))
    assert status(hip.hipStreamWaitEvent(stream, event, 0)) == Error.hipErrorInvalidHandle
    ok(hip.hipStreamDestroy(stream))
    assert status(hip.hipStreamSynchronize(stream)) == Error.hipErrorContextIsDestroyed


def test_another_devices_handles_are_refused(launch):
    event = ok(hip.hipEventCreateWithFlags(0))
    ok(hip.hipSetDevice(1))
    foreign = new_stream()
    ok(hip.hipSetDevice(0))
    assert status(hip.hipEventRecord(event, foreign)) == Error.hipErrorInvalidHandle
    assert launch(on=foreign) == Error.hipErrorInvalidDevice
    binary = programs.compile(SOURCE, rt.device("hip:1").info.arch, {}, {}).binary
    assert status(hip.hipModuleLoadData(binary)) == Error.hipErrorNoBinaryForGpu


def test_bad_pointers_are_refused(pool, stream, memory, launch):
    assert status(hip.hipMallocFromPoolAsync(17 << 30, pool, stream)) == Error.hipErrorOutOfMemory
    assert status(hip.hipMemsetAsync(memory + 1, 0, 64, stream)) == Error.hipErrorInvalidValue
    assert launch(pointer=np.zeros(1).ctypes.data) == Error.hipErrorIllegalAddress
    ok(hip.hipFreeAsync(memory, stream))
    assert status(hip.hipFreeAsync(memory, stream)) == Error.hipErrorInvalidValue
    assert launch() == Error.hipErrorIllegalAddress


def test_launch_limits(launch):
    assert launch(block=96, shared=63 << 10) == Error.hipSuccess
    assert launch(block=97) == Error.hipErrorLaunchFailure
    assert launch(block=1025) == Error.hipErrorInvalidValue
    assert launch(grid=0) == Error.hipErrorInvalidValue
    assert launch(shared=(63 << 10) + 1) == Error.hipErrorInvalidValue
    assert launch(grid=2**26, block=64) == Error.hipErrorInvalidConfiguration


def test_work_runs_only_when_something_waits_for_it(stream, memory):
    ok(hip.hipMemsetAsync(memory, 7, 64, stream))
    event, other = record(stream), new_stream()
    assert read(memory, other) == read(memory, 0) == 0xFF
    assert status(hip.hipEventQuery(event)) == Error.hipErrorNotReady
    ok(hip.hipStreamDestroy(stream))
    ok(hip.hipStreamWaitEvent(other, event, 0))
    assert read(memory, other) == 7
    ok(hip.hipEventQuery(event))


@pytest.mark.parametrize("taker", ["allocating", "freeing"])
def test_a_pool_reuses_memory_at_once_on_the_streams_that_allocated_and_freed_it(pool, stream, memory, taker):
    streams = {"allocating": stream, "freeing": new_stream()}
    ok(hip.hipMemsetAsync(memory, 7, 64, streams["freeing"]))
    ok(hip.hipFreeAsync(memory, streams["freeing"]))
    assert int(ok(hip.hipMallocFromPoolAsync(64, pool, new_stream()))) != memory
    assert int(ok(hip.hipMallocFromPoolAsync(64, pool, streams[taker]))) == memory
    pending = record(streams["freeing"])
    ok(hip.hipStreamSynchronize(stream))
    assert status(hip.hipEventQuery(pending)) == Error.hipErrorNotReady


def test_hipfree_waits_for_every_stream(stream):
    address = int(ok(hip.hipMalloc(64)))
    ok(hip.hipMemsetAsync(address, 7, 64, stream))
    event = record(stream)
    assert status(hip.hipEventQuery(event)) == Error.hipErrorNotReady
    ok(hip.hipFree(address))
    ok(hip.hipEventQuery(event))
    assert status(hip.hipFree(address)) == status(hip.hipMemsetAsync(address, 7, 1, 0)) == Error.hipErrorInvalidValue


@pytest.mark.parametrize("name", ["hipMalloc", "hipFree"])
def test_hipmalloc_and_hipfree_abort_a_strict_capture(stream, name):
    address = int(ok(hip.hipMalloc(64)))
    ok(hip.hipStreamBeginCapture(stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal))
    refusal = status(hip.hipMalloc(64) if name == "hipMalloc" else hip.hipFree(address))
    assert status(hip.hipStreamEndCapture(stream)) == Error.hipErrorStreamCaptureInvalidated
    assert refusal == Error.hipErrorStreamCaptureUnsupported
    ok(hip.hipFree(address))


def test_annotations_expose_misuse_of_a_cached_block(stream):
    annotations.install()
    driver = rt.device("hip").internal.driver
    address = driver.allocate(60, stream)
    ok(hip.hipMemsetAsync(address, 7, 60, stream))
    assert status(hip.hipMemsetAsync(address, 7, 61, stream)) == Error.hipErrorInvalidValue
    driver.free(address, stream)
    assert status(hip.hipMemsetAsync(address, 7, 1, stream)) == Error.hipErrorInvalidValue
    assert driver.allocate(64, stream) == address
    assert read(address, stream) == 0xFF
    driver.free(address, stream)


def test_annotations_expose_a_write_into_the_rounding_of_a_block():
    annotations.install()
    for nbytes in (60, 100, 30):
        buffer = rt.device("hip").allocate(nbytes)
        ok(hip.hipMemsetAsync(buffer.ptr, 7, nbytes, 0))
        assert status(hip.hipMemsetAsync(buffer.ptr, 7, nbytes + 1, 0)) == Error.hipErrorInvalidValue
        buffer.close()


@pytest.mark.parametrize("joined", [True, False])
def test_a_forked_capture_must_be_joined(stream, memory, joined):
    fork = new_stream()
    ok(hip.hipStreamBeginCapture(stream, RELAXED))
    ok(hip.hipStreamWaitEvent(fork, record(stream), 0))
    ok(hip.hipMemsetAsync(memory, 7, 64, fork))
    if not joined:
        assert status(hip.hipStreamEndCapture(stream)) == Error.hipErrorStreamCaptureUnjoined
        return
    ok(hip.hipStreamWaitEvent(stream, record(fork), 0))
    graph = ok(hip.hipGraphInstantiateWithFlags(ok(hip.hipStreamEndCapture(stream)), 0))
    assert read(memory, stream) == 0xFF
    ok(hip.hipGraphLaunch(graph, stream))
    assert read(memory, stream) == 7


def test_a_capture_puts_its_streams_earlier_events_out_of_reach(stream):
    earlier = record(stream)
    ok(hip.hipStreamBeginCapture(stream, RELAXED))
    assert status(hip.hipStreamWaitEvent(0, earlier, 0)) == Error.hipErrorStreamCaptureIsolation
    assert status(hip.hipEventQuery(earlier)) == Error.hipErrorCapturedEvent
    assert status(hip.hipStreamEndCapture(stream)) == Error.hipErrorStreamCaptureInvalidated


def test_a_failed_kernel_is_reported_by_the_next_wait():
    script = """if True:
        import gpurt as rt
        rt.compile('__global__ void bad() { __builtin_trap(); }', device="hip")["bad"].launch(1, 1)
        print("launched")
        rt.device("hip").synchronize()
    """  # in a process of its own, because the device does not recover
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "launched\n"
    assert "hipErrorLaunchFailure" in done.stderr


def test_what_hiprtc_lacks_does_not_compile():
    """Only users' sources get the dialect that adds it."""
    with pytest.raises(rt.CompileError, match=r"kernel\.hip:2:.*__shfl_sync"):
        backends.hip.COMPILER.compile(
            Program("__global__ void k(int* x) {\n*x = __shfl_sync(~0u, *x, 0); }", {}), "gfx942"
        )
