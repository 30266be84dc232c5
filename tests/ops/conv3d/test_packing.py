import numpy as np
import pytest
from support import BF16, normal

import gpurt as rt
from gpurt.ops.conv3d import packing

VIEWS = {
    "dense": lambda array: array,
    "channels first": lambda array: array.reshape(2, 6, 5, 7, 9).transpose(0, 2, 3, 4, 1),
    "scattered": lambda array: array[::-1, ::2, ::-2, 1::3, ::-1],
    "one pixel": lambda array: array[:1, :1, :1, :1],
    "no pixels": lambda array: array[:0],
    "no channels": lambda array: array[..., :0],
}


def check(array, values, groups, group_channels):
    by_group = values.reshape(*values.shape[:4], groups, values.shape[4] // groups)
    expected = np.pad(by_group, [(0, 0)] * 5 + [(0, group_channels - by_group.shape[5])])
    with rt.redzones():
        packed = rt.Array(packing.pack(array.internal, groups, array.device.stream().internal, "x"))
    assert packed.shape == (*values.shape[:4], groups * group_channels)
    assert packed.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=["bf16", "f32"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("groups", [1, 2])
def test_any_strides(chip, dtype, view, groups):
    values = normal((2, 5, 7, 9, 6), dtype)
    check(
        view(rt.asarray(values, device=chip)),
        view(values),
        groups,
        4 if dtype is np.float32 and view(values).shape[4] <= 4 * groups else 8,
    )


@pytest.mark.parametrize(("given", "padded"), [(8, 8), (17, 24), (25, 32)])
def test_groups_of_any_number_of_chunks(chip, given, padded):
    values = normal((1, 3, 4, 5, 3 * given), np.float16)
    check(rt.asarray(values, device=chip), values, 3, padded)


def test_strides_of_zero(chip):
    values, shape = normal((2, 1, 4, 5, 1), BF16), (2, 3, 4, 5, 3)
    check(rt.Array(rt.asarray(values, device=chip).internal.broadcast(shape)), np.broadcast_to(values, shape), 1, 8)


def test_launches_meet_without_seams(chip, monkeypatch):
    monkeypatch.setattr(packing, "LAUNCH_CHUNKS", 5)
    values = normal((1, 3, 1, 2, 27), BF16)
    check(rt.asarray(values, device=chip), values, 3, 16)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3, 4), (4, 1, 2, 3, 0)], ids=["samples", "channels"])
def test_offsets_past_four_gigabytes(chip, axes):
    values = normal((5, 1, 2, 2, 3), BF16)
    array = chip.allocate(10 << 30).view((5, 1 << 30), BF16)[:, :12].reshape(values.shape)
    array.copy_from(values)
    check(array[::-1].transpose(axes), values[::-1].transpose(axes), 1, 8)
