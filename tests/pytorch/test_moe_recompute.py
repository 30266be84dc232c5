"""``gpurt.torch.moe(..., recompute=False)`` within autograd."""

import functools

import pytest
from tensors import assert_alike, leaf, names, recorded_ops, torch
from torch.utils.checkpoint import checkpoint

import gpurt.torch as ops

F = torch.nn.functional
WRAPPERS = {
    "eager": lambda function: function,
    "compiled": functools.partial(torch.compile, fullgraph=True, backend="aot_eager"),
    "checkpointed": lambda function: functools.partial(checkpoint, function, use_reentrant=False),
    "reentrant": lambda function: functools.partial(checkpoint, function, use_reentrant=True),
}


def operands(device, tokens, dtype=torch.bfloat16, gates=2):
    shapes = (tokens, 16), (4, 16, 24 * gates), (4, 24, 16), (tokens, 2)
    return torch.randint(-1, 5, (tokens, 2), device=device), [leaf(device, *each, dtype=dtype) for each in shapes]


def keeping(ids, **options):
    return lambda x, w_up, w_down, weights: ops.moe(x, w_up, w_down, ids, weights, recompute=False, **options)


@pytest.mark.parametrize("tokens", [9, 700])
@pytest.mark.parametrize(
    ("activation", "dtype"),
    [("swiglu", torch.bfloat16), ("relu2", torch.bfloat16), (("swiglu", 2), torch.float32)],
    ids=str,
)
def test_the_result_and_the_gradients(torch_device, tokens, activation, dtype):
    ids, leaves = operands(torch_device, tokens, dtype, gates=1 if activation == "relu2" else 2)

    def reference(x, w_up, w_down, weights):
        limit, (gate, up) = 2 if isinstance(activation, tuple) else torch.inf, (x @ w_up).chunk(2, -1)
        hidden = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        shares = (weights * (ids.cpu() == torch.arange(4)[:, None, None])).sum(2, keepdim=True)
        return (shares * (((x @ w_up).relu().square() if activation == "relu2" else hidden) @ w_down)).sum(0)

    assert_alike(keeping(ids, activation=activation), reference, *leaves)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_backward_pass_gives_the_same_bits(torch_device, wrapper):
    ids, leaves = operands(torch_device, 40)
    d_out = torch.randn_like(leaves[0])
    expected = torch.autograd.grad(keeping(ids)(*leaves), leaves, d_out)
    out = WRAPPERS[wrapper](keeping(ids))(*leaves)
    for _ in range(2):
        out.backward(d_out, retain_graph=True)
        for each, gradient in zip(leaves, expected, strict=True):
            assert torch.equal(each.grad, gradient)
            each.grad = None


def test_it_keeps_the_first_product_only_when_a_gradient_is_needed(torch_device):
    ids, leaves = operands(torch_device, 9)
    with recorded_ops() as calls:
        keeping(ids)(*(each.detach() for each in leaves))
        with torch.no_grad():
            keeping(ids)(*leaves)
    assert names(calls) == {"moe"}
    with recorded_ops() as calls, torch.autograd.set_multithreading_enabled(False):
        out = keeping(ids)(*leaves)
        assert out.grad_fn.saved_tensors[-1].shape == (18, 48)
        out.sum().backward()
    assert names(calls) == {"moe_forward", "moe_backward_kept"}


def test_the_released_operators_take_what_they_took(torch_device):
    ids, leaves = operands(torch_device, 9)
    x, w_up, w_down, weights = (each.detach() for each in leaves)
    inputs = x, None, None, w_up, None, None, w_down, None, None, ids, weights, None, None, "swiglu", "highest", None
    out = ops.moe(*leaves[:3], ids, leaves[3])
    assert torch.equal(torch.ops.gpurt.moe(*inputs), out)
    got = torch.ops.gpurt.moe_backward(x, [True] * 4 + [False] * 2, *inputs)
    assert all(map(torch.equal, got, torch.autograd.grad(out, leaves, x)))
