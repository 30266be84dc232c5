"""The forwards of switched modules that hold layers: chains, known blocks, and any other that takes every order."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpurt.torch import activations
from gpurt.torch.accelerate import attention, blocks, convolutions, inspection, norms, regions, small_layers, switching
from gpurt.torch.accelerate.entering import Body
from gpurt.torch.accelerate.overriding import override
from gpurt.torch.accelerate.regions import Forward
from gpurt.torch.accelerate.small_layers import Link

_MOST_LINKS = 4  # A call keeps all its activations until its backward pass ends.
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_PLAIN_ARGUMENTS = (Tensor, int, float, str, type(None))


def methods(stock: Any) -> dict[str, Forward]:
    """What the switched class of any kind of module overrides."""
    if block := blocks.find(stock):
        as_layer = convolutions.through_hook(stock) if issubclass(stock, nn.Conv3d) else {}
        return override(stock, "forward", functools.partial(_run_block, block.forward or _own)) | as_layer
    if issubclass(stock, nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d):
        return convolutions.methods(stock)
    if stock in norms.CLASSES:
        return norms.methods(stock)
    if attention.is_layer(stock):
        return attention.methods(stock)
    return override(stock, "forward", _run_chain if inspection.is_chain(stock) else _run_inspected)


def _own(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.stock_class.forward(self, *args, **kwargs)


def _run_block(replacement: Forward, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if regions.CURRENT.get():
        return replacement(self, *args, **kwargs)
    forwards = functools.partial(replacement, self), functools.partial(_own, self)
    return Body(self, *forwards, lambda: inspection.reached_from(self), has_caches=True).run(*args, **kwargs)


def _run_inspected(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its code is known, but not that of its arguments. It could also leave a tensor in a caller's list."""
    own = functools.partial(self.stock_class.forward, self)
    if regions.CURRENT.get() or not all(isinstance(each, _PLAIN_ARGUMENTS) for each in (*args, *kwargs.values())):
        return own(*args, **kwargs)
    return Body(self, own, own, lambda: inspection.reached_from(self)).run(*args, **kwargs)


def _run_chain(self: Any, input: Any) -> Any:
    if regions.CURRENT.get():
        return _fused(list(self), input)
    if not isinstance(input, Tensor):
        return _own(self, input)
    own = functools.partial(_in_parts, self)
    return Body(self, lambda x: _fused(list(self), x), own, lambda: inspection.reached_from(self)).run(input)


def _in_parts(chain: Any, x: Any) -> Any:
    """Where the whole chain cannot be a region, each run of its layers that can is one."""
    if regions.is_stock():
        return _own(chain, x)
    for part, (is_inner, group) in enumerate(itertools.groupby(chain, inspection.is_inner), 1):
        layers = list(group)
        plain = functools.partial(_in_turn, layers)
        if is_inner and 1 < len(layers) < len(chain) and isinstance(x, Tensor) and _has_switched(layers):
            fast, reached = functools.partial(_fused, layers), functools.partial(inspection.reached_through, layers)
            x = Body(chain, fast, plain, reached, part).run(x)
        else:
            x = plain(x)
    return x


def _has_switched(layers: Sequence[nn.Module]) -> bool:
    return any(isinstance(each, switching.Switched) for each in layers)


def _in_turn(layers: Sequence[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def _fused(chain: Sequence[nn.Module], x: Any) -> Any:
    """Each norm takes in the activation after it. In training, a few layers in a row may be one call."""
    waiting = [each for each in reversed(chain) if not _does_nothing(each)]
    while waiting:
        if not (links := _take_links(waiting, _MOST_LINKS if torch.is_grad_enabled() else 1)):
            x = waiting.pop()(x)
            continue
        feeds = bool(waiting) and convolutions.is_plain_convolution(waiting[-1])
        if len(links) == 1:
            x = _separately(links, x, feeds)
        else:
            x = small_layers.run(links, x, functools.partial(_separately, links, x, feeds), feeds_convolution=feeds)
    return x


def _take_links(waiting: list[nn.Module], most: int) -> list[Link]:
    links: list[Link] = []
    while waiting and len(links) < most and isinstance(layer := waiting[-1], switching.Switched):
        is_norm = norms.is_plain_norm(layer)
        if not (is_norm or small_layers.is_plain_conv3d(layer)):
            break
        waiting.pop()
        if activation := norms.activation_of(waiting[-1]) if is_norm and waiting else None:
            waiting.pop()
        links.append((layer, activation))
    return links


def _separately(links: Sequence[Link], x: Any, feeds_convolution: bool) -> Any:
    for index, (layer, activation) in enumerate(links, 1):
        if isinstance(layer, nn.Conv3d) or not norms.fits(layer, x):
            x = activations.in_pytorch(activation, layer(x))
        else:
            feeds = isinstance(links[index][0], nn.Conv3d) if index < len(links) else feeds_convolution
            x = norms.group_norm(layer, x, activation, feeds_convolution=feeds)
    return x


def _does_nothing(layer: Any) -> bool:
    return type(layer) is nn.Identity or (type(layer) in _DROPOUTS and not (layer.training and layer.p))
