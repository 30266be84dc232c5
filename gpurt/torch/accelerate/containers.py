"""The forwards of switched modules that hold layers: chains, known blocks, and any other that takes every order."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from gpurt.torch.accelerate import blocks, convolutions, inspection, norms, regions, switching
from gpurt.torch.accelerate.regions import Body
from gpurt.torch.calls import INTERNALS

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def methods(stock: Any) -> dict[str, Any]:
    """What the switched class of any kind of module overrides."""
    if block := blocks.find(stock):
        as_layer = convolutions.through_hook(stock) if issubclass(stock, nn.Conv3d) else {}
        return {"forward": _forward(stock, block.forward or stock.forward, _run_block), **as_layer}
    if issubclass(stock, nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d):
        return convolutions.methods(stock)
    if stock in norms.CLASSES:
        return norms.methods(stock)
    if inspection.is_chain(stock):
        return {"forward": _forward(stock, lambda self, input: _fused(list(self), input), _run_chain)}
    return {"forward": _forward(stock, stock.forward, _run_inspected)}


def _forward(stock: Any, fast: Any, run: Any) -> Any:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (region := regions.CURRENT.get()) is regions.STOCK:
            return stock.forward(self, *args, **kwargs)
        if region:
            return fast(self, *args, **kwargs)
        forwards = functools.partial(fast, self), functools.partial(stock.forward, self)
        return run(Body(self, *forwards, functools.partial(inspection.takes_any_order, self)), args, kwargs)

    return forward


def _run_block(body: Body, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return body._replace(has_caches=True).run(*args, **kwargs)


def _run_inspected(body: Body, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its code is known, but not that of its arguments. It could also leave a tensor in a caller's list."""
    are_plain = all(isinstance(each, Tensor | int | float | str | None) for each in (*args, *kwargs.values()))
    return (body.run if are_plain else body.own)(*args, **kwargs)


def _run_chain(body: Body, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return body._replace(own=functools.partial(_in_parts, body.module, body.own)).run(*args, **kwargs)


def _in_parts(chain: Any, own: Any, input: Any) -> Any:
    """Where the whole chain cannot be a region, each run of its layers that can is one."""
    if regions.CURRENT.get() or INTERNALS.has_global_hooks() or not isinstance(input, Tensor):
        return own(input)
    for part, (is_inner, group) in enumerate(itertools.groupby(chain, inspection.is_inner), 1):
        layers = list(group)
        plain = functools.partial(_in_turn, layers)
        if is_inner and len(layers) > 1 and any(isinstance(each, switching.Switched) for each in layers):
            input = Body(chain, functools.partial(_fused, layers), plain, lambda: True, part).run(input)
        else:
            input = plain(input)
    return input


def _in_turn(layers: Sequence[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def _fused(chain: Sequence[nn.Module], x: Any) -> Any:
    """Each norm takes in the activation after it."""
    waiting = [each for each in reversed(chain) if not _does_nothing(each)]
    while waiting:
        layer = waiting.pop()
        if isinstance(layer, switching.Switched) and norms.is_plain_norm(layer) and norms.fits(layer, x):
            if activation := waiting and norms.activation_of(waiting[-1]):
                waiting.pop()
            feeds_convolution = bool(waiting) and convolutions.is_plain_convolution(waiting[-1])
            x = norms.group_norm(layer, x, activation or None, feeds_convolution=feeds_convolution)
        else:
            x = layer(x)
    return x


def _does_nothing(layer: Any) -> bool:
    return type(layer) is nn.Identity or (type(layer) in _DROPOUTS and not (layer.training and layer.p))
