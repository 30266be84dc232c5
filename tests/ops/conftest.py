import fake_cudnn
import pytest
import rocm_setup

import gpurt as rt


def runners(every_chip):
    """The stand-in's other chips differ little from its first, and each needs every kernel compiled again."""
    repeats = [pytest.mark.full] * (rocm_setup.USES_STAND_IN and not every_chip)  # The stand-in runs the same kernels.
    found = [("cpu", "numpy"), pytest.param(("cpu", "portable"), marks=repeats)]
    others = [("cpu:1", "portable")]
    for arch, gpu in {gpu.info.arch: gpu for gpu in reversed(rt.devices()[:-1])}.items():
        if rocm_setup.USES_STAND_IN and gpu.index and arch == "gfx1201":
            continue  # Only its atom differs from gfx1100's, and attention/test_wmma.py covers that sooner.
        serving = [(str(gpu), impl) for impl in ["portable"] + ["hopper"] * (arch == "sm_90a")]
        (others if gpu.index else found).extend(serving)
    if not any(gpu.info.arch == "sm_90a" for gpu in rt.devices()):
        found.append(pytest.param(("", "hopper"), marks=pytest.mark.skip(reason="needs a Hopper GPU")))
    return found + [pytest.param(runner, marks=pytest.mark.full) for runner in others if every_chip]


def pytest_generate_tests(metafunc):
    if "runner" in metafunc.fixturenames:
        chosen = runners(metafunc.definition.get_closest_marker("every_chip"))
        chosen += fake_cudnn.RUNNERS * bool(metafunc.definition.get_closest_marker("with_cudnn"))
        metafunc.parametrize("runner", chosen, ids="-".join, indirect=True)


@pytest.fixture
def runner(request):
    """A device, and an implementation on it."""
    if request.param == ("cpu", "cudnn"):
        fake_cudnn.install(request)
    return rt.device(request.param[0]), request.param[1]
