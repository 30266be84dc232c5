"""gpurt.torch's norms against torch.nn.functional in float64."""

import functools

import pytest
from tensors import torch

import gpurt.torch as ops
from gpurt.torch.ops import group_norm, rms_norm

functional = torch.nn.functional


def stock_group_norm(x, weight, bias):
    return functional.group_norm(x, 4, weight, bias, 1e-5)


def stock_rms_norm(x, weight, bias):
    return (functional.rms_norm(x.movedim(1, -1), x.shape[1:2], weight, 1e-6) + bias).movedim(-1, 1)


def grouped(function):
    return lambda x, *parameters, **options: function(x, 4, *parameters, **options)


NORMS = {
    "group": (grouped(ops.group_norm), stock_group_norm),
    "rms": (functools.partial(ops.rms_norm, axis=1), stock_rms_norm),
}
IN_PYTORCH = {
    "group in pytorch": (grouped(group_norm.in_pytorch), stock_group_norm),
    "rms in pytorch": (functools.partial(rms_norm.in_pytorch, axis=1), stock_rms_norm),
}
BOTH = pytest.mark.parametrize(("norm", "stock"), NORMS.values(), ids=NORMS)
ALL = pytest.mark.parametrize(("norm", "stock"), (NORMS | IN_PYTORCH).values(), ids=[*NORMS, *IN_PYTORCH])


def leaves(device, shape=(2, 16, 2, 4, 6), last=True, dtype=torch.float32):
    x = torch.randn(shape, device=device, dtype=dtype)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    return [each.requires_grad_() for each in (x, *torch.randn(2, shape[1], device=device).unbind())]


def assert_same_with_gradients(function, reference, given, tolerance=2e-5):
    exact = [each.detach().double().contiguous().requires_grad_() for each in given]
    got, expected = function(*given), reference(*exact)
    dy = torch.randn(got.shape, device=got.device, dtype=got.dtype)
    mine, theirs = torch.autograd.grad(got, given, dy), torch.autograd.grad(expected, exact, dy.double())
    for each, wanted in zip((got, *mine), (expected, *theirs), strict=True):
        torch.testing.assert_close(each.double(), wanted, rtol=0, atol=tolerance * wanted.abs().max().item())
    return got, mine


@BOTH
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(3, 16), (2, 16, 5), (2, 16, 1, 4, 6), (1, 16, 2, 3, 2, 2)], ids=str)
def test_results_and_gradients_keep_the_memory_order(torch_device, norm, stock, shape, last):
    given = leaves(torch_device, shape, last)
    fused = functools.partial(norm, activation="silu")
    y, (dx, _, _) = assert_same_with_gradients(fused, lambda *each: functional.silu(stock(*each)), given)
    for each in (y, dx):
        assert (each.movedim(1, -1) if last else each).is_contiguous()


@BOTH
def test_a_result_is_no_view_and_is_not_saved(torch_device, norm, stock):
    given = leaves(torch_device)
    y, _ = assert_same_with_gradients(lambda *each: norm(*each).relu_(), lambda *each: stock(*each).relu(), given)
    assert y._base is None
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda each: each):
        norm(*given, activation="silu")
    assert sum(saved) < 1.2 * y.numel()


@BOTH
def test_saved_tensors_may_come_back_in_another_order(torch_device, norm, stock):
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().contiguous(), lambda each: each):
        assert_same_with_gradients(norm, stock, leaves(torch_device))


@BOTH
@pytest.mark.parametrize("after", [torch.sum, lambda y: torch.cat([y * 2, y], 1)], ids=["sum", "cat"])
def test_dy_may_be_expanded_or_a_slice(torch_device, norm, stock, after):
    mine, theirs = (
        (lambda *each: after(norm(*each, activation=("leaky_relu", 0.3)))),
        (lambda *each: after(functional.leaky_relu(stock(*each), 0.3))),
    )
    assert_same_with_gradients(mine, theirs, leaves(torch_device))


@ALL
def test_scale_and_shift(torch_device, norm, stock):
    def fused(x, weight, bias, scale, shift):
        return norm(x, weight, bias, scale=scale, shift=shift, activation="gelu")

    def reference(x, weight, bias, scale, shift):
        enlarged = functional.interpolate(scale, x.shape[2:])
        return functional.gelu(stock(x, weight, bias) * enlarged + shift, approximate="tanh")

    given = [*leaves(torch_device), *(leaves(torch_device, each)[0] for each in [(2, 16, 1, 2, 2), (2, 16, 1, 1, 1)])]
    y, _ = assert_same_with_gradients(fused, reference, given)
    assert y.movedim(1, -1).is_contiguous()
    with torch.no_grad():
        torch.testing.assert_close(fused(*given), y)
    with pytest.raises(ValueError, match="each extent must divide"):
        fused(*given[:3], given[3].repeat(1, 1, 1, 1, 2), given[4])


@BOTH
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_autocast_changes_no_type(torch_device, norm, stock, out_dtype):
    given = leaves(torch_device, dtype=torch.float16)
    with torch.autocast(torch_device.type, torch.bfloat16):
        y, gradients = assert_same_with_gradients(functools.partial(norm, out_dtype=out_dtype), stock, given, 1e-3)
    assert [each.dtype for each in (y, *gradients)] == [out_dtype or torch.float16, *(each.dtype for each in given)]


@BOTH
def test_a_double_backward(torch_device, norm, stock):
    def penalised(function, x, weight, bias):
        y = function(x, weight * x.mean(), bias)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

    mine = functools.partial(penalised, functools.partial(norm, activation="silu"))
    theirs = functools.partial(penalised, lambda *each: functional.silu(stock(*each)))
    assert_same_with_gradients(mine, theirs, leaves(torch_device), 1e-4)


@BOTH
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(torch_device, norm, stock, dynamic):
    def layer(x, weight, bias):
        y = norm(x, weight, bias, activation=("leaky_relu", 0.3))
        return norm(y, weight, bias, shift=x, activation="silu")

    def reference(x, weight, bias):
        return functional.silu(stock(functional.leaky_relu(stock(x, weight, bias), 0.3), weight, bias) + x)

    compiled, given = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=dynamic), leaves(torch_device)
    y, _ = assert_same_with_gradients(compiled, reference, given)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*given), y)


@pytest.mark.parametrize(("name", "number"), [("group_norm", 4), ("rms_norm", 1)])
@pytest.mark.parametrize("last", [False, True])
def test_the_fakes_match_the_kernels(torch_device, name, number, last):
    x, weight, bias = leaves(torch_device, (1, 16, 1, 4, 6), last)
    options, find = (number, 1e-5, "silu", None), functools.partial(getattr, torch.ops.gpurt)
    for each in (name, f"{name}_with_statistics"):
        torch.library.opcheck(find(each), (x, weight, bias, None, None, *options, None))
    with torch.no_grad():
        y, statistics = find(f"{name}_with_statistics")(x, None, bias, None, None, *options, None)
    torch.library.opcheck(find(f"{name}_backward"), (y, statistics, x.detach(), None, bias.detach(), *options))


@BOTH
def test_bad_arguments_get_gpurts_errors(torch_device, norm, stock):
    x, weight, bias = leaves(torch_device)
    with pytest.raises(ValueError, match=r"weight has shape \(8,\)"):
        norm(x, weight[:8], bias)
    with pytest.raises(TypeError, match="x is float64"):
        norm(x.double())
    with pytest.raises(TypeError, match=r"pass a torch\.Tensor"):
        norm(x, [1.0] * 16)
