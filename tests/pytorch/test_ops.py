"""Each op's results and gradients, against plain PyTorch in double precision."""

import numpy as np
import pytest
from tensors import TOLERANCE, assert_alike, assert_near, leaf, torch, wide

import gpurt as rt
import gpurt.torch as ops

F = torch.nn.functional
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
SIZES = [19, 0, 30]
types = pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)


def by_groups(lhs, rhs, bias=None):
    parts = [rows @ rhs[g] + (0 if bias is None else bias[g]) for g, rows in enumerate(lhs[:49].split(SIZES))]
    return F.pad(torch.cat(parts), (0, 0, 0, len(lhs) - 49))


@types
@pytest.mark.parametrize("stored", ["kn", "nk"])
def test_ragged_dot(torch_device, dtype, stored):
    lhs, bias = leaf(torch_device, 52, 24, dtype=dtype), leaf(torch_device, 3, 40)
    rhs = (
        leaf(torch_device, 3, 24, 40, dtype=dtype) if stored == "kn" else leaf(torch_device, 3, 40, 24, dtype=dtype).mT
    )
    sizes = SIZES if stored == "kn" else torch.tensor(SIZES, device=torch_device)
    assert_alike(lambda a, b, c: ops.ragged_dot(a, b, sizes, bias=c), by_groups, lhs, rhs, bias)
    assert torch.autograd.grad(ops.ragged_dot(lhs, rhs, sizes).sum(), rhs)[0].stride() == rhs.stride()


@types
def test_ragged_dot_that_splits_k(torch_device, dtype):
    def reference(a, b):
        return torch.stack([x @ y for x, y in zip(a[:, :49].split(SIZES, 1), b[:49].split(SIZES), strict=True)])

    operands = leaf(torch_device, 24, 52, dtype=dtype), leaf(torch_device, 52, 40, dtype=dtype)
    assert_alike(lambda a, b: ops.ragged_dot(a, b, SIZES, out_dtype="float32"), reference, *operands)


@pytest.mark.parametrize("form", ["tuple", "Scaled"])
def test_fp8_weights_pass_a_gradient_on(torch_device, form):
    codes, scale = torch.randn(3, 32, 48, device=torch_device).to(FP8), torch.rand(3, 1, 3, device=torch_device)
    rhs, values = (codes, scale, (1, -1, 16)), wide(codes.float()) * wide(scale).repeat_interleave(16, 2)
    rhs, lhs = rt.Scaled(*rhs) if form == "Scaled" else rhs, leaf(torch_device, 52, 32, dtype=BF16)
    assert_alike(lambda a: ops.ragged_dot(a, rhs, SIZES), lambda a: by_groups(a, values), lhs)
    columns = torch.rand(48, device=torch_device)
    weights = wide(codes[0].float()) * wide(columns)
    assert_alike(lambda a: ops.matmul(a, (codes[0], columns)), lambda a: a @ weights, lhs)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((9, 8), (8, 5)),
        ((2, 3, 9, 8), (8, 5)),
        ((2, 1, 9, 8), (3, 8, 5)),
        ((8,), (3, 8, 5)),
        ((3, 9, 8), (8,)),
        ((8,), (8,)),
    ],
)
def test_matmul_has_numpy_s_shapes(torch_device, a, b):
    assert_alike(ops.matmul, torch.matmul, leaf(torch_device, *a), leaf(torch_device, *b))


@pytest.mark.parametrize(
    ("activation", "dtype", "alpha"), [("relu", torch.float32, 2), ("gelu", BF16, 0.5), (None, torch.complex64, 1 + 2j)]
)
def test_matmul_s_epilogue(torch_device, activation, dtype, alpha):
    function = {"relu": F.relu, "gelu": lambda x: F.gelu(x, approximate="tanh"), None: lambda x: x}[activation]
    assert_alike(
        lambda a, b, bias, c: ops.matmul(a, b, bias=bias, c=c, alpha=alpha, beta=-alpha, activation=activation),
        lambda a, b, bias, c: function(alpha * (a @ b - c) + bias),
        *(leaf(torch_device, *shape, dtype=dtype) for shape in [(2, 9, 8), (8, 16), (16,), (9, 1)]),
    )


def test_matmul_to_fp8(torch_device):
    a, b = (torch.randn(32, 32, device=torch_device, dtype=BF16) for _ in range(2))
    for out_scale in (None, 0.25):
        data, scale = ops.matmul(a, b, out_dtype=FP8, out_scale=out_scale)
        assert data.dtype is FP8
        assert out_scale in (None, scale.item())
        assert_near(data.float() * scale, wide(a) @ wide(b), 0.05)


@types
def test_moe(torch_device, dtype):
    ids = torch.randint(-1, 5, (21, 2), device=torch_device)

    def reference(x, w_up, w_down, weights, bias_up, bias_down):
        gate, up = (x @ w_up + bias_up[:, None]).chunk(2, -1)
        shares = (weights * (ids.cpu() == torch.arange(4)[:, None, None])).sum(2, keepdim=True)
        return (shares * ((F.silu(gate) * up) @ w_down + bias_down[:, None])).sum(0)

    shapes = (21, 16), (4, 16, 48), (4, 24, 16), (21, 2), (4, 48), (4, 16)
    assert_alike(
        lambda x, up, down, weights, b, c: ops.moe(x, up, down, ids, weights, bias_up=b, bias_down=c),
        reference,
        *(leaf(torch_device, *shape, dtype=dtype, scale=0.5) for shape in shapes),
    )


@types
@pytest.mark.parametrize("uses", ["result", "stats", "both"])
def test_attention(torch_device, dtype, uses):
    def combine(out, stats):
        return {"result": out, "stats": stats, "both": out * stats[..., None]}[uses]

    def reference(q, k, v):
        k, v, place = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), torch.arange(40)
        hidden = (
            (place > place[:, None])
            | (place < place[:, None] - 30)
            | (place >= torch.tensor([40, 35]).view(2, 1, 1, 1))
        )
        scores = (0.3 * q @ k.mT).masked_fill(hidden, -torch.inf)
        return combine(scores.softmax(-1) @ v, scores.logsumexp(-1))

    options = {"causal": True, "scale": 0.3, "window": (30, None), "lengths": (None, [40, 35]), "return_stats": True}
    q, k, v = (leaf(torch_device, 2, 40, heads, 32, dtype=dtype).transpose(1, 2) for heads in (4, 2, 2))
    assert_alike(lambda *operands: combine(*ops.attention(*operands, **options)), reference, q, k, v)
    assert ops.attention(q, k, v).transpose(1, 2).is_contiguous()


def test_dropout_follows_the_generator_and_drops_alike_in_both_passes(torch_device):
    q, k = (leaf(torch_device, 1, 1, 32, 32, dtype=BF16, scale=0.3) for _ in range(2))
    v = torch.eye(32, device=torch_device, dtype=BF16)[None, None].requires_grad_()  # the result is then the weights

    def weights(seed):
        torch.manual_seed(seed)
        with rt.prefer(rt.attention, "portable"):
            return ops.attention(q, k, v, dropout=0.5)

    assert torch.equal(weights(1), weights(1))
    assert torch.equal(*(ops.attention(q, k, v, dropout=0.5, seed=seed) for seed in (np.int64(-1), 2**64 - 1)))
    assert not torch.equal(weights(1), weights(2))
    assert_near(torch.autograd.grad(kept := weights(3), v, v.detach())[0], kept.mT, TOLERANCE[BF16])


def test_top_k(torch_device):
    x = leaf(torch_device, 5, 70, 3)
    assert_alike(lambda x: ops.top_k(x, 4, axis=-2, largest=False)[0], lambda x: x.topk(4, 1, False)[0], x)
    assert torch.equal(ops.top_k(x, 2)[1], x.topk(2)[1])


@types
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 8, 5, 6, 7), (16, 8, 3, 3, 3), {"padding": 1}),
        (
            (2, 4, 7, 6, 9),
            (6, 2, 2, 1, 3),
            {"stride": (2, 1, 3), "dilation": (2, 1, 1), "groups": 2, "padding": (1, 0, 2)},
        ),
        ((3, 5, 6, 7), (4, 3, 2, 3, 4), {"padding": "same"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv3d(torch_device, dtype, x, w, options):
    operands = (leaf(torch_device, *shape, dtype=dtype) for shape in (x, w, w[:1]))
    assert_alike(lambda *each: ops.conv3d(*each, **options), lambda *each: F.conv3d(*each, **options), *operands)


@types
@pytest.mark.parametrize(
    ("w", "options"),
    [
        ((8, 8, 2, 2, 2), {"stride": 2}),
        ((8, 3, 3, 3, 1), {"stride": (2, 3, 1), "padding": (1, 1, 0), "output_padding": (1, 2, 0), "groups": 2}),
        ((8, 4, 2, 2, 2), {"dilation": 3, "output_padding": (2, 0, 1), "padding": 1}),
    ],
)
def test_conv_transpose3d(torch_device, dtype, w, options):
    shapes = (2, 8, 3, 4, 5), w, (w[1] * options.get("groups", 1),)
    assert_alike(
        lambda *each: ops.conv_transpose3d(*each, **options),
        lambda *each: F.conv_transpose3d(*each, **options),
        *(leaf(torch_device, *shape, dtype=dtype) for shape in shapes),
    )


@pytest.mark.parametrize("last", [(False, False), (True, False), (False, True)])
def test_convolutions_keep_pytorch_s_layouts(torch_device, last):
    orders = [torch.channels_last_3d if each else torch.contiguous_format for each in (*last, any(last))]
    x, w = (leaf(torch_device, 8, 8, 3, 3, 3).contiguous(memory_format=order) for order in orders[:2])
    for op in (ops.conv3d, ops.conv_transpose3d):
        y = op(x, w, padding=1)
        assert y.is_contiguous(memory_format=orders[2])
        assert [each.stride() for each in torch.autograd.grad(y.sum(), (x, w))] == [x.stride(), w.stride()]


@pytest.mark.parametrize(
    ("ours", "reference", "shapes"),
    [
        (ops.conv3d, F.conv3d, [(1, 2, 4, 4, 4), (3, 2, 2, 2, 2), (3,)]),
        (lambda a, b, c: ops.ragged_dot(a, b, SIZES, bias=c), by_groups, [(52, 4), (3, 4, 5), (3, 5)]),
        (lambda a, b, c: ops.matmul(a, b, bias=c), lambda a, b, c: a @ b + c, [(2, 3, 4), (4, 5), (5,)]),
    ],
    ids=["conv3d", "ragged_dot", "matmul"],
)
def test_second_derivatives(torch_device, ours, reference, shapes):
    def penalty(op):
        def gradients(*operands):
            found = torch.autograd.grad(op(*operands).square().sum(), operands, create_graph=True)
            return torch.cat([each.flatten() for each in found])

        return gradients

    assert_alike(penalty(ours), penalty(reference), *(leaf(torch_device, *shape) for shape in shapes))


def ones(*shape, needs_gradient=False, dtype=torch.float32):
    return torch.ones(shape).to(dtype).requires_grad_(needs_gradient)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.attention(*[ones(1, 1, 2, 8)] * 3, mask=ones(2, 2, needs_gradient=True)),
            "mask requires a gradient",
        ),
        (lambda: ops.matmul(ones(2, 2), (ones(2, 2, dtype=FP8), ones(needs_gradient=True))), "b's scale requires"),
        (
            lambda: ops.matmul(ones(2, 2), rt.Scaled(ones(2, 2, dtype=FP8), ones(needs_gradient=True))),
            "b's scale requires",
        ),
        (lambda: ops.matmul(ones(2, 2, needs_gradient=True), ones(2, 2), out_dtype=FP8), "an fp8 result cannot"),
        (
            lambda: ops.ragged_dot(ones(2, 2), ones(1, 2, 2, dtype=FP8, needs_gradient=True), [2]),
            "rhs, in fp8, requires",
        ),
        (lambda: ops.ragged_dot(ones(2, 2), ones(1, 2, 2), [3]), "add up to 3"),
        (lambda: ops.ragged_dot(ones(2), ones(), [2]), r"lhs has shape \(2,\)"),
        (lambda: ops.ragged_dot([[1.0]], ones(1, 1, 1), [1]), "lhs is a list"),
        (lambda: ops.matmul(ones(2, 3, 4), ones(3, 4, 5)), "do not broadcast"),
        (lambda: ops.moe(ones(2), ones(2), ones(2), ones(2), ones(2)), "swiglu needs"),
        (lambda: ops.attention(ones(2), ones(2), ones(2)), "each must be"),
        (lambda: ops.attention(*[ones(1, 1, 2, 8)] * 3, lengths=([3], None)), "from 0 to 2"),
        (lambda: ops.top_k(ones(3), -1), "k is -1"),
        (lambda: ops.conv3d(ones(1, 1, 1, 1, 1), ones(1, 1, 5, 1, 1)), "the filter spans"),
        (lambda: ops.conv3d(ones(1, 1, 1, 1, 1), ones(1, 1, 1, 1, 1), stride=0), "stride is 0"),
        (lambda: ops.conv3d(ones(1, 1, 1, 1, 1), ones(1, 1, 1, 1, 1), stride=2, padding="same"), "a stride of 1"),
        (lambda: ops.conv_transpose3d(ones(1, 2, 1, 1, 1), ones(1, 1, 1, 1, 1)), "input has 2 channels"),
        (lambda: ops.conv_transpose3d(*[ones(1, 1, 1, 1, 1)] * 2, output_padding=1), "less than the stride"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(("value", "incoming"), [(2**-10, 1e5), (2**10, 1e-9)], ids=["large", "small"])
@pytest.mark.parametrize("out_dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("op", ["matmul", "ragged_dot"])
def test_an_incoming_gradient_keeps_its_range(torch_device, op, out_dtype, value, incoming):
    a, b = (torch.full((16, 16), value, dtype=torch.float16, device=torch_device, requires_grad=True) for _ in "ab")
    bias = leaf(torch_device, 1, 16)
    operands = (a, b) if op == "matmul" else (a, b[None], [16])
    out = getattr(ops, op)(*operands, bias=bias, out_dtype=out_dtype)
    out.backward(d_out := torch.full_like(out, incoming))
    total = 16 * d_out[0, 0].item()
    for operand, expected in ((a, total * value), (b, total * value), (bias, total)):
        torch.testing.assert_close(operand.grad, torch.full_like(operand, expected), rtol=2**-10, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
def test_an_incoming_gradient_keeps_its_precision(torch_device, dtype):
    a, b = leaf(torch_device, 1, 1, dtype=dtype), torch.full((1, 2), 3, dtype=dtype, device=torch_device)
    ops.matmul(a, b, out_dtype=torch.float32).backward(torch.tensor([[1 + 2**-13, -1]], device=torch_device))
    assert a.grad.item() == 3 * 2**-13


def test_gradients_are_summed_before_they_are_rounded(torch_device):
    a, bias, c = leaf(torch_device, 2, 1, dtype=torch.float16), leaf(torch_device, 1), leaf(torch_device, 2, 2, 1)
    b = torch.tensor([[[8]], [[-7]]], dtype=torch.float16, device=torch_device)
    out = ops.matmul(a, b, bias=bias, c=c, beta=4)
    out.backward(torch.full_like(out, 2**15))
    assert [each.grad.unique().tolist() for each in (a, bias, c)] == [[2**15], [2**17], [2**17]]


@pytest.mark.parametrize(("incoming", "spread"), [(1e6, 2**-8), (1e-8, 2**12)], ids=["large", "small"])
def test_the_gradient_of_the_stats_keeps_its_range(torch_device, incoming, spread):
    q = torch.zeros(1, 1, 4, 16, dtype=torch.float16, device=torch_device, requires_grad=True)
    k = torch.full_like(q, spread)
    stats = ops.attention(q, k, k, scale=4, return_stats=True)[1]
    stats.backward(torch.full_like(stats, incoming))
    torch.testing.assert_close(q.grad, torch.full_like(q, 4 * incoming * spread), rtol=2**-9, atol=0)
