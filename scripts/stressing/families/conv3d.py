"""conv3d and its gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import gpurt as rt
from stressing import references
from stressing.family import Family, Generator, Shape, integers, on_cudnn
from stressing.references import Values

_CHANNELS = 16
_FILTERS = _CHANNELS, 3, 3, 3, _CHANNELS
_FEW_SHAPES = 3


def _volume(size: int, side: int = 4) -> Shape:
    return 1 + size // 8, 2 + size % 8, side, side, _CHANNELS


def _convolution(rng: Generator, size: int) -> list[Values]:
    return integers(rng, _volume(size), _FILTERS)


def _three_passes(modes: Sequence[str] = references.ZEROS, stride: int = 1) -> Family:
    def operands(rng: Generator, size: int) -> list[Values]:
        samples, *pixels, channels = shape = _volume(size)
        return integers(rng, shape, _FILTERS, (samples, *(-(-each // stride) for each in pixels), channels))

    def call(x: rt.Array, w: rt.Array, dy: rt.Array, **options: Any) -> list[rt.Array]:
        options |= {"padding": 1, "padding_mode": modes, "stride": stride}
        gradients = (
            rt.conv3d_backward_data(dy, w, x.shape, **options),
            rt.conv3d_backward_weight(x, dy, w.shape, **options),
        )
        return [rt.conv3d(x, w, **options), *gradients]

    reference = partial(references.conv3d_passes, modes=modes, stride=stride)
    return Family(operands, call, reference, 1, most_shapes=_FEW_SHAPES)


def _next_chunk(factor: int) -> Family:
    """A causal layer on a chunk of video, with everything that its epilogue can add."""

    def operands(rng: Generator, size: int) -> list[Values]:
        result = _volume(size, 4 * factor)
        return [*_convolution(rng, size), *integers(rng, (result[0], 2, *result[2:]), (_CHANNELS,), result)]

    def call(
        x: rt.Array, w: rt.Array, history: rt.Array, bias: rt.Array, residual: rt.Array, **options: Any
    ) -> rt.Array:
        options |= {"padding": (0, 1, 1), "upsample": (1, factor, factor), "activation": ("leaky_relu", 0.25)}
        return rt.conv3d(x, w, bias, history=history, residual=residual, **options)

    return Family(operands, call, references.conv3d_history, 1, most_shapes=_FEW_SHAPES)


_MIXED_PADDING = _three_passes(("replicate", "reflect", "zeros"))
_UPSAMPLE = Family(
    _convolution,
    partial(rt.conv3d, padding=1, upsample=(1, 2, 2)),
    references.conv3d_upsample,
    1,
    most_shapes=_FEW_SHAPES,
)

FAMILIES = {
    "conv3d": Family(_convolution, partial(rt.conv3d, padding=1), references.conv3d, 1),
    "conv3d_backward_data": Family(
        _convolution,
        lambda dy, w: rt.conv3d_backward_data(dy, w, dy.shape, padding=1),
        references.conv3d_backward_data,
        1,
    ),
    "conv3d_backward_weight": Family(
        lambda rng, size: integers(rng, *[_volume(size)] * 2),
        lambda x, dy: rt.conv3d_backward_weight(x, dy, _FILTERS, padding=1),
        references.conv3d_backward_weight,
        1,
        most_shapes=14,  # Larger ones take other kernels.
    ),
    "conv3d_channels_first": Family(
        lambda rng, size: [np.moveaxis(each, 4, 1).copy() for each in _convolution(rng, size)],
        partial(rt.conv3d, padding=1, layout="NCDHW"),
        lambda *arrays: [np.moveaxis(*references.conv3d(*(np.moveaxis(each, 1, 4) for each in arrays)), 4, 1)],
        1,
        most_shapes=_FEW_SHAPES,
    ),
    "conv3d_depthwise": Family(
        lambda rng, size: integers(rng, _volume(size), (*_FILTERS[:4], 1)),
        partial(rt.conv3d, padding=1, groups=_CHANNELS),
        lambda x, w: references.conv3d(x, w * np.eye(_CHANNELS)[:, None, None, None]),
        1,
        most_shapes=_FEW_SHAPES,
    ),
    "conv3d_strided": _three_passes(stride=2),
    "conv3d_padding": _MIXED_PADDING,
    "conv3d_history": _next_chunk(1),
    "conv3d_upsample": _UPSAMPLE,
    "conv3d_upsample_history": _next_chunk(2),
    "conv3d_cudnn": on_cudnn(_three_passes()),
    "conv3d_padding_cudnn": on_cudnn(_MIXED_PADDING),
    "conv3d_history_cudnn": on_cudnn(_next_chunk(1)),
    "conv3d_upsample_cudnn": on_cudnn(_UPSAMPLE),
}
