"""One suite, parametrised over the devices and implementations that are present."""

import atexit
import fcntl
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import older_gpu
import pytest
import rocm_setup
import skip_summary
import stand_in as stand_in_rocm
from stand_in import annotations
from support import in_torch

import gpurt as rt
from gpurt.dispatch import calls
from gpurt.operands import mxfp4

# Workers inherit the environment, and so share the stand-in and their kernels.
for name in [name for name in os.environ if name.startswith("GPURT_") and name != "GPURT_CACHE_DIR"]:
    del os.environ[name]
if "PYTEST_XDIST_WORKER" not in os.environ:
    scratch = Path(tempfile.mkdtemp(prefix="gpurt-tests-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    os.environ["TESTS_SCRATCH"] = str(scratch)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each worker's references would take every core
    os.environ.setdefault("GPURT_CACHE_DIR", str(scratch / "cache"))
    if rocm_setup.USES_STAND_IN:
        os.environ["ROCM_PATH"] = str(stand_in_rocm.build(scratch / "rocm"))
if rocm_setup.USES_STAND_IN:
    annotations.install()
if older_gpu.ARCH:
    older_gpu.install()

GPUS = [str(device) for device in rt.devices()[:-1] if device.index == 0]
NO_GPU = pytest.param(None, marks=pytest.mark.skip(reason="needs a GPU"), id="gpu")


def _is_simulated(name):
    return rt.device(name).internal.is_small


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="add every architecture, packaging and the frameworks")


def pytest_configure(config):
    config.pluginmanager.register(skip_summary)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    sampled = set()
    for item in items:
        # Most cases compile kernels of their own, and the stand-in is slow at that, so it gets each test's first.
        test, _, case = item.nodeid.partition("[")
        is_simulated = rocm_setup.USES_STAND_IN and "hip:" in case
        if "full" in item.keywords or (is_simulated and test in sampled):
            item.add_marker(pytest.mark.skip(reason="runs with --full"))
        elif is_simulated:
            sampled.add(test)


@pytest.fixture(autouse=True)
def _no_scripts():
    """A test that patches a limit must not be served by the scripts that another test left."""
    calls.forget_scripts()


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return rt.device(request.param)


@pytest.fixture(params=["cpu", *(pytest.param(gpu, marks=[pytest.mark.full] * _is_simulated(gpu)) for gpu in GPUS)])
def real_device(request):
    """For a slow test, which runs on the stand-in only with --full."""
    return rt.device(request.param)


@pytest.fixture(params=["cpu", "cpu:1", *GPUS])
def kernel_device(request):
    """Every device that runs kernels differently."""
    return rt.device(request.param)


@pytest.fixture(params=GPUS or [NO_GPU])
def gpu(request):
    return rt.device(request.param)


@pytest.fixture
def settled_gpu(gpu):
    """For a test that nothing waits. Freeing the memory that an earlier test left can wait for the device."""
    gc.collect()
    gpu.synchronize()
    gpu.internal.empty_block_caches()
    _give_memory_back(gpu)
    return gpu


@pytest.fixture
def most_of_the_gpu():
    """For a test that takes many gigabytes. Workers take turns, and give the memory back."""
    if not GPUS or (gpu := rt.device(GPUS[0])).internal.is_small:
        yield
        return
    with open(Path(os.environ["TESTS_SCRATCH"]) / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gc.collect()
        _give_memory_back(gpu)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Or each worker's pools would keep gigabytes."""
    yield
    if GPUS and not (gpu := rt.device(GPUS[0])).internal.is_small:
        _give_memory_back(gpu)


def _give_memory_back(gpu):
    gpu.synchronize()
    gpu.internal.driver.trim()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


@pytest.fixture
def prepack(monkeypatch):
    """A function that puts MXFP4 in Hopper's order, on whichever device it is."""

    def prepacked(weights):
        with monkeypatch.context() as patch:
            patch.setattr(mxfp4, "PREPACKING_ARCH", weights.device.info.arch)
            packed = weights.prepack()
        assert packed.data.dtype == "int8"
        return packed

    return prepacked


@pytest.fixture(params=["stored", "prepacked"])
def order(request, prepack):
    """A function that gives an MXFP4 operand in one of its two orders, and any other operand as it is."""

    def in_order(operand):
        is_mxfp4 = isinstance(operand, rt.Scaled) and operand.dtype.name == "float4_e2m1fn"
        return prepack(operand) if is_mxfp4 and request.param == "prepacked" else operand

    return in_order


@pytest.fixture
def stand_in():
    if not rocm_setup.USES_STAND_IN:
        pytest.skip("needs hip-python, on a machine without an AMD GPU")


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
    return torch.device("cpu") if device.backend == "cpu" else in_torch(torch, device)


@pytest.fixture
def torch_gpu(torch, gpu):
    return in_torch(torch, gpu)
