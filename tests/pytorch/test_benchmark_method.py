"""One suite of the benchmark does not change how PyTorch runs in the next."""

import importlib

from support import ROOT


def test_cudnn_s_settings_are_restored_after_a_suite(torch, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "bench")
    backends = torch.backends
    autotunes, attends = backends.cudnn.benchmark, backends.cuda.cudnn_sdp_enabled()
    with importlib.import_module("method").cudnn_settings_restored():
        backends.cudnn.benchmark = not autotunes
        backends.cuda.enable_cudnn_sdp(not attends)
    assert (backends.cudnn.benchmark, backends.cuda.cudnn_sdp_enabled()) == (autotunes, attends)
