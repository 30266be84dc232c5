import ml_dtypes
import numpy as np
import pytest
from matmul_support import exact, scaled
from support import BF16, FP8, normal

import gpurt as rt

FN, FNUZ, E5M2, E5M2_FNUZ = FP8


def by_definition(x, dtype, block):
    """The codes and the scales, one block at a time."""
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    extents = [size if extent < 0 else extent for size, extent in zip(x.shape, block or [-1] * x.ndim, strict=True)]
    codes, scales = (
        np.empty(x.shape, dtype),
        np.empty([-(-s // e) for s, e in zip(x.shape, extents, strict=True)], "f4"),
    )
    for index in np.ndindex(scales.shape):
        where = tuple(slice(i * extent, (i + 1) * extent) for i, extent in zip(index, extents, strict=True))
        values = x[where].astype(np.float32)
        scales[index] = np.abs(values).max() / largest or 1
        codes[where] = np.clip(values / scales[index], -largest, largest)
    return codes, scales if block else scales.reshape(())


def assert_same_codes(got, expected):
    got = got.numpy()
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    np.testing.assert_array_equal(got.view(np.uint8)[~np.isnan(got)], expected.view(np.uint8)[~np.isnan(got)])


def check(device, x, dtype, block, view=lambda array: array):
    got = rt.quantize(view(rt.asarray(x, device=device)), dtype, block=block)
    codes, scales = by_definition(view(x), dtype, block)
    np.testing.assert_array_equal(got.scale.numpy(), scales, strict=True)
    assert_same_codes(got.data, codes)


def uneven(shape, dtype):
    x = normal(shape, np.float32) * np.exp(normal(shape[:1], np.float32, 1))[:, *[None] * (len(shape) - 1)]
    x[1] = 0
    return x.astype(dtype)


@pytest.mark.parametrize("block", [None, (1, -1), (-1, 1), (1, 128), (128, 128), (3, 50), (5, 24)], ids=str)
@pytest.mark.parametrize("shape", [(130, 264), (7, 131)], ids=str)
def test_blocks(device, shape, block):
    check(device, uneven(shape, BF16), FN, block)


@pytest.mark.parametrize(("source", "dtype"), [(np.float32, FNUZ), (np.float16, E5M2), (np.float64, E5M2_FNUZ)])
def test_types(device, source, dtype):
    for block in (None, (1, 128)):
        check(device, uneven((5, 256), source), dtype, block)


@pytest.mark.parametrize("dtype", FP8)
def test_blocks_of_every_magnitude_with_ties_and_signed_zeros(device, dtype):
    """Codes times a scale fall on ties, where a quotient that is one bit off shows."""
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    values = np.unique(np.nan_to_num(np.arange(256, dtype=np.uint8).view(dtype).astype("f4"), posinf=0, neginf=0))
    ties = rng.choice((values[1:] + values[:-1]) / 2, (240, 128))
    ties[:, :3] = info.max, 0.0, -0.0
    scales = rng.uniform(1, 2, (240, 1)) * 2.0 ** np.arange(-130, 110)[:, None]
    x = (ties * scales).astype(np.float32)
    check(device, x, dtype, (1, 128))
    codes, found = by_definition(x, dtype, (1, 128))
    assert_same_codes(
        rt.quantize(rt.asarray(x, device=device), dtype, scale=rt.asarray(found, device=device)).data, codes
    )


def test_views_and_more_axes(device):
    x = uneven((3, 136, 24), BF16)
    check(device, x, FN, (1, 1, 128), lambda array: array.mT)
    check(device, x, FN, (1, 128, 16), lambda array: array[::-1, 1:, ::2])
    check(device, x, FN, (2, -1, -1))


def test_real_sizes(gpu):
    if gpu.internal.is_small:
        pytest.skip("needs a real GPU")
    for block in (None, (1, -1), (-1, 1), (128, 128), (1, 128)):
        check(gpu, uneven((1100, 7168), BF16), FN, block)


@pytest.mark.parametrize("dtype", FP8)
def test_every_bfloat16_is_rounded_as_ml_dtypes_does_but_saturated(device, dtype):
    x, largest = np.arange(2**16, dtype=np.uint16).view(BF16), float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        expected = np.clip(x.astype(np.float32), -largest, largest).astype(dtype)
    assert_same_codes(rt.quantize(rt.asarray(x, device=device), dtype, scale=1).data, expected)


def test_large_values_saturate(device):
    x = rt.asarray([464, 465, 3e10], "float32", device)
    assert rt.quantize(x, FN, scale=1.0).dequantize().numpy().tolist() == [448] * 3


def test_a_given_scale_broadcasts_and_out_is_filled(device):
    x, scale = uneven((4, 32), BF16), np.float32([[0.5], [1], [0.01], [3]])
    out = scaled(device, (4, 32), FN, (1, -1))
    got = rt.quantize(rt.asarray(x, device=device), FN, block=(1, -1), scale=rt.asarray(scale, device=device), out=out)
    assert got.data.ptr == out.data.ptr
    np.testing.assert_array_equal(out.scale.numpy(), scale)
    assert_same_codes(out.data, np.clip(x.astype(np.float32) / scale, -448, 448).astype(FN))


def test_empty_arrays_and_nan(device):
    assert exact(rt.quantize(rt.zeros((0, 3), BF16, device), FN).scale) == 1
    assert exact(rt.quantize(rt.zeros((2, 0), BF16, device), FN, block=(1, 128)).scale).shape == (2, 0)
    x = np.ones((2, 32), BF16)
    x[0, 5] = np.nan
    values = exact(rt.quantize(rt.asarray(x, device=device), FN, block=(1, -1)))
    assert np.isnan(values[0]).all()
    np.testing.assert_allclose(values[1], 1, rtol=1e-6)


@pytest.mark.parametrize("block", [None, (1, 1, -1), (2, 128, 5)], ids=str)
def test_dequantize_and_transposes(device, block):
    tensor = scaled(device, (3, 130, 12), FN, block)
    expected = exact(tensor)
    for view, values in ((tensor, expected), (tensor.T, expected.T), (tensor.mT, expected.mT)):
        np.testing.assert_array_equal(view.dequantize().numpy(), values.astype(np.float32), strict=True)


def test_a_scale_with_fewer_axes_follows_its_transpose(device):
    tensor = rt.Scaled(rt.asarray(np.ones((2, 2)), FN, device), rt.asarray([1, 2], "float32", device))
    assert tensor.T.dequantize().numpy().tolist() == [[1, 1], [2, 2]]


def all_codes(device, dtype):
    return rt.Scaled(rt.asarray(np.arange(256, dtype=np.uint8).view(dtype), device=device), 3.0)


@pytest.mark.parametrize("dtype", FP8)
def test_every_code_dequantizes(device, dtype):
    tensor = all_codes(device, dtype)
    np.testing.assert_array_equal(exact(tensor.dequantize()), exact(tensor))
    assert np.isnan(exact(tensor)[0x80]) == dtype.endswith("fnuz")


def test_e4m3fn_to_fnuz_keeps_the_bytes_and_doubles_the_scale(device):
    tensor = all_codes(device, FN)
    moved, expected = tensor.to(FNUZ), np.arange(256)
    expected[[0x80, 0x7F, 0xFF]] = 0, 0x80, 0x80
    assert (moved.data.numpy().view(np.uint8).tolist(), exact(moved.scale)) == (expected.tolist(), 6)
    np.testing.assert_array_equal(exact(moved), exact(tensor))


def test_e5m2_to_fnuz_is_exact_where_finite(device):
    values = exact(tensor := all_codes(device, E5M2))
    np.testing.assert_array_equal(exact(tensor.to(E5M2_FNUZ)), np.where(np.isinf(values), np.nan, values))


@pytest.mark.parametrize(("source", "target"), [(FNUZ, FN), (E5M2_FNUZ, E5M2)])
def test_from_fnuz_only_the_smallest_values_round(device, source, target):
    tensor, limits = all_codes(device, source), ml_dtypes.finfo(target)
    before, after = exact(tensor) / 3, exact(tensor.to(target)) / 3
    assert np.flatnonzero(np.isnan(after)).tolist() == [0x80]
    allowed = np.where(np.abs(before) < float(limits.smallest_normal), float(limits.smallest_subnormal) / 2, 0)
    assert not (np.abs(after - before) > allowed).any()
