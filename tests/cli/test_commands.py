import json
import time
from importlib import metadata

import pytest
from support import ROOT, chip, finish, start_python

import gpurt as rt
from gpurt.backends.cuda import loading
from gpurt.cli import main, worker
from gpurt.dispatch import registry, tuning_data
from gpurt.families import host
from gpurt.jit.cache import DiskCache
from gpurt.operands import rescaling
from gpurt.ops.ragged_dot import RAGGED_DOT
from gpurt.runtime.arrays import copy_kernels


@pytest.mark.parametrize("command", [("-m", "gpurt", "probe"), (str(ROOT / "scripts" / "probe.py"),)])
def test_probe_succeeds_without_a_gpu(command):
    out, errors = finish(start_python(*command, "--json", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES=""))
    report = json.loads(out)
    assert (report["default_device"], errors) == ("cpu", "")
    assert report["devices"][0]["ops"]["ragged_dot"]["bfloat16"] == "numpy"
    for library in report["libraries"]:
        assert (library["version"] and library["path"]) or (library["problem"] and library["install"])


def test_probe_describes_each_device(device, capsys):
    (described,) = [each for each in rt.probe().to_dict()["devices"] if each["device"] == str(device)]
    assert (described["arch"], described["memory_bytes"]) == (device.info.arch, device.info.memory_bytes)
    assert (described["ops"]["ragged_dot"]["bfloat16"] == "hopper") == (device.info.arch == "sm_90a")
    assert main(["probe"]) == 0
    assert device.info.name in capsys.readouterr().out


def test_probe_reports_bad_settings_instead_of_raising(monkeypatch):
    for name in ("GPURT_DEVICE", "GPURT_RAGGED_DOT", "GPURT_CACHE_MAX_MB"):
        monkeypatch.setenv(name, "wrong")
    assert sorted(problem.split()[0] for problem in rt.probe().problems) == [
        "GPURT_CACHE_MAX_MB",
        "GPURT_DEVICE",
        "GPURT_RAGGED_DOT",
    ]


def test_check_passes(device, capsys, pytestconfig):
    if device.internal.is_small and not pytestconfig.getoption("--full"):
        pytest.skip("runs with --full")
    assert main(["check", "--device", str(device)]) == 0
    out = capsys.readouterr().out
    assert "portable" in out
    assert "checks passed" in out


def test_check_fails_when_an_output_is_not_written(monkeypatch, capsys, request):
    idle = host.implementation("writes nothing", lambda problem, operands, out: lambda: None)
    monkeypatch.setitem(RAGGED_DOT.implementations, "numpy", idle)
    RAGGED_DOT.plan.cache_clear()
    request.addfinalizer(RAGGED_DOT.plan.cache_clear)
    assert main(["check", "--device", "cpu", "--op", "ragged_dot", "--op", "quantize"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert main(["check", "--device", "cpu", "--op", "ragged_dot", "--json"]) == 1
    results = json.loads(capsys.readouterr().out)["results"]
    assert {(each["impl"], each["error"]) for each in results if each["result"] == "failed"} == {("numpy", None)}
    assert {tuple(line.split()[:2]) for line in lines if "FAILED" in line} == {("ragged_dot", "numpy")}
    assert not any(line.split()[:2] == ["ragged_dot", "numpy"] and "FAILED" not in line for line in lines)


def test_precompile_fills_the_cache_and_clear_empties_it(cache_dir, capsys, monkeypatch):
    monkeypatch.setattr("gpurt.dispatch.registry.default_variants", lambda *_: copy_kernels.default_variants()[:2])
    for arguments, text in [
        (["precompile", "--arch", "sm_80", "--arch", "SM_90"], "4 kernels are in"),
        (["precompile", "--arch", "sm_90a"], " cache "),
        (["precompile", "--arch", "sm_80"], " cache "),
        (["cache", "info"], " 4 "),
        (["cache", "clear"], "removed 4 entries"),
    ]:
        assert main(arguments) == 0
        assert text in capsys.readouterr().out
    assert main(["precompile", "--arch", "sm_89"]) == 0
    monkeypatch.setattr(DiskCache, "store", lambda *arguments: None)
    assert main(["precompile", "--arch", "sm_80"]) == 1
    assert "did not keep them" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [["precompile", "--arch", "[big]"], ["check", "--device", "[big]"], ["check", "--op", "[big]"]]
)
def test_a_bad_value_is_one_line(arguments, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'[big]'" in line


def test_probe_fits_100_columns_and_says_each_thing_once():
    out, _ = finish(start_python("-m", "gpurt", "probe", ROCM_PATH=None))
    assert max(map(len, out.splitlines())) <= 100
    words = " ".join(out.split())
    assert words.count("install ROCm") <= 1
    assert words.count("install NVIDIA's driver") <= 1


def test_probe_shows_where_each_gpu_is_and_whom_it_reaches(stand_in, capsys):
    assert main(["probe"]) == 0
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 100
    index = chip("gfx950").index
    uuid = "-".join(f"{index:02}" * count for count in (4, 2, 2, 2, 6))
    peers = ", ".join(sorted(str(chip(arch)) for arch in ("gfx942", "gfx90a", "gfx908")))
    assert f"free of 16 GiB, bus 0001:a{index}:02.0, UUID {uuid} peer access: {peers}" in " ".join(out.split())
    assert out.count("peer access: none") == 2


def test_probe_lists_like_devices_together(monkeypatch, capsys):
    report = rt.probe()
    one = report.devices[-1] | {"ops": {"a": {"x": "fast", "y": "fast", "z": "slow"}, "b": {"x": "fast"}}}
    report.devices[:] = [one | {"device": f"gpu:{index}"} for index in range(8)]
    monkeypatch.setattr("gpurt.cli.probe.probe", lambda: report)
    main(["probe"])
    out = capsys.readouterr().out
    assert [out.count(text) for text in ("gpu:", "SMs", "fast (slow for z) runs a\n", "fast runs b\n")] == [8, 1, 1, 1]


@pytest.mark.parametrize(
    ("installed", "named"),
    [
        ({"torch": "2.9.1", "cuda-bindings": "12.9.4", "nvidia-cudnn-cu12": "9.10"}, []),
        ({"torch": "2.9.1", "cuda-bindings": "13.0.1"}, ["cuda12 extra"]),
        ({"torch": "2.11.0+cu130", "cuda-bindings": "12.9.4"}, ["gpurt's cuda extra"]),
        ({"nvidia-cudnn-cu12": "9.10", "nvidia-cudnn-cu13": "9.19"}, ["overwritten"]),
    ],
)
def test_probe_names_a_mix_of_cuda_12_and_13(monkeypatch, installed, named):
    monkeypatch.setattr("gpurt.backends.cuda.mixes._version", lambda name: installed.get(name, ""))
    monkeypatch.setattr(metadata, "requires", lambda name: ["nvidia-cudnn-cu12==9.10; platform_system == 'Linux'"])
    problems = rt.probe().problems
    assert len(problems) == len(named)
    assert all(text in problem for text, problem in zip(named, problems, strict=True))


def test_check_takes_ops_and_prints_json(capsys):
    assert main(["check", "--device", "cpu", "--op", "top_k", "--op", "Quantize", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["device"], report["passed"]) == ("cpu", True)
    assert {each["op"] for each in report["results"]} == {"top_k", "quantize"}
    assert all(each["error"] <= each["tolerance"] and each["ms"] > 0 for each in report["results"])


def test_an_exception_fails_one_implementation_and_keeps_the_report(monkeypatch, capsys, request):
    broken = host.implementation("divides by zero", lambda problem, operands, out: lambda: 1 / 0)
    top_k = registry.named("top_k")
    monkeypatch.setitem(top_k.implementations, "numpy", broken)
    top_k.plan.cache_clear()
    request.addfinalizer(top_k.plan.cache_clear)
    assert main(["check", "--device", "cpu", "--op", "top_k", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert {(each["impl"], each["result"], each["reason"], each["vendor_ms"]) for each in report["results"]} == {
        ("portable", "ok", None, None),
        ("numpy", "failed", "ZeroDivisionError: division by zero", None),
    }
    assert report["probe"].keys() == rt.probe().to_dict().keys()


@pytest.mark.full
def test_check_outlives_a_crash_and_gives_the_time_of_the_library_that_passed(stand_in, monkeypatch, capsys):
    call = worker.Worker.call

    def first_case_only(self, function, *args):
        result = call(self, function, *args)
        return result[:1] if isinstance(result, list) else result

    monkeypatch.setattr(worker.Worker, "call", first_case_only)
    monkeypatch.setenv("STAND_IN_INTERNAL_ERROR", "abort")
    assert main(["check", "--device", "hip", "--op", "matmul", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    results = {each["impl"]: each for each in report["results"]}
    assert [results[impl]["result"] for impl in ("blaslt", "blas", "portable")] == ["failed", "ok", "ok"]
    assert "signal 6 (Aborted): hipBLASLt gives up" in results["blaslt"]["reason"]
    assert {(each["vendor_impl"], each["vendor_ms"]) for each in results.values()} == {("blas", results["blas"]["ms"])}
    assert "hip:0" in [device["device"] for device in report["probe"]["devices"]]


def test_a_worker_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(worker, "_TIMEOUT_S", 0.01)
    with pytest.raises(worker.CallError, match="no answer"):
        worker.Worker().call(time.sleep, 60)


@pytest.mark.full
def test_precompile_builds_for_the_default_device(device, monkeypatch, capsys):
    monkeypatch.setenv("GPURT_DEVICE", str(device))
    assert main(["precompile", "--op", "top_k"]) == 0
    assert "kernels are in" in capsys.readouterr().out


def test_precompile_takes_ops_and_reports_progress_when_piped(cache_dir, capsys, monkeypatch):
    for module in (copy_kernels, rescaling, tuning_data):
        monkeypatch.setattr(module, "default_variants", list)
    assert main(["precompile", "--arch", "sm_80", "--op", "top_k"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == [f"{done + 1}/{len(lines)}" for done in range(len(lines))]
    assert {line.split()[3].partition("/")[0] for line in lines} == {"top_k", "checks"}
    assert main(["cache", "info", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["folder"], summary["entries"]) == (str(cache_dir), len(lines))


@pytest.mark.parametrize(
    ("torch", "driver", "extra"),
    [("2.9.1+cu128", 13000, "cuda12"), ("", 12040, "cuda12"), ("2.11.0+cu130", 13000, "cuda")],
)
def test_the_advice_for_a_missing_package_suits_pytorch_and_the_driver(monkeypatch, torch, driver, extra):
    monkeypatch.setattr("gpurt.backends.cuda.mixes._version", lambda name: torch * (name == "torch"))
    monkeypatch.setattr(metadata, "requires", lambda name: None)
    monkeypatch.setattr(loading, "driver_version", lambda: driver)
    with pytest.raises(rt.DeviceError, match=rf"\[{extra}\]"):
        loading.package("absent")
