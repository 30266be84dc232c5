"""Every kernel's default variants, through the real hiprtc, and for gfx950 through a newer clang."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rocm_setup
import tile_product
from support import ROOT, finish, start_python
from variants import assert_fits, cases

import gpurt as rt
from gpurt.backends.protocol import Resources
from gpurt.jit import sources

MFMA = {"bf16": "v_mfma_f32_16x16x16_?bf16", "f16": "v_mfma_f32_16x16x16_?f16"}
FP8_MFMA = {"e4m3": "v_mfma_f32_16x16x32_fp8_fp8", "e5m2": "v_mfma_f32_16x16x32_bf8_bf8"}
WMMA = {
    "bf16": "v_wmma_f32_16x16x16_bf16",
    "f16": "v_wmma_f32_16x16x16_f16",
    "e4m3": "v_wmma_f32_16x16x16_fp8_fp8",
    "e5m2": "v_wmma_f32_16x16x16_bf8_bf8",
}


@pytest.fixture(autouse=True)
def real_rocm(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm_setup.REAL))


def output(*command, stdin):
    done = subprocess.run(command, input=stdin, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def disassemble(binary):
    objdump = shutil.which("llvm-objdump", path=f"{rocm_setup.REAL}/bin:{rocm_setup.REAL}/llvm/bin")
    if not objdump:
        pytest.skip("needs llvm-objdump in ROCM_PATH")
    return output(objdump, "--disassemble", "-", stdin=binary)


def assemble_for_gfx950(source, defines):
    pytest.importorskip("ziglang", reason="needs the clang in the ziglang package, which --full installs")
    options = (
        "-x hip --offload-arch=gfx950 --cuda-device-only --no-gpu-bundle-output -nogpulib -nogpuinc -std=c++17 -O3 -S"
    )
    files = [
        f"-I{ROOT}/kernels_src",
        f"-I{ROOT}/kernels_src/include",
        "-include",
        Path(__file__).with_name("bare_hip.h"),
    ]
    macros = [f"-D{name}={value}" for name, value in defines.items()]
    command = [sys.executable, "-m", "ziglang", "clang", *options.split(), *files, *macros, "-o", "-", "-"]
    return output(*command, stdin=source.encode())


def assert_uses_the_right_unit(arch, variant, assembly):
    dtype = dict(variant.defines).get("GPURT_IN", "")
    meant = (MFMA | FP8_MFMA if arch.startswith("gfx9") else WMMA).get(dtype[:4])
    assert re.search(meant, assembly) if meant else not re.search("v_mfma|v_wmma", assembly)
    assert "s_endpgm" in assembly
    assert not re.search(r"scratch_(load|store)|buffer_(load|store)", assembly)  # an array that fell out of registers


def more_wmma_cases():
    """The kernels with the fewest registers to spare, beyond each file's first on gfx1100."""
    on_rdna4 = [case for case in cases(["gfx1201"], None) if "GPURT_IN" in dict(case.values[1].defines)]
    on_rdna3, seen = [], {case.id for case in cases(["gfx1100"], None)}
    for case in cases(["gfx1100"], "gfx1100"):
        variant = case.values[1]
        is_tight = variant.path.startswith(("attention/", "ragged_dot/"))
        if is_tight and dict(variant.defines).get("GPURT_IN") == "bf16" and case.id not in seen:
            on_rdna3.append(case)
    return on_rdna3 + on_rdna4


@rocm_setup.needs_real
@pytest.mark.parametrize(("arch", "variant"), cases(["gfx90a", "gfx942", "gfx1100"], "gfx942") + more_wmma_cases())
def test_hiprtc_compiles_it(arch, variant):
    built = variant.build(arch)
    assert_fits(arch, variant, built.kernels[variant.kernel].resources)
    assert "warning" not in built.log
    assert_uses_the_right_unit(arch, variant, disassemble(built.binary))


@pytest.mark.parametrize(("arch", "variant"), cases(["gfx950"], None))
def test_clang_compiles_it(arch, variant):
    assembly = assemble_for_gfx950(sources.read(variant.path), dict(variant.defines))
    fields = ("vgpr_count", "vgpr_spill_count", "group_segment_fixed_size")
    assert_fits(arch, variant, Resources(*(int(re.search(rf"\.{name}: +(\d+)", assembly)[1]) for name in fields)))
    assert_uses_the_right_unit(arch, variant, assembly)


@rocm_setup.needs_real
@pytest.mark.parametrize("name", FP8_MFMA)
def test_gfx942_multiplies_fnuz_on_its_matrix_cores(name):
    module = rt.compile(tile_product.SOURCE, arch="gfx942:sramecc+:xnack-", defines={"GPURT_IN": f"{name}fnuz"})
    assert FP8_MFMA[name] in disassemble(module.binary)


@rocm_setup.needs_real
@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "name"), [("gfx1100", "f16"), ("gfx1201", "f16"), ("gfx1201", "e4m3fn"), ("gfx1201", "e5m2")]
)
def test_rdna_multiplies_its_other_types_on_wmma(arch, name):
    assert WMMA[name[:4]] in disassemble(rt.compile(tile_product.SOURCE, arch=arch, defines={"GPURT_IN": name}).binary)


@pytest.mark.full
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2"])
def test_gfx950_multiplies_ocp_fp8_on_its_matrix_cores(name):
    assert FP8_MFMA[name[:4]] in assemble_for_gfx950(tile_product.SOURCE, {"GPURT_IN": name})


@rocm_setup.needs_real
def test_a_users_kernel_compiles_without_a_gpu():
    source = """#include "size.h"
    template <class T> __global__ void k(T* x, long long n) {
      __shared__ T s[SIZE * N]; s[threadIdx.x] = *x; __syncthreads(); *x = s[n];
    }
    template __global__ void k<float>(float*, long long);"""
    kernel = rt.compile(source, arch="gfx942", defines={"N": 2}, headers={"size.h": "#define SIZE 50"})["k<float>"]
    assert (repr(kernel), kernel.resources.shared_bytes) == ("Kernel(k<float>(float32*, int64))", 400)
    with pytest.raises(rt.CompileError, match=r"kernel\.hip:2:.*missing"):
        rt.compile("\n__global__ void k() { missing(); }", arch="gfx942")


@rocm_setup.needs_real
def test_an_architecture_that_hiprtc_does_not_know_is_an_error_and_not_a_crash():
    with pytest.raises(rt.CompileError, match="gfx9ff"):
        rt.compile("__global__ void k() {}", arch="gfx9ff")


@rocm_setup.needs_real
@pytest.mark.skipif(not rocm_setup.USES_STAND_IN, reason="needs a machine without an AMD GPU")
def test_rocm_without_a_device_is_one_line_in_the_probe():
    out, _ = finish(start_python("-m", "gpurt", "probe", LD_LIBRARY_PATH=rocm_setup.REAL / "lib"))
    assert "\nhip: no GPU: ROCm sees no device" in out


def test_no_rocm_is_one_line_in_the_probe_and_a_clear_error_from_compile():
    if Path("/opt/rocm").exists():
        pytest.skip("needs a machine without ROCm")
    out, _ = finish(start_python("-m", "gpurt", "probe", ROCM_PATH=None))
    assert re.search(r"\nhip: no GPU: (there is no usable ROCm|hip-python 10 is not installed)", out)
    _, errors = finish(start_python("-m", "gpurt", "precompile", "--arch", "gfx942", ROCM_PATH=None), status=1)
    assert "needs hiprtc" in errors
