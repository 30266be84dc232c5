"""Loaded binaries, and a module's variables."""

import ctypes
import gc
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rocm_setup
from support import chip, stall

import gpurt as rt
from gpurt.backends import binaries, cuda, elf, hip
from gpurt.backends.protocol import Program
from gpurt.runtime.kernels import modules

SOURCE = """
namespace tables { __constant__ int steps[4] = {1, 2, 3, 4}; }
__device__ long long total;
__global__ void add(int times) { total += times * tables::steps[threadIdx.x + 3]; }
extern "C" __global__ void scale(float* out, float by, short shift, double plus) { *out = *out * by + shift + plus; }
"""

PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry put(.param .u64 out, .param .f32 value) {
  .reg .b64 at;
  .reg .f32 number;
  ld.param.u64 at, [out];
  ld.param.f32 number, [value];
  st.f32 [at], number;
  ret;
}
"""


@pytest.fixture
def module(device):
    return rt.compile(SOURCE, device=device)


def bundle(*parts):
    names = [b"host-x86_64-unknown-linux-gnu-", *[b"hipv4-amdgcn-amd-amdhsa--gfx"] * len(parts)]
    header, offset = binaries.BUNDLE_MAGIC + struct.pack("<Q", len(names)), 4096
    for name, part in zip(names, (b"", *parts), strict=True):
        header += struct.pack("<3Q", offset, len(part), len(name)) + name
        offset += len(part)
    return header.ljust(4096, b"\0") + b"".join(parts)


def test_variables_are_read_and_written_in_place(module):
    steps, total = module.symbol("tables::steps").view(4, "int32"), module.symbol("total").view((), "int64")
    assert (steps.numpy().tolist(), total.numpy(), module.symbol("total").nbytes) == ([1, 2, 3, 4], 0, 8)
    steps[3:].copy_from(10)
    for _ in range(3):  # Later launches take the quick path.
        module["add"].launch(1, 1, 2)
    assert total.numpy() == 60


def test_launches_and_variables_are_ordered_across_streams(module, device):
    first, second = device.stream(), device.stream()
    module["add"].launch(1, 1, 0)
    stall(device, first)
    module["add"].launch(1, 1, 1, stream=first)  # before the host has asked for any variable
    total, seen = module.symbol("total").view((), "int64"), []
    for _ in range(2):
        seen.append(total.astype("int32", stream=second))
        stall(device, first)
        module["add"].launch(1, 1, 1, stream=first)
        module["add"].launch(1, 1, 1, stream=first)
    assert [each.numpy() for each in (*seen, total)] == [4, 12, 20]


def test_threads_that_race_to_load_a_module_share_its_variables(module, monkeypatch):
    both, real = threading.Barrier(2, timeout=30), modules.Code
    monkeypatch.setattr(modules, "Code", lambda *given: (both.wait(), real(*given))[1])
    with ThreadPoolExecutor() as pool:
        launched, total = pool.submit(module["add"].launch, 1, 1, 1), pool.submit(module.symbol, "total")
    launched.result()
    assert total.result().view((), "int64").numpy() == 4


def test_a_variable_keeps_its_module_loaded(device):
    steps = rt.compile(SOURCE, device=device).symbol("tables::steps")
    gc.collect()
    device.synchronize()
    assert steps.view(4, "int32").numpy().sum() == 10


@pytest.mark.parametrize("name", ["absent", "steps", "add", "scale", "", "a\0b"])
def test_only_variables_are_symbols(module, name):
    with pytest.raises(KeyError, match="no __device__ or __constant__ variable"):
        module.symbol(name)


def test_a_module_without_a_device_has_no_memory():
    with pytest.raises(rt.UnsupportedError, match="device="):
        rt.compile(SOURCE, arch="cpu").symbol("total")


def test_a_modules_binary_loads_with_its_types(module, device, tmp_path):
    (path := tmp_path / "kernels.bin").write_bytes(module.binary)
    for binary in (module.binary, bytearray(module.binary), path):
        loaded, out = rt.load(binary, device=device), rt.asarray(np.float32([3]), device=device)
        assert list(map(repr, loaded.values())) == list(map(repr, module.values()))
        loaded["scale"].launch(1, 1, out, 2, -1, 0.5)
        loaded["add"].launch(1, 1, 5)
        assert (out.numpy()[0], loaded.symbol("total").view((), "int64").numpy()) == (5.5, 20)


def test_in_a_foreign_binary_an_arguments_own_type_decides(gpu, monkeypatch):
    foreign = rt.compile(SOURCE, device=gpu).binary.replace(b"gpurt_signature_", b"other_signature_")
    kernel, out = rt.load(foreign, device=gpu)["scale"], rt.asarray(np.float32([3]), device=gpu)
    kernel.launch(1, 1, out, 2.0, -1, 0.5)
    kernel.launch(1, 1, out.ptr, np.float32(2), ctypes.c_short(1), np.float64(0.25))
    kernel.launch(1, 1, out, np.array([(1,)], [("by", "f4")]), True, np.array(-1.0))
    assert out.numpy()[0] == 12.25
    with monkeypatch.context() as patch:
        patch.setattr("gpurt.runtime.kernels.parameters.bind", lambda *_: pytest.fail("it took the slow path"))
        kernel.launch(1, 1, out, 2.0, -4, np.float64(0.5))
    assert out.numpy()[0] == 21
    for arguments, error, message in [
        ((out, np.float64(2), 1, 0.5), TypeError, "argument 1 is a parameter of 4 bytes, but got 8"),
        ((out, 2.0, 1), TypeError, "takes 4 arguments"),
        ((out, out, 1, 0.5), TypeError, "address takes 8"),
        ((out, 2.0, 2**16, 0.5), ValueError, "outside its range"),
        ((out, 2.0, 1.0, 0.5), TypeError, "argument 2"),
        ((np.zeros(1), 2.0, 1, 0.5), ValueError, "memory on cpu"),
    ]:
        with pytest.raises(error, match=message):
            kernel.launch(1, 1, *arguments)


def test_ptx(device):
    if device.backend != "cuda":
        with pytest.raises(ValueError, match="it is PTX, which only a cuda device can load"):
            rt.load(PTX, device=device)
        return
    out = rt.zeros(1, "float32", device)
    rt.load(PTX, device=device)["put"].launch(1, 1, out, 2.5)
    assert out.numpy()[0] == 2.5
    with pytest.raises(ValueError, match="cannot load"):
        rt.load(PTX[:-20], device=device)


def test_a_truncated_binary_is_refused_before_any_driver_reads_it(module, device):
    cubin = rt.compile(SOURCE, arch="sm_90a").binary
    for binary in (module.binary, cubin):
        for length in (10, 64, len(binary) // 2, len(binary) - 1):
            with pytest.raises(ValueError, match=f"truncated or damaged, at {length:,} bytes"):
                rt.load(binary[:length], device=device)
    assert cuda.image(cubin, "sm_90a") == cubin
    assert "total" in elf.symbols(cubin)


def test_another_devices_binary_is_refused(stand_in, tmp_path):
    built = {arch: rt.compile(SOURCE, arch=arch).binary for arch in ("cpu", "gfx942", "sm_80")}
    (path := tmp_path / "notes.txt").write_text("not code")
    for binary, device, message in [
        (built["sm_80"], chip("gfx942"), r"hip:\d \(gfx942\) cannot load it: it is a cubin"),
        (built["gfx942"], chip("gfx1100"), "compiled for gfx942"),
        (built["gfx942"], "cpu", "an AMD code object"),
        (built["cpu"], "hip", "a library for the host"),
        (built["cpu"], "cpu:1", "did not build it for this device"),
        (bundle(built["gfx942"])[:-1], "hip", "truncated"),
        (b"\x50\xed\x55\xba\1\0\x10\0" + struct.pack("<Q", 99), "cpu", "truncated"),
        (b"", "cpu", "not a cubin"),
        (path, "cpu", "notes.txt: it is not a cubin"),
    ]:
        with pytest.raises(ValueError, match=message):
            rt.load(binary, device=device)
    with pytest.raises(TypeError, match=r"bytes or a pathlib\.Path"):
        rt.load(str(path))


def test_a_bundle_gives_the_devices_own_code_object(stand_in):
    both = bundle(*(rt.compile(SOURCE, arch=arch).binary for arch in ("gfx1100", "gfx942")))
    assert [list(rt.load(both, device=chip(arch))) for arch in ("gfx942", "gfx1100")] == [["add", "scale"]] * 2
    with pytest.raises(ValueError, match="compiled for gfx1100, gfx942"):
        rt.load(both, device=chip("gfx950"))
    with pytest.raises(ValueError, match="2 builds for gfx942"):
        rt.load(bundle(*[rt.compile(SOURCE, arch="gfx942").binary] * 2), device=chip("gfx942"))


@rocm_setup.needs_real
def test_a_real_code_object_gives_its_parameters_sizes(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm_setup.REAL))
    source = 'extern "C" __global__ void k(float* x, short n, double3 v) { x[blockDim.x * n] = v.z; }'
    binary = hip.COMPILER.compile(Program(source, {}), "gfx942").binary
    assert hip.code_objects.entries(hip.image(binary, "gfx942"))["k"].sizes == (8, 2, 24)
