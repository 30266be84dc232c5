"""Short forms of scripts/stress.py, and proof that it notices what it looks for."""

import importlib
import math

import fake_cudnn
import pytest
from support import ROOT

import gpurt as rt
from gpurt import catalog
from gpurt.dispatch import registry
from gpurt.operands import mxfp4
from gpurt.runtime.core import ordering

MATMULS = ["--ops", "matmul", "--shapes", "6"]


@pytest.fixture
def stress(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda device, *options: importlib.import_module("stress").main(["--device", str(device), *options])


@pytest.fixture
def kinds(stress, device, request):
    """Without a real GPU all the kinds of call take minutes, so they need --full."""
    if device.internal.is_small and not request.config.getoption("--full"):
        return ["matmul", "ragged_dot", "moe", "top_k"]
    return list(importlib.import_module("stressing.families").FAMILIES)


def test_threads_get_right_results(stress, device, kinds):
    calls = 160 if device.internal.is_small else 4000
    assert stress(device, "--seed", "1", "--calls", str(calls), "--shapes", "1", "--ops", *kinds) == 0


def test_memory_is_flat(stress, device, kinds, monkeypatch):
    if not device.internal.is_small:  # it counts the other workers' memory too
        monkeypatch.setitem(importlib.import_module("stressing.memory")._SLACK, "driver used", math.inf)
    rounds = 5 if device.internal.is_small else 40
    assert stress(device, "--memory", "--calls", str(rounds * len(kinds)), "--shapes", "1", "--ops", *kinds) == 0


def test_every_op_is_called_and_matches_its_reference(stress, monkeypatch):
    called = set()

    def noting(op):
        call = op.call
        return lambda *arguments: called.add(op.name) or call(*arguments)

    for op in registry.all_ops():
        monkeypatch.setattr(op, "call", noting(op))
    assert stress("cpu", "--shapes", "1", "--calls", "1", "--stall", "0") == 0
    assert called == set(catalog.OPS)


def test_the_kinds_that_only_nvidia_has_are_right(stress, request, monkeypatch, capsys):
    fake_cudnn.install(request)
    monkeypatch.setattr(mxfp4, "PREPACKING_ARCH", "cpu")
    chosen = "--ops", "*_cudnn", "*_prepacked", "--skip", "*attention*"
    assert stress("cpu", *chosen, "--shapes", "1", "--calls", "16") == 0
    assert "skipped" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "report"),
    [(lambda a, b, bias: a, "result 0 of matmul at size 1 is wrong"), (lambda a, b, bias: 1 / 0, "ZeroDivisionError")],
)
def test_a_broken_kind_fails_the_run_and_the_others_go_on(stress, monkeypatch, capsys, fault, report):
    monkeypatch.setattr(rt, "matmul", fault)
    assert stress("cpu", "--ops", "matmul", "top_k", "--shapes", "1", "--calls", "16") == 1
    printed = capsys.readouterr().out
    assert report in printed
    assert "8 threads made" in printed
    assert "FAILED: 1 problem" in printed


@pytest.mark.full
@pytest.mark.usefixtures("stand_in")
def test_a_missing_wait_is_noticed(stress, monkeypatch, capsys):
    monkeypatch.setattr(ordering.Usage, "read_on", lambda usage, stream: usage.readers.add(stream))
    assert stress("hip", *MATMULS, "--calls", "400") == 1
    assert "is wrong" in capsys.readouterr().out


@pytest.mark.full
def test_a_leak_is_noticed(stress, gpu, monkeypatch, capsys):
    kept, matmul = [], rt.matmul
    monkeypatch.setattr(rt, "matmul", lambda *args, **options: kept.append(matmul(*args, **options)) or kept[-1])
    assert stress(gpu, *MATMULS, "--memory", "--calls", "180") == 1
    printed = capsys.readouterr().out
    assert "pool used grew" in printed
    assert "Python blocks grew" in printed
