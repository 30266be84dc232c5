import numpy as np
import pytest
from convolutions import TO_NCDHW, check, reference, skip_on_hopper
from matmul_support import assert_close, sum_error
from support import BF16, in_torch, normal, poisoned

import gpurt as rt
from gpurt.ops.conv3d import slabs

FULL = pytest.mark.full
HUNYUAN = {"upsample": 2, "padding": [(1, 0), (1, 1), (1, 1)], "padding_mode": "replicate"}
WAN = {"upsample": (1, 2, 2), "padding": [(0, 0), (1, 1), (1, 1)]}
LONG_PADDING = {"upsample": (3, 1, 2), "padding": [(5, 4), (0, 1), (0, 3)], "stride": (1, 2, 1), "dilation": (2, 2, 1)}
UNFOLDABLE = {
    "stride": {"upsample": (2, 3, 2), "stride": 2, "padding": 1},
    "dilation": {"upsample": 2, "dilation": (1, 1, 3), "padding": 1},
    "reflection": {"upsample": 2, "padding": 1, "padding_mode": "reflect"},
    "history": {"upsample": (1, 2, 3), "padding": 1, "frames": 2},
}


def plan(device, x, w, impl="portable", **options):
    return rt.plan(rt.conv3d, rt.empty(x, BF16, device), rt.empty(w, BF16, device), impl=impl, **options)


@pytest.mark.parametrize("first", [False, True], ids=["last", "first"])
@pytest.mark.parametrize(
    ("planes", "options"),
    [(3, HUNYUAN), (1, WAN), pytest.param(3, LONG_PADDING, marks=FULL)],
    ids=["hunyuan", "wan", "long"],
)
def test_folded_phases_have_the_whole_epilogue(convolver, planes, options, first):
    shapes = (2, 3, 4, 5, 12), (8, planes, 3, 3, 12)
    check(convolver, *shapes, addends=True, activation="silu", first=first, layout="NCDHW", **options)


def test_a_result_shorter_than_the_factor(convolver):
    check(convolver, (1, 1, 1, 1, 8), (8, 3, 3, 3, 8), **HUNYUAN)


@pytest.mark.parametrize("case", UNFOLDABLE)
def test_what_cannot_fold_is_enlarged(convolver, case):
    for channels in (3, 8):
        check(convolver, (2, 2, 3, 4, channels), (8, 3, 3, 3, channels), **UNFOLDABLE[case])


@FULL
@pytest.mark.parametrize("channels", [1, 2, 12], ids=["depthwise", "thin", "wide"])
@pytest.mark.parametrize("options", [WAN, UNFOLDABLE["history"]], ids=["folded", "enlarged"])
def test_groups(convolver, channels, options):
    skip_on_hopper(convolver, channels < 12)
    check(convolver, (1, 2, 3, 4, 8 * channels), (8 * channels, 1, 3, 3, channels), groups=8, **options)


@pytest.mark.parametrize(("x", "w"), [((0, 2, 2, 2, 8), (8, 1, 3, 3, 8)), ((1, 2, 2, 2, 0), (8, 1, 3, 3, 0))])
@pytest.mark.parametrize("stride", [1, 2])
def test_empty_operands(convolver, x, w, stride):
    skip_on_hopper(convolver, True)
    check(convolver, x, w, stride=stride, **WAN)


@pytest.mark.parametrize("nbytes", [500, pytest.param(100, marks=FULL)])
@pytest.mark.parametrize("options", [HUNYUAN, UNFOLDABLE["history"]], ids=["folded", "enlarged"])
def test_slabs_meet_without_seams(convolver, monkeypatch, forget, nbytes, options):
    monkeypatch.setattr(slabs, "SLAB_BYTES", nbytes)
    check(convolver, (1, 3, 2, 2, 8), (8, 3, 3, 3, 8), first=True, **options)


def test_taps_are_summed_in_float32(convolver):
    device, impl = convolver
    x, w = np.zeros((1, 1, 1, 1, 8), BF16), np.zeros((8, 1, 1, 3, 8), BF16)
    x[..., 0], w[:, 0, 0, :, 0] = 1, (256, 1, 1)
    got = rt.conv3d(rt.asarray(x, device=device), rt.asarray(w, device=device), upsample=(1, 1, 3), impl=impl)
    assert got.numpy().ravel().tolist() == [258] * 8


def test_a_plan_says_how_and_stages_x_once(device):
    shapes, options = ((1, 64, 3, 20, 20), (8, 64, 1, 3, 3)), {"layout": "NCDHW", **WAN}
    folded = plan(device, *shapes, **options)
    assert "upsample folded into the filters of 4 phases" in folded.explain()
    assert folded.workspace_bytes == 2 * (16 * 8 * 64 + 1200 * 64 + 1200 * 8)  # the filters, x, and one phase
    assert "enlarged in scratch" in plan(device, *shapes, stride=2, **options).explain()


@pytest.mark.parametrize("stride", [1, 2])
def test_scratch_is_bounded(device, stride):
    shapes = (1, 128, 33, 360, 640), (128, 128, 3, 3, 3)
    assert plan(device, *shapes, stride=stride, layout="NCDHW", **HUNYUAN).workspace_bytes < 3 << 29


@FULL
def test_the_autotuner_accepts_every_candidate(gpu, forget):
    x, w = normal((1, 2, 4, 4, 8), BF16), normal((8, 1, 3, 3, 8), BF16, 1)
    there = [rt.asarray(each, device=gpu) for each in (x, w)]
    tuned = rt.plan(rt.conv3d, *there, **WAN).autotune()
    assert "tuned" in tuned.explain()
    assert "rejected" not in tuned.explain()
    assert_close(tuned(*there), reference(x, w, **WAN), 0.1)


def test_depth_to_space_by_writing_slices(convolver):
    device, impl = convolver
    x, w, bias = normal((1, 2, 3, 4, 8), BF16), normal((64, 3, 3, 3, 8), BF16, 1), normal((64,), BF16, 2)
    out = poisoned((1, 4, 6, 8, 8), BF16, device)
    there = [rt.asarray(each, device=device) for each in (x, w, bias)]
    for phase, (a, b, c) in enumerate(np.ndindex(2, 2, 2)):
        rt.conv3d(there[0], there[1][phase::8], there[2][phase::8], padding=1, out=out[:, a::2, b::2, c::2], impl=impl)
    expected = reference(x, w, bias, padding=1).reshape(2, 3, 4, 8, 2, 2, 2).transpose(0, 4, 1, 5, 2, 6, 3)
    assert_close(out, expected.reshape(out.shape), sum_error(216))


def test_hopper_writes_each_phase_in_place(on_hopper):
    folded = plan(on_hopper[0], (1, 4, 16, 16, 64), (64, 3, 3, 3, 64), "hopper", **HUNYUAN)
    assert folded.workspace_bytes == 2 * 64**3  # only the folded filters


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [((1, 5, 64, 64, 512), (512, 3, 3, 3, 512), HUNYUAN), ((1, 4, 120, 208, 384), (192, 1, 3, 3, 384), WAN)],
    ids=["hunyuan", "wan"],
)
def test_real_layers_are_as_accurate_as_two_roundings(torch, gpu, x, w, options):
    if gpu.internal.is_small:
        pytest.skip("needs a real GPU")
    torch.manual_seed(0)
    x, w = (torch.randn(shape, dtype=torch.bfloat16, device=in_torch(torch, gpu)).permute(TO_NCDHW) for shape in (x, w))
    got = torch.from_dlpack(rt.conv3d(x, w.contiguous(), layout="NCDHW", **options))
    enlarged = torch.nn.functional.interpolate(x.float(), scale_factor=options["upsample"])
    widths = [side for pair in options["padding"][::-1] for side in pair]
    expected = torch.conv3d(
        torch.nn.functional.pad(enlarged, widths, options.get("padding_mode", "constant")), w.float()
    )
    assert (got - expected).norm() < 2**-8 * expected.norm()
    assert (got - expected).abs().max() < 2**-7 * expected.abs().max()
