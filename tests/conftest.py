"""One suite, parametrised over the devices and implementations that are present."""

import os
import shutil
import tempfile

import pytest

import gpurt as rt

GPUS = [str(device) for device in rt.devices() if device.backend != "cpu"][:1]
NO_GPU = pytest.param(None, marks=pytest.mark.skip(reason="needs a GPU"), id="gpu")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="add every architecture, packaging and the frameworks")


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("GPURT_") and name != "GPURT_CACHE_DIR"]:
        del os.environ[name]
    if "GPURT_CACHE_DIR" not in os.environ:  # workers inherit it, and so share their kernels
        folder = os.environ["GPURT_CACHE_DIR"] = tempfile.mkdtemp(prefix="gpurt-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "full" in item.keywords and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="runs with --full"))


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return rt.device(request.param)


@pytest.fixture(params=["cpu", "cpu:1", *GPUS])
def kernel_device(request):
    """Every device that runs kernels differently."""
    return rt.device(request.param)


@pytest.fixture(params=GPUS or [NO_GPU])
def gpu(request):
    return rt.device(request.param)


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty kernel cache."""
    monkeypatch.setenv("GPURT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch, which --full installs")


@pytest.fixture
def torch_device(torch, device):
    if device.backend == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a build of PyTorch for this GPU")
    return torch.device("cuda", device.index)


@pytest.fixture
def torch_gpu(torch, gpu):
    if not torch.cuda.is_available():
        pytest.skip("needs a build of PyTorch for this GPU")
    return torch.device("cuda", gpu.index)
