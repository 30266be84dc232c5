import pytest

import gpurt as rt


def runners():
    found = [("cpu", "numpy"), ("cpu", "portable"), pytest.param(("cpu:1", "portable"), marks=pytest.mark.full)]
    for arch, gpu in {gpu.info.arch: gpu for gpu in reversed(rt.devices()[:-1])}.items():
        # The stand-in's other chips differ little from its first, and each needs every kernel compiled again.
        marks = [pytest.mark.full] * (gpu.index > 0)
        found += [
            pytest.param((str(gpu), impl), marks=marks) for impl in ["portable"] + ["hopper"] * (arch == "sm_90a")
        ]
    if not any(gpu.info.arch == "sm_90a" for gpu in rt.devices()):
        found.append(pytest.param(None, marks=pytest.mark.skip(reason="needs a Hopper GPU"), id="hopper"))
    return found


@pytest.fixture(params=runners(), ids=lambda runner: "-".join(runner))
def runner(request):
    """A device, and an implementation on it."""
    return rt.device(request.param[0]), request.param[1]
