import json

import pytest
from support import ROOT, finish, start_python

import gpurt as rt
from gpurt.cli import main
from gpurt.families import host
from gpurt.jit.cache import DiskCache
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
    if device.backend != "cpu" and device.internal.is_small and not pytestconfig.getoption("--full"):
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
    assert main(["check", "--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert {tuple(line.split()[:2]) for line in lines if "FAILED" in line} == {("ragged_dot", "numpy")}
    assert not any(line.split()[:2] == ["ragged_dot", "numpy"] and "FAILED" not in line for line in lines)


def test_precompile_fills_the_cache_and_clear_empties_it(cache_dir, capsys, monkeypatch):
    monkeypatch.setattr("gpurt.cli.cache.default_variants", lambda target: copy_kernels.default_variants()[:2])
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


@pytest.mark.parametrize("arguments", [["precompile", "--arch", "[big]"], ["check", "--device", "[big]"]])
def test_a_bad_value_is_one_line(arguments, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'[big]'" in line
