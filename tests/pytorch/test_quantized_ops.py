"""quantize on tensors, and MXFP4 operands."""

import pytest
from tensors import assert_alike, assert_near, leaf, recorded_ops, torch, wide

import gpurt as rt
import gpurt.torch as ops
from gpurt.operands import mxfp4
from gpurt.torch import factors

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
RECIPES = [(FP8, None), (FP8, (1, 128)), ("float8_e5m2", [16, -1]), ("mxfp4", None)]


def decoded(blocks, scales):
    """The values [..., k] of MXFP4 blocks [..., k/2] or [..., k/32, 16], on the host."""
    pairs = blocks.cpu().long().view(*scales.shape, 16)
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    return (E2M1[codes].double() * 2.0 ** (wide(scales)[..., None] - 127)).flatten(-2)


def weights(device, form, *shape):
    """Random MXFP4 that is stored in this shape, as an operand [..., k, n], and then its values."""
    scales = torch.randint(121, 125, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8, device=device)
    blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8, device=device)
    given = blocks.flatten(-2) if form == "flat" else blocks
    operand = rt.Scaled.mxfp4(given, scales).mT if form in ("Scaled", "prepacked") else (given, scales, "mxfp4")
    if form == "prepacked":
        operand = operand.prepack()
        assert operand.data.dtype == "int8"
    return operand, decoded(blocks, scales).mT


def products(name, device, form):
    """One of the ops as a function of tokens [12, 64] alone, and its reference."""
    if name == "matmul":
        w, values = weights(device, form, 48, 64)
        return lambda x: ops.matmul(x, w), lambda x: x @ values
    up, up_values = weights(device, form, 3, 32, 64)
    ids = torch.arange(12) // 4
    if name == "ragged_dot":
        return lambda x: ops.ragged_dot(x, up, [4, 4, 4]), lambda x: (x[:, None] @ up_values[ids])[:, 0]
    down, down_values = weights(device, form, 3, 64, 32)
    routing = ids[:, None].to(device), torch.ones(12, 1, device=device)
    return (
        lambda x: ops.moe(x, up, down, *routing, activation="relu"),
        lambda x: ((x[:, None] @ up_values[ids]).relu() @ down_values[ids])[:, 0],
    )


@pytest.mark.parametrize("form", ["blocks", "flat", "Scaled", "compiled"])
@pytest.mark.parametrize("name", ["matmul", "ragged_dot", "moe"])
def test_mxfp4_weights_pass_a_gradient_on(torch_device, name, form):
    (ours, reference), x = products(name, torch_device, form), leaf(torch_device, 12, 64, dtype=BF16)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if form == "compiled" else ours
    assert_alike(ours, reference, x)
    assert_near(ours(x.detach()), reference(wide(x)), 2e-2)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["matmul", "ragged_dot", "moe"])
def test_prepacked_weights_pass_a_gradient_on(torch_device, prepacks_here, name, compiles):
    """A Scaled breaks the graph. The same code is compiled for other weights each time, and in either order."""
    for form in ("prepacked", "Scaled", "prepacked"):
        (ours, reference), x = products(name, torch_device, form), leaf(torch_device, 12, 64, dtype=BF16)
        ours = torch.compile(ours, backend="aot_eager") if compiles else ours
        assert_alike(ours, reference, x)
        assert_near(ours(x.detach()), reference(wide(x)), 2e-2)


@pytest.mark.parametrize("form", ["Scaled", "prepacked"])
def test_mxfp4_may_be_the_left_operand(torch_device, prepacks_here, form):
    w, values = weights(torch_device, form, 48, 64)
    assert_alike(lambda x: ops.matmul(w.mT, x), lambda x: values.mT @ x, leaf(torch_device, 64, 8, dtype=BF16))
    assert_alike(lambda x: ops.matmul(w, x), lambda x: values @ x, leaf(torch_device, 48, 8, dtype=BF16))


@pytest.mark.parametrize("name", ["matmul", "ragged_dot", "moe"])
def test_tuples_without_gradients_take_the_short_path(monkeypatch, name):
    (ours, reference), x = products(name, "cpu", "blocks"), torch.randn(12, 64, dtype=BF16)
    monkeypatch.delattr(factors, "as_factor")
    assert_near(ours(x), reference(wide(x)), 2e-2)


@pytest.mark.parametrize(("dtype", "block"), RECIPES)
def test_quantize_is_gpurts_own(torch_device, dtype, block):
    compiled = torch.compile(lambda x: ops.quantize(x, dtype, block=block), fullgraph=True, backend="aot_eager")
    for rows in (24, 37):  # The second compiles with a free number of rows.
        x = torch.randn(rows, 320, dtype=BF16, device=torch_device)
        expected = rt.quantize(x, dtype, block=block)
        for results in (ops.quantize(x, dtype, block=block), compiled(x)):
            for got, wanted in zip(results, map(torch.from_dlpack, (expected.data, expected.scale)), strict=True):
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
                assert torch.equal(got.float(), wanted.float())
                assert 1 in got.shape or got.stride() == wanted.stride()


@pytest.mark.parametrize(("dtype", "block"), RECIPES[1::2])
def test_opcheck(torch_device, dtype, block):
    with recorded_ops() as calls:
        ops.quantize(torch.randn(24, 256, device=torch_device), dtype, block=block)
    ((op, [arguments]),) = calls.items()
    torch.library.opcheck(op, arguments, test_utils="test_faketensor")


def test_quantize_and_a_product_replay_in_a_graph(torch_gpu):
    def both(x, w):
        tokens = *ops.quantize(x, FP8, block=(1, 128)), (1, 128)
        return ops.matmul(tokens, w.mT), ops.matmul(x, (*ops.quantize(w, "mxfp4"), "mxfp4"))

    with torch.cuda.stream(stream := torch.cuda.Stream(torch_gpu)):
        x, w = (torch.randn(rows, 256, dtype=BF16, device=torch_gpu) for rows in (32, 128))
        both(x, w)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results = both(x, w)
        x.normal_()
        w.normal_()
        graph.replay()
        for got, tolerance in zip(results, (0.05, 0.16), strict=True):
            assert_near(got, wide(x) @ wide(w).mT, tolerance)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("b", "message"),
    [
        ((zeros(8, 32), zeros(8, 3), "mxfp4"), r"\(8, 32\) and scales \(8, 3\)"),
        ((zeros(8, 4, 8), zeros(8, 2), "mxfp4"), r"\(8, 4, 8\) and scales \(8, 2\)"),
        ((zeros(8, 32), zeros(8, 2), "nvfp4"), "nvfp4"),
        ((zeros(8, 32).to(FP8), zeros(8, 2), "mxfp4"), "uint8"),
        ((zeros(8, 32), zeros(8, 2).float(), "mxfp4"), "float32"),
    ],
)
def test_bad_mxfp4_is_explained(b, message, needs_gradient):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.matmul(torch.ones(4, 64, dtype=BF16, requires_grad=needs_gradient), b)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("b", "message"),
    [
        ((zeros(8, 32).char(), zeros(8, 2), "mxfp4"), r"blocks .*\bint8.* uint8"),
        ((zeros(32, 8).char(), zeros(2, 8), (32, 1)), r"data is (torch.)?int8"),
        ((zeros(32, 8), zeros(2, 8), [32, 1]), r"data is (torch.)?uint8"),
        ((zeros(8, 32), zeros(8, 2), mxfp4.PREPACKED_NAME), r"blocks .*uint8.* int8"),
    ],
)
def test_bytes_are_never_taken_for_another_order(b, message, needs_gradient):
    with pytest.raises(TypeError, match=message):
        ops.matmul(torch.ones(4, 64, dtype=BF16, requires_grad=needs_gradient), b)


@pytest.mark.parametrize(
    ("x", "dtype", "block", "message"),
    [
        (torch.ones(2, 32, requires_grad=True), FP8, None, "x requires a gradient"),
        ([1.0], FP8, None, "x is a list"),
        (torch.ones(2, 40), "mxfp4", None, "multiple of 32"),
        (torch.ones(2, 32), "mxfp4", (1, 32), "neither block nor scale"),
        (torch.ones(2, 32), FP8, (0, 32), "each positive or -1"),
        (torch.ones(2, 32), FP8, (32,), "needs 2 extents"),
        (torch.ones(2, 32), BF16, None, "bfloat16"),
        (torch.ones(2, 32), None, None, "dtype is None"),
    ],
)
def test_bad_arguments_of_quantize_are_explained(x, dtype, block, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.quantize(x, dtype, block=block)
