import re

import numpy as np
import pytest

import gpurt as rt


def test_an_error_carries_the_log_with_the_callers_line_numbers(device):
    with pytest.raises(rt.CompileError, match="missing_name") as caught:
        rt.compile("\n\n__global__ void broken() { missing_name(); }", device=device, defines={"A": 1, "B": 2})
    assert re.search(r"kernel\.(cpp:3|hip:3|cu\(3\))", caught.value.log)


def test_kernels_are_found_by_the_names_in_the_source(device):
    source = """
    #define PUT(name, value) __global__ void name(int* out) { *out = value; }
    PUT(plain, 1)
    namespace deep { PUT(nested, 2) }
    template <class T, int N> __global__ void sized(T* out) { *out = N; }
    template __global__ void sized<int, 3>(int*);
    #if 0
    PUT(absent, 4)
    #endif
    __device__ int helper() { return 0; }
    """
    module, out = rt.compile(source, device=device), rt.zeros(3, "int32", device)
    assert list(module) == ["deep::nested", "plain", "sized<int, 3>"]
    for i, name in enumerate(module):
        module[name].launch(1, 1, out[i:])
    assert out.numpy().tolist() == [2, 1, 3]
    with pytest.raises(KeyError, match="the module has deep::nested"):
        module["absent"]


def test_overloaded_kernels_are_refused():
    with pytest.raises(rt.CompileError, match="several kernels are named twin"):
        rt.compile("__global__ void twin(int) {} __global__ void twin(float) {}", device="cpu")


def test_defines_stay_text(device, tmp_path):
    text = f"$(touch {tmp_path}/hit); `id` 'x'"
    source = """extern "C" __global__ void spell(char* out) {
      for (int i = 0; TEXT[i]; ++i) out[i] = TEXT[i] * N * FLAG;
    }"""
    out = rt.zeros(len(text), "uint8", device)
    rt.compile(source, device=device, defines={"TEXT": f'"{text}"', "N": True, "FLAG": None})["spell"].launch(1, 1, out)
    assert out.numpy().tobytes().decode() == text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"source": b"bytes"}, TypeError, "text of a kernel"),
        ({"source": '#include "/tmp/changing.h"'}, ValueError, "headers="),
        ({"source": '#include "../changing.h"'}, ValueError, "headers="),
        ({"headers": {"../outside.h": ""}}, ValueError, "plain relative path"),
        ({"headers": {"/outside.h": ""}}, ValueError, "plain relative path"),
        ({"headers": ["a.h"]}, TypeError, "mapping"),
        ({"headers": {"a.h": None}}, TypeError, "source text"),
        ({"defines": {"A B": 1}}, ValueError, "macro name"),
        ({"defines": {"A": "1\n#error"}}, ValueError, "single line"),
        ({"defines": {"A": [1]}}, TypeError, "a string, a number"),
        ({"arch": "hopper"}, ValueError, "sm_90a"),
        ({"arch": "sm_80", "device": "cpu"}, ValueError, "only one"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        rt.compile(**{"source": "", "arch": "cpu", **options})


def test_compiling_for_an_architecture_needs_no_device():
    source = """extern "C" __global__ void k(float* x) {
      __shared__ float s[100]; s[threadIdx.x] = *x; __syncthreads(); *x = s[7];
    }"""
    for _ in range(2):  # the second comes from the cache
        module = rt.compile(source, arch="sm_80")
        assert module.binary.startswith(b"\x7fELF")
        assert (module["k"].resources.shared_bytes, module["k"].resources.spills) == (400, 0)
        assert module["k"].resources.registers > 0
    with pytest.raises(rt.UnsupportedError, match="device="):
        module["k"].launch(1, 1, np.zeros(1, np.float32))
    with pytest.raises(rt.CompileError, match="sm_11"):
        rt.compile(source, arch="sm_11")


def test_spills_are_reported():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) k(float* x, int n) {
      float v[64] = {};
      for (int j = 0; j < n; ++j) {
        _Pragma("unroll") for (int i = 0; i < 64; ++i) v[i] = v[i] * x[j] + v[(i + 1) % 64] + i;
      }
      _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = v[i];
    }"""
    assert rt.compile(source, arch="sm_80")["k"].resources.spills > 0
