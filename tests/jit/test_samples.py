"""Ten kernels in the styles of CuPy's and cuda.core's users give right results. test_toolkit.py compiles them all."""

import ml_dtypes
import numpy as np
import pytest
from samples import compiled
from support import BF16, ROOT, finish, normal, poisoned, start_python

import gpurt as rt


@pytest.fixture
def cuda(gpu):
    if gpu.backend != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    return gpu


def on(device, *arrays):
    return [rt.asarray(each.copy(), device=device) for each in arrays]


def test_histogram(device):
    data = np.random.default_rng(0).integers(0, 256, 5000, np.uint8)
    source, counts = on(device, data, np.zeros(256, np.uint32))
    compiled("histogram", device=device)["histogram"].launch(3, 128, source, counts, data.size)
    np.testing.assert_array_equal(counts.numpy(), np.bincount(data, minlength=256))


def test_transpose(device):
    values, out = normal((19, 37), np.float64), poisoned((37, 19), np.float64, device)
    compiled("transpose", device=device)["transpose<double, 8>"].launch(
        (5, 3), (8, 8), *on(device, values), out, 19, 37
    )
    np.testing.assert_array_equal(out.numpy(), values.T)


def test_axpy_half2(device):
    x, y = normal(200, np.float16), normal(200, np.float16, 1)
    arrays = on(device, x, y)
    compiled("axpy_half2", device=device)["axpy"].launch(2, 64, 2.5, *arrays, 100)
    np.testing.assert_array_equal(arrays[1].numpy(), (2.5 * x.astype(np.float64) + y).astype(np.float16))


def test_softmax_bf16(kernel_device):
    x, out = normal((3, 150), BF16), poisoned((3, 150), BF16, kernel_device)
    kernel = compiled("softmax_bf16", device=kernel_device)["softmax"]
    kernel.launch(3, kernel_device.info.warp_size, *on(kernel_device, x), out, 150)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out.numpy().astype(np.float64), weights / weights.sum(1, keepdims=True), rtol=2**-7)


def test_quantize_fp8(device):
    x, out = normal(100, np.float32), poisoned(100, ml_dtypes.float8_e4m3fn, device)
    compiled("quantize_fp8", device=device)["quantize"].launch(1, 128, *on(device, x), out, 256, 100)
    np.testing.assert_array_equal(out.numpy(), np.clip(256 * x, -448, 448).astype(out.dtype))


def test_filter_constant(device):
    x, out = np.round(8 * normal(100, np.float32)), poisoned(98, np.float32, device)
    module = compiled("filter_constant", device=device)
    module.symbol("taps").view(3, "float32").copy_from([1, -2, 4])
    module["filter"].launch(1, 128, *on(device, x), out, 100)
    expected = np.correlate(x, [1, -2, 4])
    np.testing.assert_array_equal(out.numpy(), np.maximum(expected, 0))
    assert module.symbol("clipped").view((), "int32").numpy() == (expected <= 0).sum()


def test_scan_cub(cuda):
    (values,) = on(cuda, data := np.random.default_rng(0).integers(-9, 9, (3, 128), np.int32))
    compiled("scan_cub", device=cuda)["scan"].launch(3, 128, values)
    np.testing.assert_array_equal(values.numpy(), data.cumsum(1))


def test_normalize_cooperative(cuda):
    blocks = cuda.info.multiprocessors
    values, total = on(cuda, data := np.abs(normal(blocks * 128, np.float32)), np.zeros(1, np.float32))
    compiled("normalize_cooperative", device=cuda)["normalize"].launch(blocks, 128, values, total, cooperative=True)
    np.testing.assert_allclose(values.numpy(), data / data.sum(dtype=np.float64), rtol=1e-5)


def test_square_libcudacxx(cuda):
    values, outside = on(cuda, data := normal(128, np.float64).view(np.complex128), np.zeros(1, np.int32))
    compiled("square_libcudacxx", device=cuda)["square<double>"].launch(1, 64, values, outside)
    np.testing.assert_allclose(values.numpy(), data**2, rtol=1e-13)
    assert outside.numpy() == (abs(data) > 1).sum()


def test_product_wmma(cuda):
    a, b, out = normal((16, 16), np.float16), normal((16, 16), np.float16, 1), poisoned((16, 16), np.float32, cuda)
    compiled("product_wmma", device=cuda)["product"].launch(1, 32, *on(cuda, a, b), out)
    np.testing.assert_allclose(out.numpy(), a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)


def test_the_reduction_example(device):
    out, _ = finish(start_python(str(ROOT / "examples" / "reduce.py"), GPURT_DEVICE=device))
    assert out.count("matches float64") == 3


def test_the_hopper_example_runs_or_says_why_not(device):
    has_tma = device.internal.driver.has_tensor_maps
    example = start_python(str(ROOT / "examples" / "hopper_cluster.py"), GPURT_DEVICE=device)
    assert ("is exact" if has_tma else "has no TMA") in "".join(finish(example, status=int(not has_tma)))
