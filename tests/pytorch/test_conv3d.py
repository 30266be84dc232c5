"""The keywords that gpurt.torch.conv3d has beyond PyTorch's."""

import pytest
from tensors import names, recorded_ops, torch

import gpurt.torch as ops
from gpurt.torch.ops.conv3d import Convolution, convolve, convolve_transposed, in_pytorch

F = torch.nn.functional
LAST = torch.channels_last_3d
PADDING = ((2, 0), (1, 1), (1, 2))
MIXED = ("replicate", "zeros", "reflect")
OPTIONS = {"padding": PADDING, "padding_mode": MIXED, "upsample": (1, 2, 2), "activation": ("leaky_relu", 0.2)}


def operands(device, last=False, depth=3):
    """x, w, bias, history and residual."""
    shapes = (2, 8, depth, 3, 4), (8, 8, 3, 3, 3), (8,), (2, 8, 2, 6, 8), (2, 8, depth + 2, 6, 9)
    made = [torch.randn(shape, device=device) for shape in shapes]
    return [each.contiguous(memory_format=LAST) if last and each.ndim == 5 else each for each in made]


def fused(x, w, bias, history, residual, **changes):
    return ops.conv3d(x, w, bias, history=history, residual=residual, **OPTIONS | changes)


def reference(*tensors, modes=MIXED):
    x, w, bias, history, residual = (each.double() for each in tensors)
    x = torch.cat([history, x.repeat_interleave(2, 3).repeat_interleave(2, 4)], 2)
    for axis, mode in enumerate(modes):
        widths = [side for other in (2, 1, 0) for side in (PADDING[axis] if other == axis else (0, 0))]
        x = F.pad(x, widths, "constant" if mode == "zeros" else mode)
    return F.leaky_relu(F.conv3d(x, w, bias) + residual, 0.2)


def assert_close(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "modes", [MIXED, ("zeros", "circular", "replicate"), ("reflect", "replicate", "zeros")], ids="-".join
)
def test_results_gradients_and_memory_order(torch_device, last, modes):
    leaves = [each.requires_grad_() for each in operands(torch_device, last)]
    expected, options = reference(*leaves, modes=modes), Convolution(**OPTIONS | {"padding_mode": modes})
    with torch.no_grad():
        results = [fused(*leaves, padding_mode=modes)]
    results += fused(*leaves, padding_mode=modes), in_pytorch(*leaves[:3], options, *leaves[3:])
    for y in results:
        assert_close(y, expected)
        assert y.is_contiguous(memory_format=LAST if last else torch.contiguous_format)
    dy = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, leaves, dy)
    for y in results[1:]:
        for pair in zip(torch.autograd.grad(y, leaves, dy.float()), wanted, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("tracked", [3, 4], ids=["history", "residual"])
def test_either_addition_alone_gets_its_gradient(tracked):
    given = operands("cpu")
    given[tracked].requires_grad_()
    assert_close(*(torch.autograd.grad(each(*given).sum(), given[tracked])[0] for each in (fused, reference)))


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("last", [False, True])
def test_the_memory_order_asked_for_is_exact(last, tracked):
    x, w, bias, history, residual = operands("cpu", not last)
    y = convolve(x, w.requires_grad_(tracked), bias, Convolution(**OPTIONS), last, history, residual)
    for each in (y, convolve_transposed(x, w, bias, (2, 0, 0, 1, 1), last)):
        assert each.is_contiguous(memory_format=LAST if last else torch.contiguous_format)


def test_without_gradients_it_is_one_op(torch_device):
    with recorded_ops() as calls:
        fused(*operands(torch_device))
    assert names(calls) == {"conv3d_fused"}
    ((op, (arguments, *_)),) = calls.items()
    torch.library.opcheck(op, arguments)


@pytest.mark.parametrize("tracked", [False, True])
def test_it_compiles_whole_for_any_depth(torch_device, tracked):
    targets = []

    def backend(graph, inputs):
        targets.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    compiled = torch.compile(fused, backend=backend, fullgraph=True, dynamic=True)
    for depth in (5, 7):
        given = [each.requires_grad_(tracked) for each in operands(torch_device, depth=depth)]
        assert_close(compiled(*given), reference(*given))
    assert len(targets) == 1
    assert [each for each in targets[0] if "gpurt" in each] == [f"gpurt.conv3d{'' if tracked else '_fused'}.default"]


@pytest.mark.parametrize("tracked", [False, True])
def test_autocast_casts_history_and_residual(torch_device, tracked):
    given = [each.requires_grad_(tracked) for each in operands(torch_device)]
    with torch.autocast(torch.device(torch_device).type, torch.bfloat16):
        results = fused(*given), in_pytorch(*given[:3], Convolution(**OPTIONS), *given[3:])
    for y in results:
        assert y.dtype == torch.bfloat16
        torch.testing.assert_close(y.double(), reference(*given), rtol=0.03, atol=0.3)


def test_operands_without_a_batch():
    given = operands("cpu")
    single = [each if i in (1, 2) else each[0] for i, each in enumerate(given)]
    assert_close(fused(*single), reference(*given)[0])
    assert_close(in_pytorch(*single[:3], Convolution(**OPTIONS), *single[3:]), reference(*given)[0])


@pytest.mark.parametrize("casts", [False, True])
def test_out_may_be_a_strided_slice(torch_device, casts):
    x, w, bias, *_ = operands(torch_device, last=True)
    dtype = torch.bfloat16 if casts else torch.float32
    whole = torch.full((2, 4, 3, 3, 8), torch.nan, dtype=dtype, device=torch_device).contiguous(memory_format=LAST)
    with torch.autocast(torch.device(torch_device).type, torch.bfloat16, enabled=casts):
        for phase in range(2):
            out = whole[..., phase::2]
            assert convolve(x, w[phase::2], bias[phase::2], Convolution(padding=1), True, out=out) is out
    expected = F.conv3d(x, w, bias, padding=1).unflatten(1, (4, 2)).permute(0, 1, 3, 4, 5, 2).flatten(4)
    torch.testing.assert_close(whole.float(), expected, rtol=0.03, atol=0.3)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"history": torch.ones(2, 8, 2, 3, 4)}, ValueError, r"history has shape .* \(2, 8, frames, 6, 8\)"),
        ({"history": torch.ones(2, 8, 2, 6, 8).half()}, TypeError, "but history is"),
        ({"residual": torch.ones(1, 8, 1, 1, 1)}, ValueError, r"residual has shape .* \(2, 8, 5, 6, 9\)"),
        ({"residual": 1.0}, TypeError, "residual is a float"),
        ({"padding": ((1, 1, 1), 0, 0)}, ValueError, "padding is"),
        ({"padding": (5, 0, 0), "padding_mode": "reflect"}, ValueError, "to reflect"),
        ({"padding_mode": ["zeros", "reflect"]}, ValueError, "padding_mode is"),
        ({"upsample": 0}, ValueError, "upsample is 0"),
        ({"activation": "tanh"}, ValueError, "activation"),
    ],
)
def test_bad_keywords_are_named(changes, error, message, tracked):
    x, w, bias, history, residual = operands("cpu")
    with pytest.raises(error, match=message):
        ops.conv3d(x, w.requires_grad_(tracked), bias, **OPTIONS | {"history": history, "residual": residual} | changes)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("tracked", ["x w bias residual", "w", "x bias", "residual"])
def test_an_eager_training_step_under_autocast(torch_device, last, tracked):
    x, w, bias, *_ = operands(torch_device, last)
    given = {"x": x, "w": w, "bias": bias, "residual": torch.randn_like(x).bfloat16()}
    given = {
        name: each.bfloat16().to(each.dtype).requires_grad_(name in tracked.split()) for name, each in given.items()
    }
    (x, w, bias, residual), leaves = given.values(), [given[name] for name in tracked.split()]
    expected = F.conv3d(x.double(), w.double(), bias.double(), padding=1) + residual.double()
    with torch.autocast(x.device.type, torch.bfloat16):
        y = ops.conv3d(x, w, bias, padding=1, residual=residual)
    assert y.grad_fn.name() == "gpurt_conv3d_stepBackward"
    dy = torch.randn(y.shape, device=x.device).bfloat16()
    wanted = torch.autograd.grad(expected, leaves, dy.double())
    for creates_graph in (False, True):
        found = torch.autograd.grad(y, leaves, dy, retain_graph=True, create_graph=creates_graph)
        for got, exact in zip((y, *found), (expected, *wanted), strict=True):
            assert (got.double() - exact).norm() < 2**-8 * exact.norm()
        assert [each.dtype for each in found] == [each.dtype for each in leaves]


@pytest.mark.parametrize("creates_graph", [False, True])
def test_a_transposed_training_step_under_autocast(torch_device, creates_graph):
    shapes, options = ((2, 8, 3, 3, 4), (8, 8, 2, 3, 2), (16,)), {"stride": 2, "output_padding": (0, 1, 0), "groups": 2}
    leaves = [torch.randn(shape, device=torch_device).bfloat16().float().requires_grad_() for shape in shapes]
    expected = F.conv_transpose3d(*(each.double() for each in leaves), **options)
    with torch.autocast(torch_device.type, torch.bfloat16):
        y = ops.conv_transpose3d(*leaves, **options)
    assert y.grad_fn.name() == "gpurt_conv3d_stepBackward"
    found = torch.autograd.grad(y, leaves, dy := torch.randn_like(y), create_graph=creates_graph)
    for got, exact in zip((y, *found), (expected, *torch.autograd.grad(expected, leaves, dy.double())), strict=True):
        assert (got.double() - exact).norm() < 2**-8 * exact.norm()


def test_a_gradient_penalty_under_autocast_reaches_the_wide_weights(torch_device):
    x, w = (each.bfloat16().float().requires_grad_() for each in operands(torch_device)[:2])

    def penalty(y):
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)[0]

    with torch.autocast(x.device.type, torch.bfloat16):
        y = ops.conv3d(x, w)
    expected = penalty(F.conv3d(x.double(), w.double()))
    assert (penalty(y) - expected).norm() < 2**-6 * expected.norm()


def test_a_wrong_option_is_not_taken_for_an_equal_right_one():
    x, w = operands("cpu")[:2]
    ops.conv3d(x, w, activation=("leaky_relu", 1.0))
    with pytest.raises(TypeError, match="must be a number"):
        ops.conv3d(x, w, activation=("leaky_relu", True))
    with pytest.raises(TypeError, match="groups must be an integer"):
        ops.conv_transpose3d(x.requires_grad_(), w, dilation=3, groups=1.0)
    assert_close(ops.conv_transpose3d(x, w, dilation=3), F.conv_transpose3d(x, w, dilation=3))


@pytest.mark.parametrize("create_graph", [False, True])
def test_under_autocast_the_weights_may_change_between_the_passes(torch_device, create_graph):
    x, w = (each.requires_grad_() for each in operands(torch_device)[:2])
    with torch.autocast(torch_device.type, torch.bfloat16):
        y = ops.conv3d(x, w).float().sum()
    (expected,) = torch.autograd.grad(y, x, retain_graph=True)
    with torch.no_grad():
        w *= 3
    (found,) = torch.autograd.grad(y, x, create_graph=create_graph)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
