import fake_cudnn
import pytest
import rocm_setup

import gpurt as rt
from gpurt.dispatch import calls
from gpurt.ops.conv3d import CONV3D, CONV3D_BACKWARD_DATA, CONV3D_BACKWARD_WEIGHT, cudnn

DEVICES = [device for device in rt.devices() if device.index == 0]
HOPPERS = [(str(device), "hopper") for device in DEVICES if device.info.arch == "sm_90a"] or [
    pytest.param(("", "hopper"), marks=pytest.mark.skip(reason="needs a Hopper GPU"))
]
REPEATS = [pytest.mark.full] if rocm_setup.USES_STAND_IN else []  # The stand-in runs the same kernels.
MARKS = {str(device): REPEATS if device.backend == "cpu" else [] for device in DEVICES}
OTHERS = [("cpu", "numpy")] + [
    pytest.param((name, impl), marks=marks) for name, marks in MARKS.items() for impl in ("portable", "naive")
]


@pytest.fixture(params=[pytest.param(name, marks=marks) for name, marks in MARKS.items()])
def chip(request):
    """A device, for a test that only runs kernels."""
    return rt.device(request.param)


@pytest.fixture(params=OTHERS + HOPPERS + fake_cudnn.RUNNERS, ids="-".join)
def convolver(request):
    """A device, and an implementation on it."""
    if request.param == ("cpu", "cudnn"):
        fake_cudnn.install(request)
    return rt.device(request.param[0]), request.param[1]


@pytest.fixture(params=HOPPERS, ids="-".join)
def on_hopper(request):
    return rt.device(request.param[0]), request.param[1]


@pytest.fixture
def forget():
    """Drops the plans and scripts that were made before a test patched the planning, and then the test's own."""

    def forget():
        calls.forget_scripts()
        cudnn._failure.cache_clear()
        for op in (CONV3D, CONV3D_BACKWARD_DATA, CONV3D_BACKWARD_WEIGHT):
            op.plan.cache_clear()

    forget()
    yield forget
    forget()
