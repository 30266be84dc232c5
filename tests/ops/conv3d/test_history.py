import numpy as np
import pytest
from convolutions import check, reference, skip_on_hopper
from matmul_support import assert_close, sum_error
from support import BF16, normal, poisoned

import gpurt as rt
from gpurt.operands import Spec
from gpurt.ops.conv3d import layouts, slabs

IN_PLANE = [(0, 0), (1, 1), (1, 1)]


@pytest.mark.parametrize(("frames", "depth"), [(2, 1), (1, 4), (0, 3), (3, 0)])
@pytest.mark.parametrize("channels", [3, 16])
def test_it_is_as_if_concatenated(convolver, frames, depth, channels):
    skip_on_hopper(convolver, not depth)
    check(convolver, (2, depth, 5, 9, channels), (8, 3, 3, 3, channels), frames=frames, padding=IN_PLANE)


@pytest.mark.parametrize("mode", ["zeros", pytest.param("replicate", marks=pytest.mark.full), "reflect"])
def test_padding_surrounds_both(convolver, mode):
    options = {"padding": [(3, 2), (1, 1), (1, 1)], "stride": (2, 1, 1), "padding_mode": mode, "layout": "NCDHW"}
    check(convolver, (2, 2, 4, 5, 16), (16, 3, 3, 3, 8), frames=2, groups=2, first=True, **options)


@pytest.mark.parametrize("groups", [1, 8], ids=["dense", "depthwise"])
@pytest.mark.parametrize(
    "view", [np.s_[:, 2:, :, :, 8:16], np.s_[::-1, ::-2, :, ::-1, 1:17:2]], ids=["tail", "scattered"]
)
def test_any_strides(convolver, view, groups):
    skip_on_hopper(convolver, groups > 1)
    device, impl = convolver
    history, x, w = (
        normal(shape, BF16, i) for i, shape in enumerate([(2, 2, 4, 5, 8)] * 2 + [(8, 3, 3, 3, 8 // groups)])
    )
    there, options = poisoned((2, 4, 4, 5, 24), BF16, device)[view], {"padding": IN_PLANE, "groups": groups}
    there.copy_from(history)
    got = rt.conv3d(*(rt.asarray(each, device=device) for each in (x, w)), history=there, impl=impl, **options)
    assert_close(got, reference(x, w, history=history, **options), sum_error(216))


@pytest.mark.parametrize("pixels", [24, 5])
def test_slabs_hold_either_or_both(convolver, monkeypatch, forget, pixels):
    monkeypatch.setattr(slabs, "SLAB_PIXELS", pixels)
    check(convolver, (2, 3, 3, 4, 8), (8, 2, 3, 3, 8), frames=3, padding=1)


def test_a_kernel_that_reads_history_gets_each_part_as_it_lies(device, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_PIXELS", 4)
    x, w = rt.empty((1, 2, 2, 2, 8), BF16, device), rt.empty((8, 2, 1, 1, 8), BF16, device)
    history = rt.empty((1, 2, 2, 2, 16), BF16, device)[..., :8]
    choice, seen = rt.plan(rt.conv3d, x, w, history=history, impl="naive").internal, []
    problem, dry = choice.problem, choice.dry_run()

    def launch(operands, out, axes, stream):
        seen.append([each and (each.shape[1], each.strides[3]) for each in (operands.history, operands.x)])

    out = dry.placeholder(Spec.dense(problem.output.shape, problem.dtype, (0, 4, 1, 2, 3)))
    staging = layouts.Staging(problem, Spec.of(out), False, reads_history=True, writes_any_strides=True)
    staging.run(launch, problem.operands(dry.placeholder), out, dry)
    assert seen == [[None, (2, 32)], [(1, 32), (1, 16)], [None, (2, 16)]]
    assert dry.workspace_bytes == 0


def test_one_plan_serves_every_chunk_of_a_video(convolver):
    device, impl = convolver
    video, w = normal((1, 7, 4, 5, 8), BF16), normal((8, 3, 3, 3, 8), BF16, 1)
    x, filters = rt.asarray(video, device=device), rt.asarray(w, device=device)
    plan, expected = (
        rt.plan(rt.conv3d, x[:, 2:], filters, history=x[:, :2], padding=IN_PLANE, impl=impl),
        reference(video, w, padding=IN_PLANE),
    )
    assert_close(plan(x[:, :3], filters), expected[:, :1], sum_error(216))
    assert_close(plan(x[:, 3:], filters, history=x[:, 1:3]), expected[:, 1:], sum_error(216))
    assert f"runs {impl}" in plan.explain()


def test_out_must_not_overlap_it():
    frames, w = np.ones((1, 4, 2, 2, 2), np.float32), np.ones((2, 3, 1, 1, 2), np.float32)
    with pytest.raises(ValueError, match="out overlaps history"):
        rt.conv3d(frames[:, 2:], w, history=frames[:, :2], out=frames[:, :2])
