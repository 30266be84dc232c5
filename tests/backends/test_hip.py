"""The AMD back end, its pool and the MFMA and WMMA atoms, on the stand-in."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tile_product
from support import BF16, add, chip, fill, normal, run_python

import gpurt as rt
from gpurt import dtypes
from gpurt.jit import sources
from gpurt.runtime.core import allocation, block_cache

pytestmark = pytest.mark.usefixtures("stand_in")

LARGE = 2 * block_cache.MOST_BYTES  # A stream keeps no block of this size for itself.
FNUZ, OCP = ("float8_e4m3fnuz", "float8_e5m2fnuz"), ("float8_e4m3fn", "float8_e5m2")
CHIPS = {
    "gfx942": (64, 64 << 10, FNUZ),
    "gfx1100": (32, 64 << 10, ()),
    "gfx950": (64, 160 << 10, OCP),
    "gfx90a": (64, 64 << 10, ()),
    "gfx908": (64, 64 << 10, ()),
    "gfx1201": (32, 64 << 10, OCP),
}


def product_error(arch, a, b, headers=None):
    device, defines = chip(arch), {"GPURT_IN": dtypes.resolve(a.dtype).in_kernels}
    kernel = rt.compile(tile_product.SOURCE, device=device, defines=defines, headers=headers)["product"]
    out, operands = rt.zeros((32, 32), "float32", device), [rt.asarray(each, device=device) for each in (a, b)]
    kernel.launch(1, 2 * device.info.warp_size, out, *operands, len(b), shared=tile_product.SHARED_BYTES)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    return np.abs(out.numpy() - expected).max() / np.abs(expected).max()


def test_the_probe_knows_each_chip():
    described = {each["device"]: each for each in rt.probe().devices}
    for arch, facts in CHIPS.items():
        said = described[str(chip(arch))]
        assert (said["arch"], said["warp_size"], said["shared_bytes"], tuple(said["fp8_types"])) == (arch, *facts)
        assert set(said["ops"]["ragged_dot"].values()) == {"portable"}


@pytest.mark.parametrize("arch", CHIPS)
def test_a_tile_product_in_every_type_that_the_chip_has(arch):
    for name in ("bfloat16", "float16", *CHIPS[arch][2]):
        assert product_error(arch, normal((32, 208), name), normal((208, 32), name, 1)) < 1e-6


@pytest.mark.parametrize(("arch", "name"), [(arch, name) for arch, facts in CHIPS.items() for name in facts[2]])
def test_every_finite_fp8_code_goes_through_the_matrix_core(arch, name):
    codes = np.arange(256, dtype=np.uint8).view(name)
    a = np.resize(codes[np.isfinite(codes)], (32, 32))
    assert product_error(arch, a, np.eye(32).astype(name)) == 0


@pytest.mark.parametrize(
    ("header", "right", "wrong"),
    [
        ("gpurt/vendor/hip_atoms.cuh", "lane_index() / 16 * 4 + i", "(lane_index() / 16 ^ 1) * 4 + i"),
        ("gpurt/vendor/hip_atoms.cuh", "% 16, mine = lane_index() / 16", "/ 4, mine = lane_index() % 4"),
        ("gpurt/tile/main_loop.cuh", "__syncthreads();  // this step's stage", "// this step's stage"),
    ],
    ids=["result lanes", "operand lanes", "barrier"],
)
@pytest.mark.full
def test_the_stand_in_catches_a_planted_fault(header, right, wrong):
    text, a, b = sources.read(header), normal((32, 208), BF16), normal((208, 32), BF16, 1)
    assert right in text
    assert product_error("gfx942", a, b, {header: text}) < 1e-6
    assert not product_error("gfx942", a, b, {header: text.replace(right, wrong)}) < 0.1


def test_dlpack_names_rocm_and_its_default_stream():
    array, asked = rt.zeros(4, "float32", "hip:1"), []

    class Producer:
        __dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, stream, **options):
            asked.append(stream)
            return array.__dlpack__(stream=stream, **options)

    assert (rt.asarray(Producer()).device, array.__dlpack_device__(), asked) == (array.device, (10, 1), [0])


def test_two_devices_keep_their_own_work_and_the_threads_current_device():
    api = rt.device("hip").internal.driver.api
    api.hipSetDevice(2)
    first, second = rt.zeros(4, "float32", "hip:0"), rt.zeros(4, "float32", "hip:1")
    fill(first, 1)
    second.copy_from(first)
    assert (second.numpy().tolist(), api.hipGetDevice()[1]) == ([1] * 4, 2)
    with pytest.raises(ValueError, match="not a stream of hip:0"):
        fill(first, 2, (other := second.device.stream()).handle)
    other.close()
    api.hipSetDevice(0)


def test_hips_limit_on_a_grid_is_a_clear_error():
    kernel = rt.compile("__global__ void nothing() {}", device="hip")["nothing"]
    with pytest.raises(ValueError, match="2\\^32 threads"):
        kernel.launch(2**24, 256)


def test_a_stream_works_again_after_its_capture_was_aborted():
    stream, array = rt.device("hip").stream(), rt.zeros(4, "float32", "hip")
    with pytest.raises(rt.DeviceError, match="CaptureInvalidated"), stream.capture():
        stream.device.internal.driver.api.hipDeviceSynchronize()
    fill(array, 3, stream)
    assert array.numpy().tolist() == [3] * 4


def test_memory_that_another_stream_still_uses_is_not_given_to_the_stream_that_allocated_it():
    device = rt.device("hip")
    home, other, result = device.stream(), device.stream(), rt.zeros(64, "float32", device)
    with home:
        scratch = device.allocate(LARGE).view(64, "float32")
    fill(scratch, 7, other)
    filled = other.record()
    add(result, scratch, other)
    del scratch
    with home:
        fresh = device.allocate(LARGE).view(64, "float32")
        home.wait(filled)  # This puts the next write between the other stream's write and its read.
        fill(fresh, 1)
    home.synchronize()
    assert (result.numpy()[0], fresh.numpy()[0]) == (7, 1)


@pytest.fixture
def emptied():
    """A device with no idle memory."""
    device = rt.device("hip")
    allocation.reclaim(device.internal.default_stream)
    return device


def free_bytes(device):
    return device.internal.driver.on_device(device.internal.driver.api.hipMemGetInfo)[1]


def drop_one(stream, nbytes=LARGE):
    with stream:
        buffer = stream.device.allocate(nbytes)
        fill(buffer.view(64, "float32"), 1)
    return buffer.ptr


def test_a_block_is_reused_at_once_by_its_stream_and_by_others_after_its_work(emptied):
    first, second, third = (emptied.stream() for _ in range(3))
    address = drop_one(first)
    assert drop_one(first) == address != drop_one(second)
    first.synchronize()
    assert drop_one(third) == address


def test_a_handle_that_now_means_another_stream_waits_for_the_block(emptied):
    driver, per_thread, result = emptied.internal.driver, 2, rt.zeros(4, "uint8", emptied)
    emptied.synchronize()

    def use(byte, target=None):
        address = driver.allocate(4, per_thread)
        driver.fill(address, byte, 4, per_thread)
        if target:
            driver.copy(target, address, 4, per_thread)
        driver.free(address, per_thread)
        return address

    with ThreadPoolExecutor(1) as thread:
        earlier = thread.submit(use, 7, result.ptr).result()
    assert use(1) == earlier
    driver.api.hipStreamSynchronize(per_thread)
    passed = np.zeros(4, np.uint8)
    unordered = emptied.stream()
    driver.copy(passed.ctypes.data, result.ptr, 4, unordered.handle)
    assert passed.tolist() == [7] * 4


def test_sizes_that_vary_share_a_few_blocks(emptied):
    stream, before = emptied.stream(), free_bytes(emptied)
    with stream:
        held = emptied.allocate(LARGE + 1)
    assert before - free_bytes(emptied) <= LARGE * 9 // 8
    held.close()
    assert len({drop_one(stream, nbytes) for nbytes in range(LARGE + 1, 2 * LARGE, LARGE // 100)}) == 8


def test_at_most_an_eighth_stays_idle_and_the_oldest_goes_first(emptied):
    stream, before, total = emptied.stream(), free_bytes(emptied), emptied.info.memory_bytes
    drop_one(stream, total // 16), drop_one(stream, total // 32)
    assert before - free_bytes(emptied) == total * 3 // 32
    drop_one(stream, total // 4)  # It is too large to keep, and so displaces nothing.
    assert before - free_bytes(emptied) == total * 3 // 32
    drop_one(stream, total * 3 // 64)
    assert before - free_bytes(emptied) == total * 5 // 64


@pytest.mark.parametrize("capturing", [False, True])
def test_the_last_byte_can_be_allocated_despite_idle_blocks_and_rounding(emptied, capturing):
    stream, last = emptied.stream(), 2 * LARGE + 1
    most = emptied.allocate(free_bytes(emptied) - last)
    drop_one(stream)
    with stream.capture() if capturing else stream:
        rest = emptied.internal.driver.allocate(last, 0)  # The runtime's own retry would hide a failure here.
    assert free_bytes(emptied) == 0
    most.close(), emptied.internal.driver.free(rest, 0)


def test_a_free_does_not_wait_for_the_device_until_a_capture_has_ended(emptied):
    stream, busy, array = emptied.stream(), emptied.stream(), rt.zeros(4, "float32", emptied)
    before, huge = free_bytes(emptied), emptied.allocate(emptied.info.memory_bytes // 4)
    with stream.capture():
        fill(array, 1, busy)
        pending = busy.record()
        huge.close()
        assert not pending.query()
    assert free_bytes(emptied) >= before - LARGE


def test_allocating_and_freeing_leave_another_librarys_capture_valid(emptied):
    api, captured, before = emptied.internal.driver.api, emptied.internal.driver.create_stream(0), free_bytes(emptied)
    stream = emptied.stream()
    assert not api.hipStreamBeginCapture(captured, api.hipStreamCaptureMode.hipStreamCaptureModeGlobal)[0]
    try:
        with stream:
            for nbytes in (LARGE, LARGE, emptied.info.memory_bytes // 4):
                emptied.allocate(nbytes).close()
    finally:
        status = api.hipStreamEndCapture(captured)[0]
    assert (status, before - free_bytes(emptied)) == (api.hipError_t.hipSuccess, LARGE)


def test_threads_and_destructors_never_share_or_lose_a_block(emptied):
    driver, before, owned = emptied.internal.driver, free_bytes(emptied), {}
    sizes = [LARGE, LARGE, 2 * LARGE, 3 * LARGE]

    class Garbage:
        def __init__(self, nbytes, stream):
            self.cycle, self.stream, self.address = self, stream, driver.allocate(nbytes, stream.handle)
            assert owned.setdefault(self.address, id(self)) == id(self)

        def __del__(self):
            del owned[self.address]
            driver.free(self.address, self.stream.handle)

    def churn(stream):
        for turn in range(300):
            Garbage(sizes[turn % 4], stream)
            if turn % 10 == 0:
                gc.collect(1)
                stream.synchronize() if turn % 50 else driver.trim()

    streams, interval, thresholds = [emptied.stream() for _ in range(2)], sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(1e-6), gc.set_threshold(5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(churn, streams * 2))
    finally:
        sys.setswitchinterval(interval), gc.set_threshold(*thresholds)
    gc.collect()
    driver.trim()
    assert (owned, free_bytes(emptied)) == ({}, before)


def test_a_forked_child_gets_none_of_its_parents_idle_blocks():
    said = run_python(f"""
        import os, gpurt as rt
        device = rt.device("hip")
        address = device.allocate({LARGE}).ptr
        if not os.fork():
            try:
                device.allocate({LARGE})
            except rt.DeviceError:
                print("refused", flush=True)
            os._exit(0)
        os.wait()
        print(device.allocate({LARGE}).ptr == address)
    """)
    assert said.split() == ["refused", "True"]
