"""Tensors past 4 GB and past 2^32 elements, whole, on a real GPU."""

import pytest
from support import in_torch

import gpurt as rt

SHAPES = {"batch": (40, 128, 128, 128, 32), "sample": (1, 43, 720, 1280, 128)}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(("first", "most_scratch"), [(False, 64 << 20), (True, 1 << 30)], ids=["NDHWC", "NCDHW"])
def test_it_matches_naive_in_bounded_scratch(torch, gpu, name, first, most_scratch):
    """``naive`` checks the ends of every plane, and ``portable`` all that lies between."""
    if gpu._is_small or gpu.info.memory_bytes < 64 << 30:
        pytest.skip("needs a real GPU with 64 GB")
    *pixels, channels = SHAPES[name]
    like = {"dtype": torch.bfloat16, "device": in_torch(torch, gpu)}
    w = torch.randn(channels, 3, 3, 3, channels, **like) / (27 * channels) ** 0.5
    x = (
        torch.randn(pixels[0], channels, *pixels[1:], **like).movedim(1, 4)
        if first
        else torch.randn(SHAPES[name], **like)
    )
    out, padding = torch.full_like(x, torch.nan), [(2, 0), 1, 1]
    plan = rt.plan(rt.conv3d, x, w, padding=padding)
    plan(x, w, out=out)
    assert plan.workspace_bytes < most_scratch

    def assert_agree(got, expected):
        for mine, theirs in zip(got, torch.from_dlpack(expected), strict=True):
            for planes in zip(mine.split(8), theirs.split(8), strict=True):
                torch.testing.assert_close(*planes, rtol=2**-7, atol=1e-3)

    assert_agree(out[:, :, :1, :8], rt.conv3d(x[:, :, :2, :9], w, padding=[(2, 0), (1, 0), (1, 0)], impl="naive"))
    assert_agree(out[:, :, -1:, -8:], rt.conv3d(x[:, :, -2:, -9:], w, padding=[(2, 0), (0, 1), (0, 1)], impl="naive"))
    assert_agree(out, rt.conv3d(x, w, padding=padding, impl="portable"))
