import math

import pytest

import gpurt as rt
from gpurt import private
from gpurt.operands import mxfp4


@pytest.fixture(autouse=True)
def _repeatable(torch):
    """Seeded, and without TF32, so that PyTorch's float32 is a fair reference."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch._dynamo.reset()
    torch.backends.cudnn.allow_tf32 = False  # torch.export fails if only the convolutions' own flag is set.
    yield
    torch.backends.cudnn.allow_tf32 = True


@pytest.fixture(autouse=True)
def _lazy_masks(torch, monkeypatch):
    """A build of PyTorch for the CPU would make every mask dense, and leave the patterns untested."""
    if not private.forbid_reading(torch, torch.empty(1), ""):
        monkeypatch.setattr(private, "forbid_reading", lambda *_: True)


@pytest.fixture
def prepacks_here(monkeypatch, torch, torch_device):
    """The test's device prepacks MXFP4, as Hopper does. Where that is a GPU, the host still does not."""
    monkeypatch.setattr(mxfp4, "PREPACKING_ARCH", rt.asarray(torch.ones(1, device=torch_device)).device.info.arch)


@pytest.fixture
def fresh_memo(monkeypatch):
    """Modules that print alike share what accelerate has found out, so each test starts with nothing known."""
    from gpurt.torch.accelerate import layer_tuning, memo

    monkeypatch.setattr(layer_tuning, "CHOICES", {})
    for name in ("IDLE", "TUNED", "ORDERS"):
        monkeypatch.setattr(memo, name, {})


@pytest.fixture
def gpurt_wins(monkeypatch, fresh_memo):
    """Test models are so small that PyTorch would always be faster. Nor may it step in for a kernel that fails."""
    from gpurt.torch.accelerate import availability, layer_tuning

    monkeypatch.setattr(layer_tuning, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(layer_tuning, "measure_gain", lambda *arguments: math.inf)
    monkeypatch.setattr(availability, "warn_of", lambda error: pytest.fail(f"gpurt could not serve: {error!r}"))
