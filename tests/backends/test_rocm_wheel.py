"""gpurt beside a mock of PyTorch's ROCm wheel, which holds ROCm's libraries in torch/lib under unversioned names."""

import os
import shutil
from pathlib import Path

import pytest
import rocm_setup
from support import run_python

# The real package loads these as the dependencies of its own libraries.
TORCH = """
import ctypes, pathlib
class Tensor: pass
class cuda: is_initialized = lambda: False
for path in sorted(pathlib.Path(__file__).with_name("lib").iterdir()):
    ctypes.CDLL(str(path))
"""
USE = """
import os, sys, numpy as np, gpurt as rt
from gpurt.backends.loading import loaded_paths
from gpurt.backends.hip import loading
was_imported = "torch" in sys.modules
a = rt.asarray(np.ones((16, 16), np.float16), device="hip")
for impl in ("blaslt", "blas"):
    assert (rt.matmul(a, a, impl=impl).numpy() == 16).all()
assert ("torch" in sys.modules) == was_imported
import torch
loading.library("hiprtc")
names = "amdhip64", "hiprtc", "hipblas", "hipblaslt"
print(*{os.path.dirname(path) for name in names for path in loaded_paths(name)})
"""
UNSET = {"ROCM_PATH": None, "ROCM_HOME": None}


@pytest.fixture
def lib(tmp_path):
    (folder := tmp_path / "torch" / "lib").mkdir(parents=True)
    (folder.parent / "__init__.py").write_text(TORCH)
    return folder.resolve()


@pytest.fixture
def system(stand_in, lib):
    """Fill the wheel with copies of the stand-in, and return the original to play the system's ROCm."""
    folder = Path(os.environ["ROCM_PATH"], "lib").resolve()
    # The stand-in's BLAS names its runtime by path. The wheel's names it by file name, so the copy is patched to match.
    linked = bytes(folder / "libamdhip64.so")
    for path in folder.glob("*.so"):
        patched = path.read_bytes().replace(linked, b"$ORIGIN/libamdhip64.so".ljust(len(linked), b"\0"))
        (lib / path.name).write_bytes(patched)
    return folder


def beside(lib, code, **environment):
    return run_python(f"import sys; sys.path.insert(0, {str(lib.parents[1])!r})\n{code}", **{**UNSET, **environment})


@pytest.mark.parametrize(("first", "has_system"), [("torch", False), ("gpurt", False), ("gpurt", True)])
def test_either_order_of_import_uses_the_wheels_libraries(lib, system, first, has_system):
    assert beside(lib, f"import {first}{USE}", **({"LD_LIBRARY_PATH": system} if has_system else {})) == str(lib)


def test_a_loaded_runtime_outranks_rocm_path(lib, system):
    assert beside(lib, f"import torch{USE}", ROCM_PATH=system.parent) == str(lib)


def test_rocm_path_outranks_a_wheel_that_is_not_loaded_and_a_second_runtime_is_refused(lib, system):
    code = """
import gpurt as rt
from gpurt.backends.hip import loading
rt.device("hip")
import torch
print(loading.library_path("hiprtc"))
try:
    loading.check_one_runtime()
except rt.DeviceError as error:
    print(error)"""
    path, error = beside(lib, code, ROCM_PATH=system.parent).splitlines()
    assert Path(path).parent == system
    assert "unset ROCM_PATH" in error


def test_a_library_that_the_wheel_lacks_is_not_taken_from_the_system(lib, system):
    (lib / "libhipblaslt.so").unlink()
    code = "from gpurt.backends import hip; print(hip.library('hipBLASLt').problem)"
    assert "PyTorch's ROCm has no libhipblaslt.so" in beside(lib, code, LD_LIBRARY_PATH=system)


@rocm_setup.needs_real
def test_the_real_hiprtc_finds_the_wheels_renamed_comgr(lib):
    real = rocm_setup.REAL / "lib"
    shutil.copy(real / "libhiprtc.so", lib)
    (lib / "libamdhip64.so").touch()  # It marks the wheel as ROCm's, and compiling does not need it.
    (lib / "libamd_comgr.so").symlink_to(real / "libamd_comgr.so")
    for path in real.glob("libnuma.so*"):
        (lib / path.name).symlink_to(path)
    code = """
from gpurt.backends import hip
from gpurt.backends.protocol import Program
print(*hip.COMPILER.compile(Program('extern "C" __global__ void nothing() {}', {}), "gfx942").kernels)
print(hip.COMPILER.identity("gfx942"))"""
    kernels, identity = beside(lib, code).splitlines()
    assert kernels == "nothing"
    assert "libamd_comgr" in identity
