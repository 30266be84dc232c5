import pytest

import gpurt as rt

DEVICES = [str(device) for device in rt.devices() if device.index == 0]


@pytest.fixture(
    params=[("cpu", "numpy"), *((name, impl) for name in DEVICES for impl in ("portable", "naive"))], ids="-".join
)
def convolver(request):
    """A device, and an implementation on it."""
    return rt.device(request.param[0]), request.param[1]
