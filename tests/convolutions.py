"""A float64 reference for conv3d that shares nothing with gpurt's: it gathers each output's whole window."""

import numpy as np
from products import gelu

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
