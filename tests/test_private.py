"""Each private name has a public fallback, which these tests reach by hiding the name."""

import os
import threading
import types

import pytest

from gpurt import private


class Public:
    """A module or class, and all that is reached through it, without the names that start with an underscore."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self):
        return Public(self.inner())

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.inner, name)
        return Public(found) if isinstance(found, type | types.ModuleType) else found


@pytest.mark.parametrize("view", [lambda module: module, Public], ids=["private", "public"])
def test_the_environment_is_live(view, monkeypatch):
    monkeypatch.setattr(private, "os", types.SimpleNamespace(environ=view(os.environ), environb=os.environb))
    variables = private.environment()
    assert (variables is os.environb) == (view is Public)
    monkeypatch.setenv("GPURT_INVENTED", "1")
    assert variables.get(b"GPURT_INVENTED") == b"1"
    monkeypatch.delenv("GPURT_INVENTED")
    assert variables.get(b"GPURT_INVENTED") is None


@pytest.mark.parametrize("view", [lambda lock: lock, Public], ids=["private", "public"])
def test_a_lock_is_freed_whether_or_not_it_is_held(view):
    lock = threading.Lock()
    for _ in range(2):
        private.free_after_fork(view(lock))
        assert lock.acquire(blocking=False)


def test_the_current_stream_has_a_public_getter():
    cuda = types.SimpleNamespace(current_stream=lambda index: types.SimpleNamespace(cuda_stream=100 + index))
    torch = types.SimpleNamespace(cuda=cuda, _C=types.SimpleNamespace(_cuda_getCurrentRawStream=lambda index: index))
    assert [private.current_stream_getter(each)(3) for each in (torch, Public(torch))] == [3, 103]


def test_both_getters_find_the_same_stream(torch, torch_gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert {private.current_stream_getter(each)(0) for each in (torch, Public(torch))} == {stream.cuda_stream}


@pytest.fixture
def ops(torch, monkeypatch):
    """gpurt.torch, on a PyTorch that has only its public names."""
    import gpurt.torch
    from gpurt.torch.calls import INTERNALS

    for name, fallback in vars(private.TorchInternals(Public(torch))).items():
        assert getattr(INTERNALS, name) != fallback, f"this PyTorch lacks the private name for {name}"
        monkeypatch.setattr(INTERNALS, name, fallback)
    return gpurt.torch


def test_ops_go_through_the_dispatcher_and_still_compile(torch, ops):
    from tensors import assert_alike, leaf, names, recorded_ops

    a, b = leaf("cpu", 3, 4), leaf("cpu", 4, 5)
    assert_alike(ops.matmul, torch.matmul, a, b)
    assert_alike(torch.compile(ops.matmul, fullgraph=True, backend="aot_eager"), torch.matmul, a, b)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), recorded_ops() as calls:
        assert ops.matmul(a, b).dtype is torch.bfloat16
    assert names(calls) == {"matmul"}
    with torch.no_grad(), torch.profiler.profile() as profile:
        ops.top_k(a, 1)
    assert "gpurt::top_k" in [event.name for event in profile.events()]


def test_a_tangent_is_still_refused(torch, ops):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        assert ops.top_k(torch.ones(3), 1)[0].item() == 1
        with pytest.raises(NotImplementedError, match="forward-mode"):
            ops.top_k(forward_ad.make_dual(torch.ones(3), torch.ones(3)), 1)


def test_a_convolution_is_switched_without_its_private_method(torch, ops, monkeypatch):
    from tensors import assert_near, names, recorded_ops

    from gpurt.torch.calls import INTERNALS

    layer, x = type("Fresh", (torch.nn.Conv3d,), {})(2, 2, 3, padding=1), torch.randn(1, 2, 3, 3, 3)
    expected = layer(x)
    ops.accelerate(layer)
    assert "forward" in vars(type(layer))
    assert_near(torch.vmap(layer)(x[None])[0], expected, 1e-5)  # It cannot rule a transform out, so PyTorch runs.
    monkeypatch.setattr(INTERNALS, "has_transform", lambda: False)
    with recorded_ops() as calls:
        assert_near(layer(x), expected, 1e-5)
    assert names(calls) == {"conv3d"}


def test_a_batch_norm_runs_as_it_did_without_its_private_method(torch, ops):
    from gpurt.torch.accelerate import norms

    assert norms.methods(torch.nn.BatchNorm3d) == {}
    assert norms.INTERNALS.untracked_view(torch.arange(4), (2, 2)).tolist() == [[0, 1], [2, 3]]


def test_modules_and_dynamo_are_judged_by_their_public_names(torch):
    model = torch.nn.Sequential(torch.nn.Conv3d(1, 1, 1))
    for internals, is_public in ((private.TorchInternals(torch), False), (private.TorchInternals(Public(torch)), True)):
        assert internals.children(model) == {"0": model[0]}
        assert internals.parameters(model[0])["weight"] is model[0].weight
        assert internals.have_hooks(model) is internals.has_global_hooks() is is_public
        assert internals.frame_hook() is None
        internals.skip_frames((lambda: None).__code__)
    assert private.diffusers_hook_links(model) == []


def test_transformers_models_are_judged_by_their_public_names(torch):
    transformers = pytest.importorskip("transformers", reason="needs transformers, which --full installs")
    for kind, expected in ((transformers.LlamaModel, True), (transformers.BloomModel, False)):
        hidden = types.SimpleNamespace(__module__=kind.__module__)
        assert private.uses_attention_interface(kind) is private.uses_attention_interface(hidden) is expected
        assert (private.supports_sdpa(kind), private.supports_sdpa(hidden)) == (expected, False)
    config = transformers.Qwen3MoeConfig(experts_implementation="eager")
    assert [private.experts_implementation(each) for each in (config, Public(config))] == ["eager", None]
