"""The demo checks what it runs, and what it suggests exists."""

import importlib
import re

import pytest
from support import ROOT, finish, start_python


def test_it_runs_and_says_what_to_try_next(real_device):
    out, _ = finish(start_python(str(ROOT / "scripts" / "demo.py"), GPURT_DEVICE=real_device))
    results, _, suggestions = out.partition("Try next")
    assert "softmax" in results
    assert "All three match float64" in results
    paths = re.findall(r" ((?:docs|examples|scripts)/[\w.]*\w)", suggestions)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("fault", [(" / total;", ";"), ("total = 0", "total = NAN")], ids=["wrong", "nan"])
def test_a_broken_kernel_fails_it(monkeypatch, capsys, fault):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setenv("GPURT_DEVICE", "cpu")
    demo = importlib.import_module("demo")
    monkeypatch.setattr(demo, "SOFTMAX", demo.SOFTMAX.replace(*fault))
    monkeypatch.setattr(demo, "run_layer", lambda *_: True)
    assert demo.main() == 1
    assert "WRONG" in capsys.readouterr().out
