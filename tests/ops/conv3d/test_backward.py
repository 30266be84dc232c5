import numpy as np
import pytest
from convolutions import TO_NCDHW, channels_first_in_memory, check_gradients, gradients, random_geometry, skip_on_hopper
from matmul_support import assert_close, sum_error
from support import BF16, normal, poisoned

import gpurt as rt
from gpurt.ops.conv3d import slabs
from gpurt.ops.conv3d.backward_data.pieces import Pieces
from gpurt.ops.conv3d.bias_gradient import bias_gradient


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=["bf16", "f16", "f32"])
def test_types(convolver, dtype):
    skip_on_hopper(convolver, dtype is np.float32)
    check_gradients(convolver, (2, 4, 7, 9, 24), (136, 3, 3, 3, 24), dtype, padding=1)


@pytest.mark.parametrize("part", range(3))
@pytest.mark.full
def test_random_geometries(convolver, part):
    rng = np.random.default_rng(part)
    for seed in range(7 if convolver[0].internal.is_small else 12):
        *shapes, options = random_geometry(rng, thin=convolver[1] != "hopper")
        options["layout"] = str(rng.choice(["NDHWC", "NCDHW"]))
        check_gradients(convolver, *shapes, bias=True, first=rng.random() < 0.5, seed=seed, **options)


def test_a_long_sum_is_split(convolver):
    check_gradients(convolver, (3, 5, 12, 13, 8), (24, 1, 2, 1, 8), bias=True)


@pytest.mark.parametrize(("width", "padding"), [(6, 0), (7, 0), (6, 1), (6, 2)])
def test_a_filter_that_equals_its_stride(convolver, width, padding):
    options = {"stride": 2, "padding": [(0, 0), (0, 0), (padding, padding)]}
    check_gradients(convolver, (2, 4, 4, width, 16), (24, 2, 2, 2, 16), bias=True, **options)


def test_phases_multiply_no_zeros_and_adjacent_ones_merge(device):
    def pieces(taps, padding):
        x, w = (1, 8, 8, 8, 16), rt.empty((16, taps, taps, taps, 16), BF16, device)
        plan = rt.plan(
            rt.conv3d_backward_data, rt.empty((1, 4, 4, 4, 16), BF16, device), w, x, stride=2, padding=padding
        )
        problem = plan.internal.problem
        return [each.w.shape for each in Pieces(problem, problem.output.spec, at_once=False).problems]

    assert sum(map(np.prod, pieces(3, 1))) == 16 * 27 * 16
    assert pieces(2, 0) == [(32, 1, 1, 1, 16)] * 4


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((0, 2, 2, 2, 8), (8, 1, 1, 1, 8)),
        ((1, 2, 2, 2, 8), (0, 1, 1, 1, 8)),
        ((1, 2, 2, 2, 0), (8, 2, 1, 1, 0)),
        ((1,) * 5,) * 2,
    ],
)
def test_edges(convolver, x, w):
    skip_on_hopper(convolver, 0 in x + w)
    check_gradients(convolver, x, w, bias=True)


@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
def test_slabs_meet_without_seams(convolver, monkeypatch, forget, padding_mode):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1500)
    options = {"stride": (1, 2, 1), "padding": [(4, 0), (1, 1), (0, 4)], "padding_mode": padding_mode}
    check_gradients(convolver, (2, 3, 5, 3, 8), (8, 2, 3, 2, 8), bias=True, first=True, **options)


@pytest.mark.parametrize("operand", ["x", "w", "dy", "dx", "dw"])
@pytest.mark.parametrize("view", [np.s_[..., 8:16], np.s_[::-1, :, ::-1, :, 1:17:2]], ids=["padded", "scattered"])
def test_any_strides(convolver, operand, view):
    device, impl = convolver
    shapes = {
        "x": (2, 4, 5, 6, 8),
        "w": (8, 2, 2, 2, 8),
        "dy": (2, 3, 4, 5, 8),
        "dx": (2, 4, 5, 6, 8),
        "dw": (8, 2, 2, 2, 8),
    }
    values = {name: normal(shape, BF16, seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays = {name: rt.asarray(each.copy(), device=device) for name, each in values.items()}
    whole = poisoned((*shapes[operand][:4], 24), BF16, device)
    arrays[operand] = whole[view]
    arrays[operand].copy_from(values[operand])
    x, w, dy, dx, dw = arrays.values()
    rt.conv3d_backward_data(dy, w, x.shape, out=dx, impl=impl)
    rt.conv3d_backward_weight(x, dy, w.shape, out=dw, impl=impl)
    for got, expected in zip((dx, dw), gradients(values["x"], values["w"], values["dy"]), strict=True):
        assert_close(got, expected, sum_error(240))
    assert np.isnan(whole.numpy()).sum() == whole.size * 2 // 3


def test_a_broadcast_dy_float32_weights_and_a_graph(convolver):
    """The gradient of a sum is one number, broadcast."""
    device, impl = convolver
    x, w = normal((2, 3, 4, 5, 8), BF16), normal((16, 1, 3, 3, 8), BF16, 1)
    there, dy = [rt.asarray(each, device=device) for each in (x, w)], np.ones((2, 3, 2, 3, 16), BF16)
    ones = rt.Array(rt.asarray(dy, device=device).internal.strided(dy.shape, (0,) * 5))
    with device.stream().capture() as graph:
        dx = rt.conv3d_backward_data(ones, there[1], x.shape, impl=impl)
        dw = rt.conv3d_backward_weight(there[0], ones, w.shape, out_dtype="float32", impl=impl)
    graph.launch()
    assert dw.dtype == np.float32
    for got, expected in zip((dx, dw), gradients(x, w, dy), strict=True):
        assert_close(got, expected, sum_error(144))


@pytest.mark.parametrize("operand", ["x", "dy", "dx"])
def test_offsets_past_four_gigabytes(convolver, operand):
    """On the host, the gaps are never mapped."""
    device, impl = convolver
    values = {name: normal((1, 5, 2, 2, 8), BF16, seed) for seed, name in enumerate(("x", "dy", "dx"))}
    arrays = {name: rt.asarray(each.copy(), device=device) for name, each in values.items()}
    arrays[operand] = device.allocate(5 << 30).view((5, 1 << 29), BF16)[:, :32].reshape(values[operand].shape)
    arrays[operand].copy_from(values[operand])
    w, options = normal((8, 3, 1, 1, 8), BF16, 4), {"padding": [(1, 1), (0, 0), (0, 0)]}
    x, dy, dx = arrays.values()
    rt.conv3d_backward_data(dy, rt.asarray(w, device=device), x.shape, **options, out=dx, impl=impl)
    dw = rt.conv3d_backward_weight(x, dy, w.shape, **options, impl=impl)
    for got, expected in zip((dx, dw), gradients(values["x"], w, values["dy"], **options), strict=True):
        assert_close(got, expected, sum_error(48))


@pytest.mark.parametrize("first", [False, True])
def test_each_result_follows_the_memory_order_of_the_pixels(first):
    def ones(*shape):
        values = np.ones(shape, "f4")
        return (channels_first_in_memory(values) if first else values).transpose(TO_NCDHW)

    x, w, dy = ones(2, 3, 4, 5, 6), ones(7, 2, 2, 2, 6), ones(2, 2, 3, 4, 7)
    assert rt.conv3d_backward_data(dy, w.copy(), x.shape, layout="NCDHW").strides == x.strides
    assert rt.conv3d_backward_weight(x, dy.copy(), w.shape, layout="NCDHW").strides == w.strides


@pytest.mark.parametrize(
    ("shape", "first"),
    [((2, 9, 17, 16, 24), False), ((2, 9, 17, 16, 3), True), ((3, 2, 5, 7, 301), False), ((0, 1, 1, 1, 8), False)],
)
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, ::2, 1:, :-1]], ids=["whole", "scattered"])
def test_the_bias_gradient(device, shape, first, view):
    dy = normal(shape, BF16)
    there = rt.asarray(channels_first_in_memory(dy) if first else dy, device=device)[view]
    expected = dy[view].astype(np.float64).sum((0, 1, 2, 3))
    for dtype in (there.dtype, there.dtype, "float32"):  # The second call finds the script of the first.
        out = rt.asarray(np.full(expected.shape, np.nan, dtype), device=device)
        bias_gradient(there.transpose(TO_NCDHW), out=[out])
        assert_close(out, expected, 1e-4)


X, W, DY = np.ones((1, 4, 4, 4, 2), "f4"), np.ones((3, 3, 3, 3, 2), "f4"), np.ones((1, 2, 2, 2, 3), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: rt.conv3d_backward_data(DY, W, X.shape, padding=1),
            ValueError,
            r"dy has shape .* give \(1, 4, 4, 4, 3\)",
        ),
        (lambda: rt.conv3d_backward_data(DY, W, X.shape[1:]), ValueError, "x_shape is .* five sizes"),
        (lambda: rt.conv3d_backward_data(DY, W, (1, 4, 4, 4, 5)), ValueError, "x has 5 channels"),
        (lambda: rt.conv3d_backward_data(DY, W, X.shape, bias=np.ones(3, "f4")), ValueError, r"must be \(2,\)"),
        (lambda: rt.conv3d_backward_data(DY, W.astype("f2"), X.shape), TypeError, "dy is float32 but w is float16"),
        (lambda: rt.conv3d_backward_weight(X, DY, (-3, 3, 3, 3, 2)), ValueError, "w_shape is"),
        (lambda: rt.conv3d_backward_weight(X, DY, W.shape, out_dtype="int8"), TypeError, "out_dtype is int8"),
        (lambda: rt.conv3d_backward_weight(X, X, (2, 1, 1, 1, 2), out=X[0, :2, :1, :1, None]), ValueError, "overlaps"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_they_match_pytorch(torch):
    x, w = torch.randn(2, 6, 5, 8, 9, requires_grad=True), torch.randn(4, 3, 2, 3, 4, requires_grad=True)
    options = {"stride": (1, 2, 3), "padding": (0, 1, 2), "dilation": (2, 1, 1), "groups": 2}
    y = torch.conv3d(x, w, **options)
    y.backward(dy := torch.randn_like(y))
    dx = rt.conv3d_backward_data(dy, w.detach(), x.shape, **options, layout="NCDHW")
    dw = rt.conv3d_backward_weight(x.detach(), dy, w.shape, **options, layout="NCDHW")
    torch.testing.assert_close([torch.from_dlpack(dx), torch.from_dlpack(dw)], [x.grad, w.grad], rtol=0, atol=1e-4)
