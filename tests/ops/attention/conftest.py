import pytest
import rocm_setup

import gpurt as rt
from gpurt.dispatch import tracing

GPUS = [device for device in rt.devices() if device.index == 0 and device.backend != "cpu"]
CUDNN = [(str(gpu), "cudnn") for gpu in GPUS if gpu.backend == "cuda"] or [
    pytest.param(("", "cudnn"), marks=pytest.mark.skip(reason="needs an NVIDIA GPU"))
]
HOPPER = [(str(gpu), "hopper") for gpu in GPUS if gpu.info.arch == "sm_90a"] or [
    pytest.param(("", "hopper"), marks=pytest.mark.skip(reason="needs a Hopper GPU"))
]
ON_CPU = pytest.param(("cpu", "portable"), marks=[pytest.mark.full] * rocm_setup.USES_STAND_IN)


@pytest.fixture(
    params=[("cpu", "numpy"), ON_CPU, *((str(gpu), "portable") for gpu in GPUS), *CUDNN, *HOPPER], ids="-".join
)
def attender(request):
    """A device, and an implementation on it."""
    return rt.device(request.param[0]), request.param[1]


@pytest.fixture(params=CUDNN, ids="-".join)
def nvidia(request):
    return rt.device(request.param[0])


@pytest.fixture(params=HOPPER, ids="-".join)
def hopper(request):
    return rt.device(request.param[0])


@pytest.fixture
def traces(monkeypatch):
    """It gains an item for each call that is traced."""
    made, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *arguments: made.append(None) or trace(*arguments))
    return made
