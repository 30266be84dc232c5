"""The norms and their gradients. The references take [samples, pixels, channels]."""

from functools import partial

import gpurt as rt
from gpurt.ops import group_norm, rms_norm
from stressing import references
from stressing.family import GROUPS, LAST_BIT, Family, Generator, fractions
from stressing.references import Values

_CHANNELS = 32
_LEAKY = "leaky_relu", 0.25


def _operands(rng: Generator, size: int) -> list[Values]:
    return fractions(rng, (2, 8 * (16 + size), _CHANNELS), (_CHANNELS,), (_CHANNELS,))


def _modulated(rng: Generator, size: int) -> list[Values]:
    """The scale has a lower resolution, and the shift is a residual."""
    x, weight, bias = _operands(rng, size)
    return [x, weight, bias, *fractions(rng, (2, 4, _CHANNELS), x.shape)]


def _channels_first(rng: Generator, size: int) -> list[Values]:
    x, weight, bias = _operands(rng, size)
    return [x.mT.copy(), weight, bias]


def _with_gradient(rng: Generator, size: int) -> list[Values]:
    x, weight, bias = _operands(rng, size)
    return [*fractions(rng, x.shape), x, weight, bias]


# The gradients have no public function, so these call the ops as gpurt.torch does.
def _train_group_norm(dy: rt.Array, *layer: rt.Array) -> list[rt.Array]:
    options = GROUPS, 1e-5, "silu"
    y, statistics = group_norm.GROUP_NORM.call((*layer, None, None, None), (*options, None, True, "NWC", None), None)
    return [y, *group_norm.BACKWARD.call((dy, statistics, *layer, None), (*options, "NWC", None), None)]


def _train_rms_norm(dy: rt.Array, *layer: rt.Array) -> list[rt.Array]:
    options = -1, 1e-6, "silu"
    y, statistics = rms_norm.RMS_NORM.call((*layer, None, None, None), (*options, None, True, None), None)
    return [y, *rms_norm.BACKWARD.call((dy, statistics, *layer, None), (*options, None), None)]


def _trained(groups: int | None, dy: Values, *layer: Values) -> list[Values]:
    result = references.norm(*layer, groups=groups, activation=references.silu)
    return [*result, *references.norm_backward(dy, *layer, groups=groups)]


def _transposed(groups: int | None, x: Values, *others: Values) -> list[Values]:
    return [each.mT for each in references.norm(x.mT, *others, groups=groups, activation=references.silu)]


FAMILIES = {
    "group_norm": Family(
        _modulated,
        lambda x, weight, bias, scale, shift: rt.group_norm(
            x, GROUPS, weight, bias, scale=scale, shift=shift, activation=_LEAKY, layout="NWC"
        ),
        partial(references.norm, groups=GROUPS, activation=references.leaky_relu),
        2,
        LAST_BIT,
    ),
    "group_norm_channels_first": Family(
        _channels_first,
        lambda x, weight, bias: rt.group_norm(x, GROUPS, weight, bias, activation="silu", layout="NCW"),
        partial(_transposed, GROUPS),
        1,
        LAST_BIT,
    ),
    "group_norm_backward": Family(_with_gradient, _train_group_norm, partial(_trained, GROUPS), 2, LAST_BIT),
    "rms_norm": Family(
        _modulated,
        lambda x, weight, bias, scale, shift: rt.rms_norm(x, weight, bias, scale=scale, shift=shift, activation=_LEAKY),
        partial(references.norm, groups=None, activation=references.leaky_relu),
        2,
        LAST_BIT,
    ),
    "rms_norm_channels_first": Family(
        _channels_first, partial(rt.rms_norm, axis=1, activation="silu"), partial(_transposed, None), 1, LAST_BIT
    ),
    "rms_norm_backward": Family(_with_gradient, _train_rms_norm, partial(_trained, None), 2, LAST_BIT),
}
