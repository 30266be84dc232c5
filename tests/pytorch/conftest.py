import pytest


@pytest.fixture(autouse=True)
def _repeatable(torch):
    """Seeded, and without TF32, so that PyTorch's float32 is a fair reference."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch._dynamo.reset()
    before, torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.conv.fp32_precision, "ieee"
    yield
    torch.backends.cudnn.conv.fp32_precision = before


@pytest.fixture
def gpurt_wins(monkeypatch):
    """Test models are so small that PyTorch would always be faster."""
    from gpurt.torch.accelerate import layer_tuning

    monkeypatch.setattr(layer_tuning, "CHOICES", {})
    monkeypatch.setattr(layer_tuning, "is_faster", lambda *arguments: True)
