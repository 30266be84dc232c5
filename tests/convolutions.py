"""A float64 reference for conv3d that shares nothing with gpurt's: it gathers each output's whole window."""

import math

import numpy as np
from products import assert_close, gelu, sum_error
from support import BF16, normal

import gpurt as rt

TO_NCDHW = (0, 4, 1, 2, 3)
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": gelu,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def reference(
    x, w, bias=None, residual=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros", activation=None
):
    """In NDHWC, with the padding as numbers."""
    x, w, pairs = x.astype(np.float64), w.astype(np.float64), np.broadcast_to(padding, (3, 2))
    for axis, step, gap, (before, after) in zip(
        (3, 2, 1), np.broadcast_to(stride, 3)[::-1], np.broadcast_to(dilation, 3)[::-1], pairs[::-1], strict=True
    ):
        size, taps = x.shape[axis], gap * np.arange(w.shape[axis])
        at = np.arange(-before, size + after - taps[-1], step)[:, None] + taps
        x = x.take(at.clip(0, size - 1), axis)
        if padding_mode == "zeros":
            np.moveaxis(x, (axis, axis + 1), (0, 1))[(at < 0) | (at >= size)] = 0
    x, w = x.reshape(*x.shape[:-1], groups, w.shape[4]), w.reshape(groups, len(w) // groups, *w.shape[1:])
    out = np.einsum("ndzhywxgc,gkzyxc->ndhwgk", x, w, optimize=True)
    out = out.reshape(*out.shape[:4], groups * w.shape[1])
    return ACTIVATIONS[activation](out + sum(each.astype(np.float64) for each in (bias, residual) if each is not None))


def channels_first_in_memory(values):
    return np.ascontiguousarray(values.transpose(TO_NCDHW)).transpose(0, 2, 3, 4, 1)


def random_geometry(rng, thin=True, room=6):
    """The shapes of x and w, and the options. Without ``thin``, groups have several channels or many filters."""
    taps, dilation, padding = rng.integers(1, 4, 3), rng.integers(1, 3, 3), rng.integers(0, 4, (3, 2))
    sizes = np.maximum(dilation * (taps - 1) + 1 - padding.sum(1), 1) + rng.integers(0, (6, room, room))
    groups, channels, filters = (int(rng.choice(each)) for each in ([1, 1, 2, 5], [1, 3, 8, 17], [1, 3, 16, 40, 70]))
    if not thin and channels * filters <= 16:
        channels *= 32
    options = {"stride": rng.integers(1, 4, 3), "padding": padding, "dilation": dilation, "groups": groups}
    options["padding_mode"] = str(rng.choice(["zeros", "replicate"]))
    return (int(rng.integers(1, 3)), *sizes, groups * channels), (groups * filters, *taps, channels), options


def check(convolver, x_shape, w_shape, dtype=BF16, addends=False, first=False, layout="NDHWC", seed=0, **options):
    """``first`` puts the channels first in memory, whatever the layout names. The output starts as NaN."""
    device, impl = convolver
    arrays = {"x": normal(x_shape, dtype, seed), "w": normal(w_shape, dtype, seed + 1)}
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
