"""A float64 reference for the norms, and checks against it. Arrays here are indexed [n, c, ...]."""

from typing import NamedTuple

import numpy as np
from support import BF16, normal, poisoned

import gpurt as rt
from gpurt.ops import group_norm, rms_norm

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
ROUNDING = {BF16: 2**-8, F16: 2**-11, F32: 2**-24}
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "silu": lambda z: z * (1 + np.tanh(z / 2)) / 2,
    "gelu": lambda z: z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2,
    ("leaky_relu", 0.2): lambda z: np.maximum(z, 0.2 * z),
}


class Norm(NamedTuple):
    """``groups`` is None for rms_norm over axis 1."""

    groups: int | None
    activation: object = "silu"
    eps: float = 1e-5

    def sets(self, x):
        """An array whose axis 1 runs over the elements that are normalised together."""
        return x.reshape(len(x) * self.groups, -1) if self.groups else x

    def normalised(self, x):
        sets = self.sets(x.astype(np.float64))
        sets = sets - sets.mean(1, keepdims=True) * bool(self.groups)
        rstd = (np.square(sets).mean(1, keepdims=True) + self.eps) ** -0.5
        return (sets * rstd).reshape(x.shape), rstd

    def before_activation(self, x, weight=None, bias=None, scale=None, shift=None):
        z = self.normalised(x)[0] * by_channel(weight, x, 1) + by_channel(bias, x, 0)
        return z * enlarged(scale, x, 1) + enlarged(shift, x, 0)

    def expected(self, **operands):
        return ACTIVATIONS[self.activation](self.before_activation(**operands))

    def expected_gradients(self, dy, x, weight=None, bias=None):
        z, (normalised, rstd), function = (
            self.before_activation(x, weight, bias),
            self.normalised(x),
            ACTIVATIONS[self.activation],
        )
        dz = dy.astype(np.float64) * (function(z + 1e-7) - function(z - 1e-7)) / 2e-7
        g, sets = self.sets(dz * by_channel(weight, x, 1)), self.sets(normalised)
        dx = rstd * (g - g.mean(1, keepdims=True) * bool(self.groups) - sets * (g * sets).mean(1, keepdims=True))
        sums = [term for term, given in ((dz * normalised, weight), (dz, bias)) if given is not None]
        return [dx.reshape(x.shape), *(term.sum((0, *range(2, x.ndim))) for term in sums)]

    def __call__(self, x, **others):
        options = {"eps": self.eps, "activation": self.activation, **others}
        if not self.groups:
            return rt.rms_norm(x, axis=1, **options)
        return rt.group_norm(x, self.groups, layout="NC" + "DHW"[5 - x.ndim :], **options)

    def gradients(self, impl, out, dy, x, weight=None, bias=None):
        """As gpurt.torch finds them."""
        forward, backward = (
            (group_norm.GROUP_NORM, group_norm.BACKWARD) if self.groups else (rms_norm.RMS_NORM, rms_norm.BACKWARD)
        )
        options, last = (self.groups or 1, self.eps, self.activation), ["NC..."] * bool(self.groups) + [impl]
        _, statistics = forward.call((x, weight, bias, None, None, None), (*options, dy.dtype, True, *last), None)
        backward.call((dy, statistics, x, weight, bias, out), (*options, *last), None)


def by_channel(vector, x, if_absent):
    return if_absent if vector is None else vector.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2))


def enlarged(small, x, if_absent):
    if small is None:
        return if_absent
    places = [np.arange(want) * have // want for have, want in zip(small.shape, x.shape, strict=True)]
    return small.astype(np.float64)[np.ix_(*places)]


def first(values, device):
    return rt.asarray(np.ascontiguousarray(values), device=device)


def last(values, device):
    stored = first(np.moveaxis(values, 1, -1), device)
    return rt.Array(stored.internal.transpose((0, -1, *range(1, values.ndim - 1))))


def sliced(place, axis, before, after):
    """A placement within a larger array of NaNs."""

    def within(values, device):
        widths = [(before, after) if at == axis else (0, 0) for at in range(values.ndim)]
        larger = np.pad(values.astype(np.float32), widths, constant_values=np.nan).astype(values.dtype)
        return place(larger, device)[(*[slice(None)] * axis, slice(before, before + values.shape[axis]))]

    return within


def operands(shape, dtype, parameters=F32, **modulations):
    found = {"x": normal(shape, dtype)}
    if parameters:
        found |= {"weight": normal(shape[1], parameters, 1), "bias": normal(shape[1], parameters, 2)}
    return found | {name: normal(small, dtype, len(name) + i) for i, (name, small) in enumerate(modulations.items())}


def assert_close(got, expected, slack=3e-6):
    """Within one rounding, and ``slack`` of the largest value for float32's arithmetic."""
    got = got.numpy()
    rounding, floor = ROUNDING[got.dtype], slack * np.abs(expected).max()
    np.testing.assert_allclose(got.astype(np.float64), expected, rounding, floor, equal_nan=False)


def on(device, place, arrays):
    return {name: (place if each.ndim > 1 else first)(each, device) for name, each in arrays.items()}


def check(runner, norm, arrays, place, place_out=None, out_dtype=None, slack=3e-6):
    (device, impl), x = runner, arrays["x"]
    out = (place_out or place)(np.full(x.shape, np.nan, out_dtype or x.dtype), device)
    with rt.redzones():
        norm(**on(device, place, arrays), out=out, out_dtype=out_dtype, impl=impl)
    assert_close(out, norm.expected(**arrays), slack)


def check_gradients(runner, norm, arrays, place, place_dy=None, dy=None, slack=1e-5):
    (device, impl), x = runner, arrays["x"]
    dy = normal(x.shape, x.dtype, 9) if dy is None else dy
    out = [place(np.full(x.shape, np.nan, x.dtype), device)]
    out += [poisoned(each.shape, each.dtype, device) for each in list(arrays.values())[1:]]
    with rt.redzones():
        norm.gradients(impl, out, (place_dy or place)(dy, device), **on(device, place, arrays))
    for got, expected in zip(out, norm.expected_gradients(dy, **arrays), strict=True):
        assert_close(got, expected, slack)
