import pytest

import gpurt as rt


@pytest.fixture
def runner(request):
    """A device, and an implementation on it."""
    if request.param[1] == "hopper":
        pytest.skip("the norms have no hopper implementation")
    return rt.device(request.param[0]), request.param[1]
