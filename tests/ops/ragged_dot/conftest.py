import pytest

import gpurt as rt


def runners():
    found = [("cpu", "numpy"), ("cpu", "portable"), ("cpu:1", "portable")]
    for gpu in rt.devices()[:-1][:1]:
        found += [(str(gpu), "portable")] + [(str(gpu), "hopper")] * (gpu.info.arch == "sm_90a")
    if found[-1][1] != "hopper":
        found.append(pytest.param(None, marks=pytest.mark.skip(reason="needs a Hopper GPU"), id="hopper"))
    return found


@pytest.fixture(params=runners(), ids=lambda runner: "-".join(runner))
def runner(request):
    """A device, and an implementation on it."""
    return rt.device(request.param[0]), request.param[1]
