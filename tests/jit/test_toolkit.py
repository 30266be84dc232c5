"""The CUDA toolkit's headers, through the real NVRTC."""

import re

import pytest
import samples
from support import ROOT

import gpurt as rt
from gpurt.backends.cuda import toolkit


@pytest.fixture
def folders(monkeypatch):
    """Takes the folders that are to stand for the toolkit's."""

    def use(*given):
        monkeypatch.setattr(toolkit, "folders", lambda: tuple(map(str, given)))
        toolkit.version.cache_clear()

    yield use
    toolkit.version.cache_clear()


@pytest.mark.parametrize("name", samples.ALL)
@pytest.mark.full
def test_a_sample_compiles_without_warnings(name):
    module = samples.compiled(name, arch="sm_90a")
    assert len(module) == 1
    assert not re.findall(r"^[^/\s].*: warning.*", module.log, re.MULTILINE)  # CUB 2.8 warns of its own lines.


@pytest.mark.full
def test_the_examples_compile():
    hopper = rt.compile(ROOT / "examples" / "hopper_cluster.cu", arch="sm_90a", defines={"TILE": 32})["transpose"]
    assert repr(hopper) == "Kernel(transpose(struct of 128 bytes, float32*, int32, int32))"
    kernel = rt.compile(ROOT / "examples" / "reduce.cu", arch="sm_75", names=["sum<half, 64>"])["sum<half, 64>"]
    assert repr(kernel) == "Kernel(sum<__half, 64>(float32*, const float16*, int64))"


def test_launches_learn_each_of_nvidias_small_floats():
    source = """#include <cuda_fp8.h>
    __global__ void k(half2*, const nv_bfloat16*, nv_bfloat162*, __nv_fp8x4_e4m3*,
                      __nv_fp8_e5m2, __nv_fp8_e8m0*, half2) {}"""
    expected = "float16*, const bfloat16*, bfloat16*, float8_e4m3fn*, float8_e5m2, float8_e8m0fnu*, struct of 4 bytes"
    assert repr(rt.compile(source, arch="sm_90a")["k"]) == f"Kernel(k({expected}))"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.full
def test_the_standard_headers_agree_with_libcudacxx(order):
    names = ["cstdint", "cmath", "cfloat", "climits", "cuda/std/cstdint", "cuda/std/cfloat", "limits"][::order]
    source = "".join(f"#include <{name}>\n" for name in names)
    source += "static_assert(INT64_MAX == std::numeric_limits<std::int64_t>::max() && UINT64_C(1) << 63);"
    source += "static_assert(FLT_MAX == std::numeric_limits<float>::max() && DBL_MIN > 0);"
    assert "warning" not in rt.compile(source, arch="sm_80").log


@pytest.mark.parametrize(
    ("header", "package"),
    [
        ("cuda_fp16.h", "runtime"),
        ("cooperative_groups.h", "runtime"),
        ("cub/cub.cuh", "cccl"),
        ("type_traits", "cccl"),
        ("crt/mma.h", "(crt|nvcc)"),
    ],
)
def test_a_missing_header_names_its_package(folders, header, package):
    folders()
    with pytest.raises(rt.CompileError, match=f"pip install nvidia-cuda-{package}"):
        rt.compile(f"#include <{header}>", arch="sm_80")


def test_a_missing_header_of_ones_own_names_no_package():
    with pytest.raises(rt.CompileError, match=r"mine\.h") as caught:
        rt.compile('#include "mine.h"', arch="sm_80")
    assert "pip install" not in str(caught.value)


def test_the_key_has_the_toolkits_version_and_not_its_place(folders, tmp_path, cache_dir):
    hits = []
    for folder, version in (("a", 13000), ("b", 13000), ("b", 13010)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION {version}\n")
        folders(tmp_path / folder)
        hits += [rt.compile(source, arch="sm_80").from_cache for source in ("#include <cuda_runtime_api.h>", "")]
    assert hits == [False, False, True, True, False, True]


@pytest.mark.parametrize("directive", ['#include "stray.h"', '/**/ #include "stray.h"', "#include STRAY"])
@pytest.mark.parametrize("before", ["", "#include <math_constants.h>\n"])
def test_the_working_folder_is_never_searched(tmp_path, monkeypatch, directive, before):
    (tmp_path / "stray.h").write_text("")
    monkeypatch.chdir(tmp_path)
    for source, headers in ((directive, {}), ("#include <inner.h>", {"inner.h": directive})):
        with pytest.raises(rt.CompileError, match=re.escape('open source file "stray.h"')):
            rt.compile(before + source, arch="sm_80", defines={"STRAY": '"stray.h"'}, headers=headers)


def test_a_macros_include_leaves_the_toolkits_own_search_working():
    source = "#include <mma.h>\n#include MINE\n__global__ void k(nvcuda::wmma::row_major*, Mine) {}"
    assert list(rt.compile(source, arch="sm_80", defines={"MINE": '"m.h"'}, headers={"m.h": "struct Mine {};"})) == [
        "k"
    ]


def test_a_source_may_declare_what_nvrtc_lacks():
    source = "#define kind 3\n#define float16 2\nconstexpr float INFINITY = 1e30f;\n#include <cuda_fp16.h>"
    assert "warning" not in rt.compile(source + "\nstatic_assert(INFINITY < 1e31f);", arch="sm_80").log


def test_sm_90_and_sm_90a_share_an_entry(cache_dir):
    assert [rt.compile("__global__ void k() {}", arch=arch).from_cache for arch in ("sm_90", "sm_90a")] == [False, True]


def test_fast_math_reaches_the_compiler():
    source = "__global__ void k(float* x) { *x = sinf(*x) / x[1]; }"
    exact, fast = (rt.compile(source, arch="sm_80", options=each).binary for each in ([], ["-use_fast_math"]))
    assert len(fast) < len(exact)
