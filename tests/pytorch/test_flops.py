"""FlopCounterMode counts gpurt's ops as it counts equivalent code in PyTorch's own."""

import pytest
from tensors import leaf, torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import gpurt.torch as ops


def counted(function, *operands):
    with FlopCounterMode(display=False) as counter:
        function(*operands)
    return counter.get_total_flops()


def counts(function, *shapes, device="cpu"):
    """Without gradients, and then of both passes."""
    leaves = [leaf(device, *shape) for shape in shapes]
    with torch.no_grad():
        inference = counted(function, *leaves)
    assert inference > 0
    return inference, counted(lambda: function(*leaves).sum().backward())


@pytest.mark.parametrize("shapes", [[(6, 16), (16, 8)], [(3, 6, 16), (16, 8)], [(2, 1, 6, 16), (3, 16, 8)]], ids=str)
def test_matmul(shapes):
    assert counts(ops.matmul, *shapes) == counts(torch.matmul, *shapes)


def test_a_vector_counts_as_one_row_or_column():
    assert counts(ops.matmul, (16,), (16, 8)) == counts(ops.matmul, (8, 16), (16,)) == (256, 768)


def test_ragged_dot_and_its_weight_gradient():
    def by_groups(lhs, rhs):
        return torch.cat([lhs[:4] @ rhs[0], lhs[4:] @ rhs[1]])

    expected = counts(by_groups, (6, 16), (2, 16, 8))
    assert expected == (1536, 3 * 1536)
    assert counts(lambda lhs, rhs: ops.ragged_dot(lhs, rhs, torch.tensor([4, 2])), (6, 16), (2, 16, 8)) == expected
    assert counts(lambda lhs, rhs: ops.ragged_dot(lhs, rhs, [4, 2]), (16, 6), (6, 8)) == expected


IDS = torch.tensor([[0, 1], [2, 0], [1, 2]])


def experts(x, w_up, w_down, weights):
    gate, up = (x[:, None, None] @ w_up[IDS]).chunk(2, -1)
    return (((functional.silu(gate) * up) @ w_down[IDS])[:, :, 0] * weights[..., None]).sum(1)


def test_moe_also_counts_the_product_that_it_computes_again():
    shapes = (3, 8), (3, 8, 12), (3, 6, 8), (3, 2)
    forward, both = counts(experts, *shapes)
    found = counts(lambda x, up, down, weights: ops.moe(x, up, down, IDS, weights), *shapes)
    assert found == (forward, both + 2 * IDS.numel() * 8 * 12)
    kept = counts(lambda x, up, down, weights: ops.moe(x, up, down, IDS, weights, recompute=False), *shapes)
    assert kept == (forward, both)


def test_quantized_operands_count_their_values():
    x, sizes, weights = torch.randn(3, 64), [1, 1, 1], torch.ones(3, 2)
    up, down = torch.randn(3, 64, 64), torch.randn(3, 64, 32)
    up4, down4 = ((*ops.quantize(each, "mxfp4"), "mxfp4") for each in (up, down))
    assert counted(ops.matmul, x, up4) == counted(torch.matmul, x, up)
    assert counted(ops.matmul, up4, down) == counted(torch.matmul, up, down)
    assert counted(ops.matmul, ops.quantize(x, torch.float8_e4m3fn), up) == counted(torch.matmul, x, up)
    assert counted(ops.ragged_dot, x, up4, sizes) == counted(torch.matmul, x, up[0])
    assert counted(ops.moe, x, up4, down4, IDS, weights) == counted(experts, x, up.mT, down.mT, weights)


@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1}, {"groups": 2, "dilation": (1, 2, 1)}], ids=str)
@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_convolutions(name, options):
    w = (4, 4 // options.get("groups", 1), 3, 2, 3)
    found, expected = (
        counts(lambda x, w, each=each: getattr(each, name)(x, w, **options), (2, 4, 5, 6, 7), w)
        for each in (ops, functional)
    )
    assert found == expected


def test_a_fused_convolution():
    shapes = (1, 2, 3, 4, 4), (4, 2, 3, 3, 3)
    found = counts(lambda x, w: ops.conv3d(x, w, upsample=2, activation="relu"), *shapes)
    assert found == counts(lambda x, w: functional.conv3d(functional.interpolate(x, scale_factor=2), w), *shapes)


def test_attention():
    """PyTorch has no formula for its fused attention on the CPU, so the GPU's runs on meta tensors."""

    def fused(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True, is_causal=True)[0]

    shapes = (2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 8)
    assert counts(lambda *qkv: ops.attention(*qkv, causal=True), *shapes) == counts(fused, *shapes, device="meta")
