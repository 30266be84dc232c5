"""Tensors past 4 GB and past 2^32 elements, whole, on a real GPU."""

import itertools

import pytest
from support import in_torch

import gpurt as rt

SHAPES = {"batch": (40, 128, 128, 128, 32), "sample": (1, 43, 720, 1280, 128)}
CAUSAL = {"padding": [(2, 0), 1, 1]}

pytestmark = [
    pytest.mark.parametrize("name", SHAPES),
    pytest.mark.parametrize("first", [False, True], ids=["NDHWC", "NCDHW"]),
]


@pytest.fixture
def layer(torch, gpu, most_of_the_gpu, name, first):
    """x, w, and NaNs in x's shape."""
    if gpu.internal.is_small or gpu.info.memory_bytes < 64 << 30:
        pytest.skip("needs a real GPU with 64 GB")
    (samples, *sizes, channels), like = SHAPES[name], {"dtype": torch.bfloat16, "device": in_torch(torch, gpu)}
    x = torch.randn(samples, channels, *sizes, **like).movedim(1, 4) if first else torch.randn(SHAPES[name], **like)
    w = torch.randn(channels, 3, 3, 3, channels, **like) / (27 * channels) ** 0.5
    yield (tensors := [x, w, torch.full_like(x, torch.nan)])
    tensors.clear()  # pytest keeps the list until the next worker has had its turn


def assert_agree(torch, got, expected):
    for mine, theirs in zip(got, torch.from_dlpack(expected), strict=True):
        for planes in zip(mine.split(8), theirs.split(8), strict=True):
            assert torch.isclose(*planes, rtol=2**-7, atol=1e-3).all()


def test_forward(torch, layer, first):
    """``naive`` checks both ends of every plane, and ``portable`` all that lies between."""
    x, w, out = layer
    plan = rt.plan(rt.conv3d, x, w, **CAUSAL)
    plan(x, w, out=out)
    assert plan.workspace_bytes < (1 << 30 if first else 64 << 20)
    starts = rt.conv3d(x[:, :, :2, :9], w, padding=[(2, 0), (1, 0), (1, 0)], impl="naive")
    ends = rt.conv3d(x[:, :, -2:, -9:], w, padding=[(2, 0), (0, 1), (0, 1)], impl="naive")
    assert_agree(torch, out[:, :, :1, :8], starts)
    assert_agree(torch, out[:, :, -1:, -8:], ends)
    assert_agree(torch, out, rt.conv3d(x, w, **CAUSAL, impl="portable"))


def test_the_data_gradient(torch, layer):
    dy, w, dx = layer
    plan = rt.plan(rt.conv3d_backward_data, dy, w, dx.shape, **CAUSAL)
    plan(dy, w, out=dx)
    assert plan.workspace_bytes < 1 << 30
    corner = dy[:, :, -2:, -9:]
    ends = torch.from_dlpack(rt.conv3d_backward_data(corner, w, corner.shape, **CAUSAL, impl="naive"))
    assert_agree(torch, dx[:, :, -1:, -8:], ends[:, :, 1:, 1:])
    assert_agree(torch, dx, rt.conv3d_backward_data(dy, w, dx.shape, **CAUSAL, impl="portable"))
    assert torch.equal(dx, torch.from_dlpack(plan(dy, w)))


def test_the_weight_gradient(torch, layer):
    """Against float64 for the first and last channels and filters."""
    x, w, dy = layer
    plan = rt.plan(rt.conv3d_backward_weight, x, dy.normal_(), w.shape, **CAUSAL, out_dtype="float32")
    dw = torch.from_dlpack(plan(x, dy))
    assert plan.workspace_bytes < 1 << 30
    assert torch.equal(dw, torch.from_dlpack(plan(x, dy)))
    slack, (_, depth, height, width, _) = 1e-3 * float(dw.std()), x.shape
    for k, c in ((0, -1), (-1, 0)):
        padded, weights = torch.nn.functional.pad(x[..., c].double(), (1, 1, 1, 1, 2, 0)), dy[..., k].double()
        for z, y, across in itertools.product(range(3), repeat=3):
            expected = (padded[:, z : z + depth, y : y + height, across : across + width] * weights).sum()
            assert abs(dw[k, z, y, across, c] - expected) < slack
    other = rt.conv3d_backward_weight(x, dy, w.shape, **CAUSAL, out_dtype="float32", impl="portable")
    torch.testing.assert_close(dw, torch.from_dlpack(other), rtol=0, atol=4 * slack)
