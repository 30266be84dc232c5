"""The AMD back end and the MFMA atoms, on the stand-in."""

import numpy as np
import pytest
import tile_product
from support import BF16, fill, normal

import gpurt as rt
from gpurt import dtypes
from gpurt.jit import sources

pytestmark = pytest.mark.usefixtures("stand_in")

FNUZ, OCP = ("float8_e4m3fnuz", "float8_e5m2fnuz"), ("float8_e4m3fn", "float8_e5m2")
CHIPS = {
    "hip:0": ("gfx942", 64, 64 << 10, FNUZ),
    "hip:1": ("gfx1100", 32, 64 << 10, ()),
    "hip:2": ("gfx950", 64, 160 << 10, OCP),
    "hip:3": ("gfx90a", 64, 64 << 10, ()),
    "hip:4": ("gfx908", 64, 64 << 10, ()),
}


def product_error(device, a, b, headers=None):
    defines = {"GPURT_IN": dtypes.resolve(a.dtype).in_kernels}
    kernel = rt.compile(tile_product.SOURCE, device=device, defines=defines, headers=headers)["product"]
    out, operands = rt.zeros((32, 32), "float32", device), [rt.asarray(each, device=device) for each in (a, b)]
    kernel.launch(1, 2 * rt.device(device).info.warp_size, out, *operands, len(b), shared=tile_product.SHARED_BYTES)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    return np.abs(out.numpy() - expected).max() / np.abs(expected).max()


def test_the_probe_knows_each_chip():
    described = {each["device"]: each for each in rt.probe().devices}
    for name, facts in CHIPS.items():
        chip = described[name]
        assert (chip["arch"], chip["warp_size"], chip["shared_bytes"], tuple(chip["fp8_types"])) == facts
        assert set(chip["ops"]["ragged_dot"].values()) == {"portable"}


@pytest.mark.parametrize("device", CHIPS)
def test_a_tile_product_in_every_type_that_the_chip_has(device):
    for name in ("bfloat16", "float16", *CHIPS[device][3]):
        assert product_error(device, normal((32, 208), name), normal((208, 32), name, 1)) < 1e-6


@pytest.mark.parametrize(
    ("device", "name"), [("hip:0", FNUZ[0]), ("hip:0", FNUZ[1]), ("hip:2", OCP[0]), ("hip:2", OCP[1])]
)
def test_every_finite_fp8_code_goes_through_the_matrix_core(device, name):
    codes = np.arange(256, dtype=np.uint8).view(name)
    a = np.resize(codes[np.isfinite(codes)], (32, 32))
    assert product_error(device, a, np.eye(32).astype(name)) == 0


@pytest.mark.parametrize(
    ("header", "right", "wrong"),
    [
        ("gpurt/vendor/hip_atoms.cuh", "lane_index() / 16 * 4 + i", "(lane_index() / 16 ^ 1) * 4 + i"),
        ("gpurt/vendor/hip_atoms.cuh", "% 16, mine = lane_index() / 16", "/ 4, mine = lane_index() % 4"),
        ("gpurt/tile/main_loop.cuh", "__syncthreads();  // this step's stage", "// this step's stage"),
    ],
    ids=["result lanes", "operand lanes", "barrier"],
)
def test_the_stand_in_catches_a_planted_fault(header, right, wrong):
    text, a, b = sources.read(header), normal((32, 208), BF16), normal((208, 32), BF16, 1)
    assert right in text
    assert product_error("hip:0", a, b, {header: text}) < 1e-6
    assert not product_error("hip:0", a, b, {header: text.replace(right, wrong)}) < 0.1


def test_dlpack_names_rocm_and_its_default_stream():
    array, asked = rt.zeros(4, "float32", "hip:1"), []

    class Producer:
        __dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, stream, **options):
            asked.append(stream)
            return array.__dlpack__(stream=stream, **options)

    assert (rt.asarray(Producer()).device, array.__dlpack_device__(), asked) == (array.device, (10, 1), [0])


def test_two_devices_keep_their_own_work_and_the_threads_current_device():
    api = rt.device("hip")._driver.api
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
        stream.device._driver.api.hipDeviceSynchronize()
    fill(array, 3, stream)
    assert array.numpy().tolist() == [3] * 4
