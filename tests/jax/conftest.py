"""This folder has no __init__.py, so that it never hides JAX. Without JAX, though, `import jax` finds it."""

import os

import pytest

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the card
os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # for a mesh


@pytest.fixture(params=["cpu", "gpu"])
def jax_device(request):
    """JAX's default device during the test."""
    import jax

    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU, and JAX's plugin for it")
    device = jax.devices(request.param)[0]
    with jax.default_device(device):
        yield device
