"""The benchmark's whole models build, and it measures their errors."""

import importlib
import tomllib

import pytest
from support import ROOT

pytestmark = pytest.mark.full

BENCH = ROOT / "scripts" / "bench"
SECTIONS = tomllib.loads((BENCH / "workloads.toml").read_text())
WORKLOADS = SECTIONS["models"] | SECTIONS["other_models"]


@pytest.fixture
def models(torch, monkeypatch):
    for library in ("diffusers", "monai", "dynamic_network_architectures"):
        pytest.importorskip(library)
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # The benchmark turns it on.
    return importlib.import_module("models")


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_model_takes_its_input(models, name):
    model, task = models.prepare("meta", **WORKLOADS[name])
    if isinstance(task, models.TrainingStep):
        assert model(task.x).shape == (len(task.x), 3, *task.labels.shape[1:])
    else:
        channels = task.run(model, task.entry(model)).output.shape[1]
        assert channels > 3 if task.call == "encode" else channels == 3


def test_a_training_step_s_errors_are_those_of_float16(models, torch_device):
    options = {"widths": [8, 8], "channels": 1, "classes": 3}
    workload = {"model": "networks.nnunet", "input": [1, 1, 4, 4, 4], "options": options}
    for run, error, _ in models.contestants(torch_device, ["PyTorch", "gpurt"], **workload).values():
        errors = error(result := run())
        assert 1e-5 < errors["error"] < 1e-2
        assert 1e-5 < errors["gradient error"] < 1e-1
        assert error(result._replace(gradients=[None] * len(result.gradients)))["gradient error"] == 1
