"""Trains a few small convolutions and norms in a row as one call, since the host's time is most of theirs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from gpurt.operands.activations import Activation
from gpurt.torch import calls
from gpurt.torch.accelerate import convolutions, layer_tuning, norms
from gpurt.torch.calls import INTERNALS
from gpurt.torch.operations import needs_only_autograd
from gpurt.torch.ops import chains, conv3d, group_norm
from gpurt.torch.ops.conv3d import Convolution, eager_training

Link: TypeAlias = tuple[Any, Activation]  # a plain Conv3d with None, or a plain norm with the activation after it

# A larger activation keeps the GPU busy for longer than the host, and should be freed as early as it can be.
MOST_ELEMENTS = 1 << 24


class _Convolution(NamedTuple):
    options: Convolution
    w_shape: torch.Size


class _Norm(NamedTuple):
    is_instance: bool
    groups: int
    eps: float
    activation: Activation
    dtype: torch.dtype


_Layers: TypeAlias = tuple[_Convolution | _Norm, ...]


def is_plain_conv3d(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv3d) and convolutions.is_plain_convolution(layer)


def run(
    links: Sequence[Link],
    x: Any,
    separately: Callable[[], Tensor],
    *,
    adds_input: bool = False,
    feeds_convolution: bool = False,
) -> Tensor:
    """The layers in turn, plus ``x`` if it ``adds_input``. Where one call does not suit, they run ``separately``."""
    is_small = type(x) is Tensor and x.ndim == 5 and x.numel() <= MOST_ELEMENTS
    if not (is_small and torch.is_grad_enabled() and (described := _describe(links, x, feeds_convolution))):
        return separately()
    layers, parameters = described
    if not needs_only_autograd(x, *parameters) or not (steps := _steps(layers)):
        return separately()
    ours, theirs = functools.partial(chains.run, steps, adds_input), functools.partial(_in_pytorch, layers, adds_input)
    return layer_tuning.run(ours, theirs, (x, *parameters), (layers, adds_input), lambda: False, separately)


def _describe(links: Sequence[Link], x: Tensor, feeds_convolution: bool) -> tuple[_Layers, list[Tensor | None]] | None:
    """The layers and their parameters, or None unless each has its own, fits the one before and needs no cast."""
    if calls.autocast_type(x) is not x.dtype:
        return None
    layers: list[_Convolution | _Norm] = []
    parameters: list[Tensor | None] = []
    dtype, channels = x.dtype, x.shape[1]
    for index, (layer, activation) in enumerate(links, 1):
        if len(own := INTERNALS.parameters(layer)) != 2 or "weight" not in own or "bias" not in own:
            return None
        parameters += (w := own["weight"]), own["bias"]
        if isinstance(layer, nn.Conv3d):
            if calls.autocast_type(w) is not dtype or w.shape[0] * x.numel() > MOST_ELEMENTS * x.shape[1]:
                return None
            layers.append(_Convolution(convolutions.options_of(layer), w.shape))
            channels = w.shape[0]
        elif groups := norms.groups_of(layer, channels, x.ndim):
            is_instance = not isinstance(layer, nn.GroupNorm)
            feeds = isinstance(links[index][0], nn.Conv3d) if index < len(links) else feeds_convolution
            dtype = norms.result_type(is_instance, x, feeds)
            layers.append(_Norm(is_instance, groups, layer.eps, activation, dtype))
        else:
            return None
    return tuple(layers), parameters


@functools.lru_cache(maxsize=1024)
def _steps(layers: _Layers) -> list[chains.Step] | None:
    steps = [
        eager_training.step(*each) if type(each) is _Convolution else group_norm.step(*each[1:]) for each in layers
    ]
    return [each for each in steps if each] if all(steps) else None


def _in_pytorch(layers: _Layers, adds_input: bool, x: Tensor, *parameters: Any) -> Tensor:
    y = x
    for layer, weight, bias in zip(layers, parameters[::2], parameters[1::2], strict=True):
        if isinstance(layer, _Convolution):
            y = conv3d.in_pytorch(y, weight, bias, layer.options)
        else:
            y = norms.in_pytorch(*layer[:4], y, weight, bias, is_inner=True)
    return y + x if adds_input else y
