"""One source gives the same results on every device."""

import fractions
import re

import ml_dtypes
import numpy as np
import pytest
import rocm_setup
import samples
from support import FP8, ROOT, poisoned, run_python

import gpurt as rt

WORDS = {"float16": ("__half", "half"), "bfloat16": ("__nv_bfloat16", "bfloat16")}
LIMITS = {
    f"{prefix}_{name}": float(getattr(np.finfo(dtype), attribute))
    for prefix, dtype in (("FLT", "f4"), ("DBL", "f8"))
    for name, attribute in (("MAX", "max"), ("MIN", "tiny"), ("EPSILON", "eps"))
}
CONSTANTS = {"PI": np.pi, "E": np.e, "LOG2E": np.log2(np.e), "LN2": np.log(2), "LN10": np.log(10), "PI_2": np.pi / 2}
CONSTANTS |= {"PI_4": np.pi / 4, "1_PI": 1 / np.pi, "2_PI": 2 / np.pi, "2_SQRTPI": 2 / np.sqrt(np.pi)}
CONSTANTS |= {"SQRT2": np.sqrt(2), "SQRT1_2": np.sqrt(0.5)}

HALVES = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
extern "C" __global__ void compute(TYPE* out, const TYPE* in, const float* wide, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    TYPE a = in[i], b = in[count + i], c = in[2 * count + i];
    TYPE2 pair = __floats2WORD2_rn(wide[i], __WORD2float(b)), both = __WORD2WORD2(a);
    TYPE all[] = {a + b, __hsub(a, b), __hmul(a, b), __hfma(a, b, c), -a, __habs(a), __hmax(a, b), a < b ? a : b,
                  __float2WORD(wide[i]), __low2WORD(pair), __high2WORD(__hadd2(both, pair)), TYPE(i - 5000),
                  __ushort_as_WORD(__WORD_as_ushort(c)), TYPE(__WORD22float2(__hmul2(both, pair)).y)};
    for (int row = 0; row < 14; ++row) out[row * count + i] = all[row];
  }
}
"""

WARPS = """
extern "C" __global__ void warps(long long* out) {
  int t = threadIdx.x, lane = t % warpSize;
  out += 8 * t;
  out[0] = __shfl_sync(0xffffffff, (long long)t << 33, warpSize - 1) >> 33;
  out[1] = __shfl_up_sync(0xffffffff, double(t), 2);
  out[2] = __shfl_down_sync(0xffffffff, float(t), 1, 8);
  out[3] = __shfl_xor_sync(0xffffffff, t, warpSize / 2);
  __syncwarp();
  out[4] = __ballot_sync(0xffffffff, lane % 3 == 0);
  out[5] = __any_sync(0xffffffff, t == warpSize - 1);
  out[6] = __all_sync(0xffffffff, t != warpSize - 1);
  out[7] = warpSize;
}
"""

STANDARD = """
#include <assert.h>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <math.h>
#include <stdint.h>
static_assert(sizeof(std::int64_t) == 8 && sizeof(uintptr_t) == 8 && int8_t(-1) < 0 && uint16_t(-1) == UINT16_MAX);
static_assert(INT32_MIN == -INT_MAX - 1 && UINT64_C(1) << 63 == uint64_t(INT64_MAX) + 1 && SIZE_MAX == size_t(-1));
struct Two { char a; int b; };
static_assert(offsetof(Two, b) == 4 && LONG_MAX == INT64_MAX && static_cast<int*>(NULL) == nullptr);
extern "C" __global__ void constants(double* out, float x) {
  assert(x > 0);
  double all[] = {INFINITY, NAN, FLT_MAX, FLT_MIN, FLT_EPSILON, DBL_MAX, DBL_MIN, DBL_EPSILON, M_PI, M_E, M_LOG2E,
                  M_LN2, M_LN10, M_PI_2, M_PI_4, M_1_PI, M_2_PI, M_2_SQRTPI, M_SQRT2, M_SQRT1_2,
                  std::sqrt(int(x)), std::pow(2, std::abs(-x) / 2.0)};
  for (int i = 0; i < 22; ++i) out[i] = all[i];
}
"""

OWN_FLOATS = """
#include <gpurt/numbers.cuh>
using Type = gpurt::NAME;
extern "C" __global__ void convert(Type* rounded, Type* saturated, float* widened, const float* in) {
  int i = threadIdx.x;
  rounded[i] = gpurt::convert<Type>(in[i]), saturated[i] = Type::saturate(in[i]);
  widened[i] = gpurt::convert<float>(saturated[i]);
}
"""


def halves(dtype):
    name, word = WORDS[dtype]
    return HALVES.replace("TYPE2", f"{name}2").replace("TYPE", name).replace("WORD", word)


def nearest(exact, dtype):
    """A Fraction, rounded once."""
    info = ml_dtypes.finfo(dtype)
    step = fractions.Fraction(2) ** int(max(np.frexp(float(exact))[1] - 1, info.minexp) - info.nmant)
    return float(round(exact / step) * step)


@pytest.mark.parametrize("dtype", WORDS)
def test_half_arithmetic_rounds_once(device, dtype):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((3, 1000)) * 2.0 ** rng.integers(-6, 6, (3, 1000))).astype(dtype)
    values[:, 0] = 1.5, 1 + ml_dtypes.finfo(values.dtype).eps, -(2.0**-90 if dtype == "bfloat16" else 2.0**-24)  # a tie
    wide, out = rng.standard_normal(1000, np.float32), poisoned((14, 1000), dtype, device)
    kernel = rt.compile(halves(dtype), device=device, defines={"N": 1, "T": "float"})["compute"]
    kernel.launch(1, 64, out, rt.asarray(values, device=device), rt.asarray(wide, device=device), 1000)

    a, b, c = values.astype(np.float64)
    fused = [nearest(x * y + z, dtype) for x, y, z in np.vectorize(fractions.Fraction)([a, b, c]).T]
    expected = [a + b, a - b, a * b, fused, -a, abs(a), np.maximum(a, b), np.minimum(a, b), wide, wide, a + b]
    expected += [np.arange(1000) - 5000, c, a * b]
    np.testing.assert_array_equal(out.numpy().astype(np.float64), np.array(expected).astype(dtype).astype(np.float64))


def test_the_full_mask_means_the_whole_warp(kernel_device):
    out, size = rt.zeros((128, 8), "int64", kernel_device), kernel_device.info.warp_size
    rt.compile(WARPS, device=kernel_device)["warps"].launch(1, 128, out)
    t = np.arange(128)
    lane, ballot = t % size, np.uint64(sum(1 << at for at in range(0, size, 3))).astype(np.int64)
    expected = [t | size - 1, t - 2 * (lane >= 2), t + (t % 8 < 7), t ^ size // 2, ballot, t < size, t >= size, size]
    np.testing.assert_array_equal(out.numpy().T, np.broadcast_arrays(*expected))


def test_the_standard_headers(device):
    out = poisoned(22, np.float64, device)
    rt.compile(STANDARD, device=device)["constants"].launch(1, 1, out, 4)
    np.testing.assert_array_equal(out.numpy()[:8], [np.inf, np.nan, *LIMITS.values()])
    np.testing.assert_allclose(out.numpy()[8:], [*CONSTANTS.values(), 2, 4], rtol=3e-16)


def assertions():
    """What the run-time compilers can check of gpurt's own constants, with no GPU."""
    exact = [f"{name} == {value.hex()}" for name, value in LIMITS.items()]
    close = [f"M_{name} - {at} < 5e-16 && {at} - M_{name} < 5e-16" for name, at in CONSTANTS.items()]
    return "".join(f"static_assert({each});\n" for each in exact + close)


@pytest.mark.parametrize(
    "arch", ["sm_80", *(pytest.param(at, marks=rocm_setup.needs_real) for at in ("gfx942", "gfx1100"))]
)
def test_the_real_compilers_take_the_dialect(arch, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm_setup.REAL))
    source = halves("float16") + halves("bfloat16").replace("compute", "other") + WARPS + STANDARD + assertions()
    module = rt.compile(source + OWN_FLOATS, arch=arch, defines={"NAME": "e4m3fnuz", "N": 1, "T": "float"})
    assert "warning" not in module.log
    firsts = [re.search(r"\((\w+)", repr(module[name])[7:])[1] for name in ("compute", "other", "convert")]
    assert firsts == ["float16", "bfloat16", "float8_e4m3fnuz"]


@rocm_setup.needs_real
def test_hiprtc_compiles_the_portable_samples_and_the_reduction(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm_setup.REAL))
    modules = [samples.compiled(name, arch="gfx942") for name in samples.PORTABLE]
    modules.append(rt.compile(ROOT / "examples" / "reduce.cu", arch="gfx942", names=["sum<half, 64>"]))
    assert [(len(module), module.log) for module in modules] == [(1, "")] * 7


@rocm_setup.needs_real
def test_a_source_may_still_define_what_amd_lacked(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm_setup.REAL))
    source = """
    template <class T> __device__ T __shfl_xor_sync(unsigned, T x, int lane) { return __shfl_xor(x, lane); }
    __device__ unsigned long long __ballot_sync(unsigned long long, bool vote) { return __ballot(vote); }
    __device__ void __trap() { __builtin_trap(); }
    __device__ void assert(bool) {}
    #define __syncwarp()
    __global__ void k(int* x) { __syncwarp(); *x = __shfl_xor_sync(~0u, *x, 1) + __ballot_sync(~0u, *x); }
    """
    assert list(rt.compile(source, arch="gfx942")) == ["k"]


@pytest.mark.parametrize("dtype", FP8)
def test_gpurts_own_fp8_types(device, dtype):
    values = np.float32([0, -0.0, 0.3, -1.7, 1e-3, 230, 1e9, -np.inf])
    outs = [rt.zeros(8, each, device) for each in (dtype, dtype, "float32")]
    kernel = rt.compile(OWN_FLOATS, device=device, defines={"NAME": dtype.removeprefix("float8_")})["convert"]
    kernel.launch(1, 8, *outs, rt.asarray(values, device=device))
    top = float(ml_dtypes.finfo(dtype).max)
    for out, expected in zip(outs, [values, *[np.clip(values, -top, top)] * 2], strict=True):
        np.testing.assert_array_equal(out.numpy().astype(np.float32), expected.astype(dtype).astype(np.float32))


def test_a_failed_assert_is_an_error_unless_ndebug_is_defined(device):
    code = """
        import gpurt as rt
        source = "__global__ void k(int x) { assert(x > 0); }"
        for options in (["-DNDEBUG"], []):
            try:
                rt.compile(source, options=options)["k"].launch(1, 1, 0)
                rt.device().synchronize()
                print("passed")
            except rt.DeviceError as error:
                print("raised", error)
    """
    first, *_, last = run_python(code, GPURT_DEVICE=device).splitlines()  # It leaves a GPU unusable.
    assert (first, last.split()[0]) == ("passed", "raised")
    assert device.backend != "cpu" or "kernel.cpp:1: assert(x > 0) failed" in last
