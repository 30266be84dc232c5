"""Choosing a library, falling back from it, and sharing it among streams and graphs."""

import ctypes
import threading
from pathlib import Path

import pytest
from matmul_support import assert_close, exact, fp8_sum_error, scaled, sum_error
from support import BF16, chip, normal, run_python, stall

import gpurt as rt
from gpurt.backends.hip import loading

SETUP = """
import numpy as np, gpurt as rt
from matmul_support import *
from support import chip
def ones(dtype, device="hip"): return rt.asarray(np.ones((16, 16)), dtype, device)
def run(a, **options):
    plan = rt.plan(rt.matmul, a, a.T, **options)
    result = plan(a, a.T)
    print(plan.impl, exact(result).min().real, exact(result).max().real, plan.explain())
"""


def pair(device, k=96, seed=0):
    return [rt.asarray(normal(shape, BF16, seed + i), device=device) for i, shape in enumerate([(24, k), (k, 40)])]


def test_either_vendors_spelling_chooses_a_library(library, monkeypatch):
    device, impl = library
    a, b = pair(device)
    assert (rt.preferred_blas_library(), rt.plan(rt.matmul, a, b).impl) == ("blaslt", "blaslt")
    try:
        for vendor in ("cu", "hip", ""):
            assert rt.preferred_blas_library(f" {vendor}{impl}".upper()) == impl == rt.plan(rt.matmul, a, b).impl
    finally:
        assert rt.preferred_blas_library("default") == "blaslt"
    monkeypatch.setenv("GPURT_MATMUL", f"hip{impl}")
    assert rt.preferred_blas_library() == impl == rt.plan(rt.matmul, a, b).impl
    with pytest.raises(ValueError, match=r"use one of .*cublaslt"):
        rt.preferred_blas_library("mkl")


def test_each_stream_has_its_own_handle(library):
    device, impl = library
    first, second, get = device.stream(), device.stream(), getattr(device, impl)
    assert get(first) is get(first)
    assert len({get(), get(first), get(second)}) == 3
    assert get(first).handle != get(second).handle or (device.backend, impl) == ("cuda", "blaslt")  # which shares one
    assert isinstance(get().lib, ctypes.CDLL)
    assert impl in get().path.lower()
    assert get().version


def test_the_cpu_has_no_handles():
    with pytest.raises(rt.UnsupportedError, match="blaslt needs a GPU"):
        rt.device("cpu").blaslt()


def test_two_streams_at_once(library):
    device, impl = library
    k = 96 if device.internal.is_small else 1 << 17  # long enough to be split, which uses the workspace
    results = {}

    def work(seed):
        with device.stream() as stream:
            a, b = pair(device, k, seed)
            stall(device, stream)
            results[seed] = a, b, [rt.matmul(a, b, impl=impl) for _ in range(8)]

    stall(device, None)
    threads = [threading.Thread(target=work, args=[seed]) for seed in (0, 2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results) == 2
    for a, b, products in results.values():
        expected = exact(a) @ exact(b)
        for product in products:
            assert_close(product, expected, sum_error(k))


def test_a_graph_owns_its_workspace_and_scratch(engine):
    device, impl = engine
    (a, b), stream = pair(device), device.stream()
    weights = scaled(device, (24, 40), "float8_e4m3fnuz", None)
    with stream.capture() as graph:
        hidden = rt.matmul(a, b, impl=impl)
        out = rt.matmul(hidden, weights.T, impl=impl)
    stream.close()
    a.copy_from(normal(a.shape, BF16, 5))
    graph.launch(device.stream())
    assert_close(hidden, exact(a) @ exact(b), sum_error(96))
    assert_close(out, exact(hidden) @ exact(weights).T, 10 * sum_error(40))


def test_the_first_call_of_a_process_can_be_captured(library):
    code = f"""{SETUP}
a = ones("bfloat16", "{library[0]}")
with a.device.stream().capture() as graph:
    out = rt.matmul(a, a, impl="{library[1]}")
graph.launch()
print(exact(out).min())"""
    assert run_python(code) == "16.0"


def test_pytorch_can_capture_it(torch, torch_gpu):
    a, b = torch.randn(2, 64, 64, device=torch_gpu, dtype=torch.bfloat16)
    rt.matmul(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = torch.from_dlpack(rt.matmul(a, b, activation="relu"))
    a.neg_()
    graph.replay()
    torch.testing.assert_close(out, (a.double() @ b.double()).relu().bfloat16())


@pytest.mark.usefixtures("stand_in")
class TestOnAmd:
    @pytest.mark.parametrize("library", ["blas", "blaslt"])
    def test_a_graph_does_not_borrow_the_memory_in_its_streams_handle(self, library):
        get, stream = getattr(rt.device("hip"), library), rt.device("hip").stream()
        with stream.capture() as graph:
            captured = get(stream)
            assert get(stream) is captured
        assert get(stream) is not captured
        graph.close()

    @pytest.mark.parametrize(
        ("call", "environment", "reason"),
        [
            ("ones('float16', chip('gfx908'))", {}, "blaslt cannot run on gfx908"),
            ("ones('float64')", {}, "blaslt cannot take float64"),
            ("ones('complex64')", {}, "blaslt cannot take complex64"),
            ("ones('float16')", {"STAND_IN_NO_ALGORITHM": 1}, "blaslt has no algorithm"),
            ("ones('float16')", {"STAND_IN_INTERNAL_ERROR": "heuristic"}, "blaslt has no algorithm"),
            ("ones('float16', chip('gfx1100'))", {"STAND_IN_ROCM": "6.0"}, "blaslt cannot run on gfx1100"),
        ],
    )
    @pytest.mark.full
    def test_hipblas_runs_where_hipblaslt_cannot(self, call, environment, reason):
        printed = run_python(f"{SETUP}run({call})", GPURT_MATMUL="hipblaslt", **environment)
        assert printed.startswith("blas 16.0 16.0")
        assert reason in printed

    def test_an_internal_error_from_the_product_itself_is_raised(self, monkeypatch):
        a = rt.zeros((16, 16), "float16", "hip")
        monkeypatch.setenv("STAND_IN_INTERNAL_ERROR", "matmul")
        with pytest.raises(rt.DeviceError, match="hipblasLtMatmul failed with STATUS_INTERNAL_ERROR"):
            rt.matmul(a, a, impl="blaslt")

    @pytest.mark.parametrize(("missing", "impl"), [("libhipblaslt", "blas"), ("libhipblas", "portable")])
    def test_a_missing_library_leaves_the_next_to_serve(self, missing, impl, tmp_path):
        (tmp_path / "lib").mkdir()
        for path in Path(loading.library_path("amdhip64")).parent.iterdir():
            if not path.name.startswith(missing):
                (tmp_path / "lib" / path.name).symlink_to(path)
        printed = run_python(f"{SETUP}run(ones('float8_e4m3fn'))", ROCM_PATH=tmp_path)
        assert printed.startswith(f"{impl} 16.0 16.0")
        assert "blaslt needs hipBLASLt" in printed

    @pytest.mark.parametrize("out_dtype", ["bfloat16", "float8_e4m3fnuz"])
    def test_rocm_6_0_writes_narrow_results_through_float32(self, out_dtype):
        call = f"run(ones('float8_e4m3fnuz', chip('gfx942')), out_dtype='{out_dtype}')"
        printed = run_python(SETUP + call, STAND_IN_ROCM="6.0")
        impl, low, high, explained = printed.split(maxsplit=3)
        assert (impl, float(low), float(high)) == ("blaslt", pytest.approx(16), pytest.approx(16))
        assert "in float8_e4m3fnuz" in explained

    @pytest.mark.parametrize(
        ("arch", "engine_type"), [("gfx942", "float8_e4m3fnuz"), ("gfx950", "float8_e4m3fn"), ("gfx90a", "bfloat16")]
    )
    def test_one_checkpoint_runs_on_every_chip(self, arch, engine_type):
        a, b = (scaled(chip(arch), (16, 64), "float8_e4m3fn", None, seed) for seed in (0, 1))
        assert f"in {engine_type}" in rt.plan(rt.matmul, a, b.T).explain()
        assert_close(rt.matmul(a, b.T), exact(a) @ exact(b).T, fp8_sum_error(a.device, 64))
