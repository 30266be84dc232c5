import pytest

import gpurt as rt


def engines(names):
    gpus = [str(gpu) for gpu in rt.devices()[:-1] if gpu.index == 0]
    return [(gpu, name) for gpu in gpus for name in names]


def choose(request):
    device, impl = rt.device(request.param[0]), request.param[1]
    if impl.startswith("blas"):
        try:
            getattr(device, impl)()
        except rt.UnsupportedError as error:
            pytest.skip(str(error))
    return device, impl


@pytest.fixture(params=[("cpu", "numpy"), *engines(["blaslt", "blas", "portable"])], ids="-".join)
def engine(request):
    """A device, and an implementation on it."""
    return choose(request)


@pytest.fixture(
    params=engines(["blaslt", "blas"]) or [pytest.param(("", ""), marks=pytest.mark.skip("needs a GPU"))], ids="-".join
)
def library(request):
    return choose(request)
