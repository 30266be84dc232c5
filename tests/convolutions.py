"""A float64 reference for conv3d that shares nothing with gpurt's: it gathers each output's whole window."""

import math

import ml_dtypes
import numpy as np
import pytest
from matmul_support import assert_close, exact, gelu, sum_error
from support import BF16, normal

import gpurt as rt

TO_NCDHW = (0, 4, 1, 2, 3)
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": gelu,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    ("leaky_relu", -0.3): lambda x: np.maximum(x, -0.3 * x),
}


def source_of(at, size, mode):
    """The index of the input that each position copies. It is out of range where the padding is zeros."""
    return {"zeros": at, "replicate": at.clip(0, size - 1), "reflect": size - 1 - abs(size - 1 - abs(at))}[mode]


def assembled(x, history=None, upsample=1):
    for axis, factor in enumerate(np.broadcast_to(upsample, 3), 1):
        x = x.repeat(factor, axis)
    return x if history is None else np.concatenate([history, x], 1)


def reference(
    x,
    w,
    bias=None,
    residual=None,
    stride=1,
    padding=0,
    dilation=1,
    groups=1,
    padding_mode="zeros",
    activation=None,
    history=None,
    upsample=1,
):
    """In NDHWC, with the padding as numbers."""
    x, modes = assembled(x, history, upsample), np.broadcast_to(padding_mode, 3)
    x, w, pairs = x.astype(np.float64), w.astype(np.float64), np.broadcast_to(padding, (3, 2))
    for axis, step, gap, (before, after) in zip(
        (3, 2, 1), np.broadcast_to(stride, 3)[::-1], np.broadcast_to(dilation, 3)[::-1], pairs[::-1], strict=True
    ):
        size, taps = x.shape[axis], gap * np.arange(w.shape[axis])
        at = source_of(np.arange(-before, size + after - taps[-1], step)[:, None] + taps, size, modes[axis - 1])
        x = x.take(at.clip(0, size - 1), axis)
        np.moveaxis(x, (axis, axis + 1), (0, 1))[(at < 0) | (at >= size)] = 0
    x, w = x.reshape(*x.shape[:-1], groups, w.shape[4]), w.reshape(groups, len(w) // groups, *w.shape[1:])
    out = np.einsum("ndzhywxgc,gkzyxc->ndhwgk", x, w, optimize=True)
    out = out.reshape(*out.shape[:4], groups * w.shape[1])
    return ACTIVATIONS[activation](out + sum(each.astype(np.float64) for each in (bias, residual) if each is not None))


def skip_on_hopper(convolver, refused):
    if refused and convolver[1] == "hopper":
        pytest.skip("hopper leaves this to portable")


def channels_first_in_memory(values):
    return np.ascontiguousarray(values.transpose(TO_NCDHW)).transpose(0, 2, 3, 4, 1)


def random_geometry(rng, thin=True, room=6):
    """The shapes of x and w, and the options. Without ``thin``, groups have several channels or many filters."""
    taps, dilation, padding = rng.integers(1, 4, 3), rng.integers(1, 3, 3), rng.integers(0, 4, (3, 2))
    sizes = np.maximum(dilation * (taps - 1) + 1 - padding.sum(1), 1) + rng.integers(0, (6, room, room))
    groups, channels, filters = (int(rng.choice(each)) for each in ([1, 1, 2, 5], [1, 3, 8, 17], [1, 3, 16, 40, 70]))
    if not thin and channels * filters <= 16:
        channels *= 32
    options = {"stride": rng.integers(1, 4, 3), "padding": padding.tolist(), "dilation": dilation, "groups": groups}
    options["padding_mode"] = str(rng.choice(["zeros", "replicate"]))
    return (int(rng.integers(1, 3)), *sizes, groups * channels), (groups * filters, *taps, channels), options


def check(
    convolver, x_shape, w_shape, dtype=BF16, addends=False, first=False, layout="NDHWC", seed=0, frames=None, **options
):
    """``first`` puts the channels first in memory, and ``frames`` are those of a history. The output starts as NaN."""
    device, impl = convolver
    arrays = {"x": normal(x_shape, dtype, seed), "w": normal(w_shape, dtype, seed + 1)}
    if "upsample" in options:  # Sums of a few quarters are exact, so folding them adds no error.
        arrays["w"] = (np.round(4 * arrays["w"].astype(np.float32)) / 4).astype(dtype)
    if frames is not None:
        plane = np.multiply(x_shape[1:4], options.get("upsample", 1))[1:]
        arrays["history"] = normal((x_shape[0], frames, *plane, x_shape[4]), dtype, 4)
    shape = reference(**arrays, **options).shape
    if addends:
        arrays |= {"bias": normal(w_shape[:1], np.float32, 2), "residual": normal(shape, dtype, 3)}
    expected = reference(**arrays, **options)

    def place(values):
        if values.ndim == 1:
            return rt.asarray(values, device=device)
        there = rt.asarray(channels_first_in_memory(values) if first else values, device=device)
        return there.transpose(TO_NCDHW) if layout == "NCDHW" else there

    out, placed = place(np.full(shape, np.nan, dtype)), {name: place(each) for name, each in arrays.items()}
    assert rt.conv3d(**placed, **options, layout=layout, out=out, impl=impl) is out
    expected = expected.transpose(TO_NCDHW) if layout == "NCDHW" else expected
    assert_close(out, expected, 1.2 * sum_error(math.prod(w_shape[1:])))


def gradients(x, w, dy, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"):
    """Those of x and w, in NDHWC, from the index of the input under every output and tap."""
    x, w, dy = (each.astype(np.float64) for each in (x, w, dy))
    options = np.broadcast_to(stride, 3), np.broadcast_to(dilation, 3), np.broadcast_to(padding, (3, 2))
    picks = []  # for each axis, a matrix [output, tap, input] of ones and zeros
    for size, taps, outputs, step, gap, (before, _), mode in zip(
        x.shape[1:4], w.shape[1:4], dy.shape[1:4], *options, np.broadcast_to(padding_mode, 3), strict=True
    ):
        at = step * np.arange(outputs)[:, None] + gap * np.arange(taps) - before
        picks.append(source_of(at, size, mode)[..., None] == np.arange(size))
    depth, height, width = (each.astype(np.float64) for each in picks)
    shapes, by_group = (x.shape, w.shape), (groups, len(w) // groups)
    x, dy, w = (
        x.reshape(*x.shape[:4], groups, w.shape[4]),
        dy.reshape(*dy.shape[:4], *by_group),
        w.reshape(*by_group, *w.shape[1:]),
    )

    def contract(formula, *arrays):
        return np.einsum(formula, *arrays, optimize=("greedy", 1 << 40))

    dx = contract("nDHWgk,gkzyxc,Dzd,Hyh,Wxw->ndhwgc", dy, w, depth, height, width)
    dw = contract("nDHWgk,ndhwgc,Dzd,Hyh,Wxw->gkzyxc", dy, x, depth, height, width)
    return dx.reshape(shapes[0]), dw.reshape(shapes[1])


def check_gradients(
    convolver, x_shape, w_shape, dtype=BF16, bias=False, first=False, layout="NDHWC", seed=0, **options
):
    """As ``check``. It also holds <conv(x, w), dy> = <x, dx> = <w, dw>."""
    device, impl = convolver
    x, w = normal(x_shape, dtype, seed), normal(w_shape, dtype, seed + 1)
    y = reference(x, w, **options)
    dy, addend = normal(y.shape, dtype, seed + 2), normal(x_shape[4:], np.float32, 3) * bias
    expected_dx, expected_dw = gradients(x, w, dy, **options)

    def place(values):
        there = rt.asarray(channels_first_in_memory(values) if first else values, device=device)
        return there.transpose(TO_NCDHW) if layout == "NCDHW" else there

    dx, dw = (place(np.full(shape, np.nan, dtype)) for shape in (x_shape, w_shape))
    options |= {"layout": layout, "impl": impl}
    added = {"bias": rt.asarray(addend, device=device)} if bias else {}
    assert rt.conv3d_backward_data(place(dy), place(w), dx.shape, **added, **options, out=dx) is dx
    assert rt.conv3d_backward_weight(place(x), place(dy), dw.shape, **options, out=dw) is dw
    dx, dw = (each.transpose(0, 2, 3, 4, 1) if layout == "NCDHW" else each for each in (dx, dw))
    replicas = 1 if options.get("padding_mode", "zeros") == "zeros" else 8
    assert_close(dx, expected_dx + addend, sum_error(replicas * math.prod(w_shape[:4])))
    assert_close(dw, expected_dw, 2 * sum_error(math.prod(y.shape[:4])))
    # cuDNN's float32 engines stray further over a long sum than gpurt's own kernels may.
    drift = 2**-25 * max(math.prod(w_shape[:4]), math.prod(y.shape[:4])) ** 0.5 if impl == "cudnn" else 0
    for operand, gradient, shift in ((x, exact(dx), addend), (w, exact(dw), 0)):
        rounding = (float(ml_dtypes.finfo(dtype).eps) + drift) * np.linalg.norm(exact(operand) * gradient)
        assert abs(np.vdot(exact(operand), gradient - shift) - np.vdot(y, exact(dy))) <= 8 * rounding + 1e-4
