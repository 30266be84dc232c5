"""Short forms of scripts/stress.py, and proof that it notices what it looks for."""

import importlib
import math

import pytest
from support import ROOT

import gpurt as rt
from gpurt.runtime.core import ordering

MATMULS = ["--ops", "matmul", "--shapes", "6"]


@pytest.fixture
def stress(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda device, *options: importlib.import_module("stress").main(["--device", str(device), *options])


def test_threads_get_right_results(stress, device):
    calls = 160 if device.internal.is_small else 4000
    assert stress(device, "--seed", "1", "--calls", str(calls), "--shapes", "15") == 0


def test_memory_is_flat(stress, device, monkeypatch):
    if not device.internal.is_small:  # it counts the other workers' memory too
        monkeypatch.setitem(importlib.import_module("stressing.memory")._SLACK, "driver used", math.inf)
    calls = 90 if device.internal.is_small else 2400
    assert stress(device, "--memory", "--calls", str(calls), "--shapes", "15") == 0


@pytest.mark.full
@pytest.mark.usefixtures("stand_in")
def test_a_missing_wait_is_noticed(stress, monkeypatch, capsys):
    monkeypatch.setattr(ordering.Usage, "read_on", lambda usage, stream: usage.readers.add(stream))
    assert stress("hip", *MATMULS, "--calls", "400") == 1
    assert "is wrong" in capsys.readouterr().out


@pytest.mark.full
def test_a_leak_is_noticed(stress, gpu, monkeypatch, capsys):
    kept, matmul = [], rt.matmul
    monkeypatch.setattr(rt, "matmul", lambda *args, **options: kept.append(matmul(*args, **options)))
    assert stress(gpu, *MATMULS, "--memory", "--calls", "180") == 1
    printed = capsys.readouterr().out
    assert "pool used grew" in printed
    assert "Python blocks grew" in printed
