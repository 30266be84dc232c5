"""A first call compiles and times its layers without leaving a trace, and later calls remember what it found."""

import functools
import logging
import math

import pytest
from accelerate_support import LAST, UNet, assert_same, chain, classifier, conv, gradients, nn, pair, volume, watched
from tensors import assert_near, leaf, recorded_ops, torch

import gpurt as rt
import gpurt.torch as ops
from gpurt import backends, settings
from gpurt.torch.accelerate import availability, convolutions, inspection, layer_tuning, memo, norms, regions, trials

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture
def place(torch_device, fresh_memo, monkeypatch):
    """A device on which even small layers are really timed. The CPU is tuned too, and there gpurt always wins."""
    monkeypatch.setattr(layer_tuning, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(availability, "warn_of", lambda error: pytest.fail(f"gpurt could not serve: {error!r}"))
    if torch_device.type == "cpu":
        monkeypatch.setattr(trials, "can_time", lambda x: not trials.INTERNALS.has_dispatch_mode())
    return torch_device


@pytest.fixture
def gains(place, monkeypatch):
    """Sets the milliseconds that gpurt gains in every layer."""

    def choose(gain_ms):
        monkeypatch.setattr(
            layer_tuning, "measure_gain" if place.type == "cuda" else "_find_gain", lambda *arguments: gain_ms
        )

    return choose


def counted(monkeypatch, holder, name):
    calls, function = [], getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def restless():
    """It changes its input, its buffers and the random generator."""
    normed = nn.utils.parametrizations.spectral_norm(conv())
    return nn.Sequential(nn.LeakyReLU(0.5, inplace=True), normed, nn.BatchNorm3d(8), nn.Dropout3d(0.5), *chain())


@pytest.mark.parametrize("order", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_trial_run_leaves_no_trace(place, order, is_autocast):
    def first_call(model):
        torch.manual_seed(1)
        x = volume(place).contiguous(memory_format=order).requires_grad_()
        given, seen = x + 1, []
        model[4].weight.register_hook(seen.append)
        with torch.autograd.set_detect_anomaly(True), torch.autocast(place.type, torch.bfloat16, is_autocast):
            result = model(given)
        assert not seen
        assert all(each.grad is None for each in model.parameters())
        result.float().square().sum().backward()
        return [result, x.grad, *seen], [given, torch.rand(9, device=place), *model.buffers()]

    (found, our_state), (expected, state) = map(first_call, pair(restless(), place))
    assert memo.TUNED or memo.IDLE
    for got, wanted in zip([*found, *our_state], [*expected, *state], strict=True):
        assert_near(got, wanted, 5e-2 if is_autocast else 1e-4)
    assert all(map(torch.equal, our_state[:2], state[:2]))


@pytest.mark.parametrize("gain_ms", [math.inf, layer_tuning.OVERHEAD_MS / 2, -1])
@pytest.mark.parametrize("build", [conv, UNet, classifier])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_does_not_notice_a_trial_run(place, gains, gain_ms, build, use_reentrant):
    gains(gain_ms)
    (ours, stock), x = pair(build(), place), volume(place)
    found = gradients(ours, x, functools.partial(checkpoint, ours, use_reentrant=use_reentrant))
    assert_near(found, gradients(stock, x), 1e-4)


def test_a_checkpoint_inside_an_idle_call_chooses_for_itself(place, gains):
    gains(-1)
    (ours, stock), x = pair(UNet(), place), volume(place)
    gradients(ours, x)
    gains(math.inf)
    layer_tuning.CHOICES.clear()
    ours.stem.forward = functools.partial(checkpoint, ours.stem.forward, use_reentrant=False)
    assert_near(gradients(ours, x), gradients(stock, x), 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["wan", "cogvideo", "ltx_noisy"])
@torch.no_grad()
def test_a_trial_run_leaves_a_decoders_caches_and_noise_alone(place, name):
    from tiny_models import autoencoder, decode, given

    x = given(name, decode).to(place).contiguous(memory_format=LAST)
    assert_near(*(decode(each, x) for each in pair(autoencoder(name), place)), 2e-4)
    assert memo.TUNED or memo.IDLE


def test_a_slice_that_is_made_at_every_call_is_tuned_once(place, gains, monkeypatch):
    gains(math.inf)
    ours, tunings = pair(chain(), place)[0], counted(monkeypatch, trials, "tune")
    for _ in range(3):
        ours[:3](volume(place))
    assert len(tunings) == 1


@pytest.mark.parametrize("build", [conv, UNet, classifier])
def test_a_model_that_gains_nothing_soon_does_nothing_more(place, gains, build, monkeypatch):
    gains(-1)
    (ours, stock), x = pair(build(), place), volume(place)
    for _ in range(2):
        assert_same(ours, stock, x, layers=0)
    monkeypatch.delattr(inspection, "reached_from")
    monkeypatch.delattr(layer_tuning, "run")
    assert_near(ours(x), stock(x), 1e-6)


@pytest.mark.parametrize(("their_ms", "layers"), [(9, 0), (11, 3)])
def test_small_gains_count_only_if_the_whole_pass_is_faster(place, gains, their_ms, layers, monkeypatch):
    gains(1)
    monkeypatch.setattr(trials, "wall_ms", lambda region, *others: their_ms if region is regions.STOCK else 10)
    assert_same(*pair(chain(), place), volume(place), layers=layers)


def test_a_batch_norm_sees_images_even_in_an_idle_model(place, gains, monkeypatch):
    gains(-1)
    ours, stock = pair(nn.Sequential(conv(), nn.BatchNorm3d(8)).to(memory_format=LAST), place)
    x, ranks, batch_norm = volume(place).contiguous(memory_format=LAST), [], nn.functional.batch_norm
    monkeypatch.setattr(norms, "_gains", lambda x: True)
    for _ in range(2):
        assert_near(ours(x), stock(x), 1e-4)
    assert memo.IDLE
    monkeypatch.setattr(nn.functional, "batch_norm", lambda x, *rest: ranks.append(x.ndim) or batch_norm(x, *rest))
    ours(x)
    assert ranks == [4]


def in_fp8(model, x):
    model.to(torch.float8_e4m3fn)(x)
    model.float()


def in_a_mode(model, x):
    with recorded_ops():
        model(x)


@pytest.mark.parametrize("build", [conv, lambda: nn.Sequential(conv(), conv()), lambda: classifier()[3:]])
@pytest.mark.parametrize("first", [in_fp8, in_a_mode, lambda model, x: torch.func.jvp(model, (x,), (x,))])
@torch.no_grad()
def test_only_a_lost_race_makes_a_call_idle(place, gains, build, first, monkeypatch):
    gains(math.inf)
    monkeypatch.setattr(convolutions, "_is_likely_faster", lambda *arguments: False)
    ours, x = pair(build(), place)[0], volume(place)
    with torch.autocast(place.type, torch.bfloat16):
        first(ours, x)
        assert watched(ours, x)[1]


@pytest.mark.parametrize("slow", ["ours", "theirs"])
@pytest.mark.usefixtures("fresh_memo")
def test_the_faster_side_runs(torch_gpu, slow):
    calls = []

    def side(name):
        def layer(x, w, bias):
            calls.append(name)
            torch.cuda._sleep(20_000_000 * (name == slow))
            return x * w

        return layer

    def run(x, w):
        arguments = side("ours"), side("theirs"), (x, w, None), (), lambda: slow == "ours"
        return regions.Region(regions.Mode.FAST).call(layer_tuning.run, arguments, {})

    x, w = leaf(torch_gpu, 256, 256), leaf(torch_gpu, 256, 256)
    checkpoint(run, x, w, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, w)
    calls.clear()
    run(x, w)
    assert calls == [({"ours", "theirs"} - {slow}).pop()]


@pytest.mark.parametrize("build", [conv, chain])
@pytest.mark.usefixtures("fresh_memo")
def test_timing_under_autocast_keeps_nothing(torch_gpu, build):
    ops.accelerate(model := build().to(torch_gpu))
    x = leaf(torch_gpu, 1, 8, 64, 64, 64)
    with torch.autocast("cuda", torch.bfloat16):
        before = torch.cuda.memory_allocated()
        model(x + 1)
        assert torch.cuda.memory_allocated() - before < x.numel()
    assert layer_tuning.CHOICES


@pytest.mark.parametrize("order", [torch.contiguous_format, LAST])
@pytest.mark.usefixtures("gpurt_wins")
@torch.no_grad()
def test_a_first_call_may_be_captured(torch_gpu, order):
    ours, stock = pair(UNet().bfloat16(), torch_gpu)
    x = volume(torch_gpu, dtype=torch.bfloat16).contiguous(memory_format=order)
    stock(x)  # cuDNN cannot start in a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ours(x)
    x.normal_()
    graph.replay()
    assert_same(lambda x: result, stock, x, layers=0, tolerance=3e-2)
    assert not memo.IDLE


@pytest.fixture
def no_compiler(monkeypatch, caplog):
    def missing(arch):
        raise rt.CompileError("NVRTC is missing")

    monkeypatch.setattr(backends.for_arch("sm_90a")[0].COMPILER, "identity", missing)
    monkeypatch.setattr(settings, "warn_once", logging.getLogger(__name__).warning)
    availability.has_kernels.cache_clear()
    yield caplog
    availability.has_kernels.cache_clear()


@pytest.mark.usefixtures("fresh_memo")
@torch.no_grad()
def test_without_nvrtc_there_is_a_warning_and_pytorchs_kernels_run(torch_gpu, no_compiler):
    if torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    (ours, stock), x = pair(UNet().bfloat16(), torch_gpu), torch.randn(1, 8, 32, 32, 32, device=torch_gpu).bfloat16()
    for model in (ours, torch.compile(ours, backend="eager", fullgraph=True)):
        assert_same(model, stock, x, layers=0)
    assert "NVRTC is missing" in no_compiler.text


def test_a_gpu_that_gpurt_cannot_open_gives_a_warning(no_compiler):
    assert not availability.has_kernels(torch.device("cuda", 99))
    assert "PyTorch's kernels run where gpurt's cannot" in no_compiler.text
