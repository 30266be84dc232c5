import pytest

import gpurt as rt

DEVICES = [device for device in rt.devices() if device.index == 0]
HOPPERS = [(str(device), "hopper") for device in DEVICES if device.info.arch == "sm_90a"] or [
    pytest.param(("", "hopper"), marks=pytest.mark.skip(reason="needs a Hopper GPU"))
]
OTHERS = [("cpu", "numpy"), *((str(device), impl) for device in DEVICES for impl in ("portable", "naive"))]


@pytest.fixture(params=OTHERS + HOPPERS, ids="-".join)
def convolver(request):
    """A device, and an implementation on it."""
    return rt.device(request.param[0]), request.param[1]


@pytest.fixture(params=HOPPERS, ids="-".join)
def on_hopper(request):
    return rt.device(request.param[0]), request.param[1]
