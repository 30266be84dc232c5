"""Float64 references for quantized values and for matmul, which share nothing with gpurt's."""

import ml_dtypes
import numpy as np

import gpurt as rt


def exact(operand):
    """The values of an Array, a Scaled or a NumPy array."""
    if not isinstance(operand, rt.Scaled):
        values = np.asarray(operand)
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    if operand.dtype == ml_dtypes.float4_e2m1fn:
        return _mxfp4_values(operand)
    scale = exact(operand.scale)
    for axis, extent in enumerate(operand.block or ()):
        scale = scale.repeat(extent, axis).take(range(operand.shape[axis]), axis)
    return exact(operand.data) * scale


def _mxfp4_values(operand):
    assert operand.data.dtype == np.uint8, "take the reference before prepacking"
    axis = operand.block.index(32)
    packed, scales = (np.moveaxis(np.asarray(each).view(np.uint8), axis, -1) for each in (operand.data, operand.scale))
    codes = np.stack([packed % 16, packed // 16], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])
    exponent, half = codes // 2 % 4, codes % 2 / 2
    magnitudes = np.where(exponent, (1 + half) * 2.0 ** (exponent - 1.0), half)
    factors = np.where(scales == 255, np.nan, 2.0 ** (scales - 127.0)).repeat(32, -1)
    return np.moveaxis(np.where(codes < 8, magnitudes, -magnitudes) * factors, -1, axis)


def mxfp4(device, shape, seed=0, scales=(123, 127)):
    """Random codes as a checkpoint stores them, [..., n, k], with scales in that range."""
    rng, grid = np.random.default_rng(seed), (*shape[:-1], shape[-1] // 32)
    parts = rng.integers(0, 256, (*grid, 16), np.uint8), rng.integers(*scales, grid, np.uint8)
    return rt.Scaled.mxfp4(*(rt.asarray(each, device=device) for each in parts))


def scaled(device, shape, dtype, block, seed=0):
    """Random codes, with scales that differ enough for a misplaced one to show. ``block`` may hold -1."""
    rng = np.random.default_rng(seed)
    data = rng.standard_normal(shape, np.float32).astype(dtype)
    grid = [1 if extent < 0 else -(-size // extent) for size, extent in zip(shape, block, strict=True)] if block else ()
    scale = np.asarray(rng.uniform(0.25, 2, grid), np.float32)
    return rt.Scaled(rt.asarray(data, device=device), rt.asarray(scale, device=device), block)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def assert_close(got, expected, slack):
    """Element by element: one rounding to the result's type, plus ``slack``."""
    assert got.shape == expected.shape
    rounding = float(ml_dtypes.finfo(got.dtype).eps) / 2
    np.testing.assert_allclose(exact(got), expected, rtol=1.01 * rounding, atol=slack, equal_nan=False)


def sum_error(k, dtype="float32"):
    """What summing ``k`` unit terms may cost."""
    return (k + 8) * (1e-15 if np.dtype(dtype).name in ("float64", "complex128") else 4e-7)


def fp8_sum_error(device, k):
    """Hopper's fp8 units keep about 14 bits between promotions, and absorbed scales keep 16."""
    return np.sqrt(k) * (4e-3 if device.backend == "cuda" else 2e-4)
