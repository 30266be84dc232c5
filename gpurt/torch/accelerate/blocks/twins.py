"""A twin has a module's structure, with small random float32 weights on the CPU, and without its hooks."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpurt.layout import ceil_div
from gpurt.torch.accelerate.switching import stock_class

# Every module has these attributes: its tables of children, parameters, buffers and hooks, and its training flag.
_BOOKKEEPING = frozenset(vars(nn.Module()))
_PLAIN = bool, int, float, str, type(None), tuple, list
# A wide convolution's twin is split into groups of at least this many channels, which saves most of its arithmetic.
_GROUP_CHANNELS = 8
# Larger weights repeat their values. It is prime, so their rows still differ.
_DISTINCT_VALUES = 8191


def _state(module: nn.Module) -> Iterator[tuple[str | None, str, Any]]:
    """The table, name and value of all that a forward may read. An ordinary attribute is in no table."""
    for name, value in vars(module).items():
        if name not in _BOOKKEEPING:
            if not (callable(value) and hasattr(nn.Module, name)):  # Offloading wraps forward, to and cuda.
                yield None, name, value
        elif value and isinstance(value, dict):
            yield from ((name, key, each) for key, each in value.items() if isinstance(each, nn.Module | Tensor | None))


def signature(value: Any) -> Any:
    """A hashable description, which is equal for modules whose twins are the same."""
    if isinstance(value, nn.Module):
        state = tuple((name, signature(each)) for _, name, each in _state(value))
        return stock_class(value), stock_class(value).forward, state
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    return value if isinstance(value, _PLAIN) else type(value)


def build(module: nn.Module, generator: torch.Generator) -> nn.Module:
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    twin.training, groups = False, _groups(module)
    for table, name, value in _state(module):
        if isinstance(value, nn.Module):
            value = build(value, generator)
        elif isinstance(value, Tensor):
            shape = list(value.shape)
            if name == "weight" and groups > 1:
                shape[1] //= groups
            values = _random(shape, generator)
            value = nn.Parameter(values, requires_grad=False) if isinstance(value, nn.Parameter) else values
        (vars(twin) if table is None else vars(twin)[table])[name] = value
    if groups > 1:
        vars(twin)["groups"] = groups
    return twin


def _groups(layer: nn.Module) -> int:
    """Into how many groups to split this module's twin, if it is a convolution with an ordinary weight."""
    if not isinstance(layer, nn.Conv2d | nn.Conv3d) or layer.groups > 1 or layer.kernel_size[-1] == 1:
        return 1
    if "weight" not in dict(layer.named_parameters(recurse=False)):
        return 1
    common = math.gcd(layer.in_channels, layer.out_channels)
    return common // _GROUP_CHANNELS if common % _GROUP_CHANNELS == 0 else 1


def _random(shape: list[int], generator: torch.Generator) -> Tensor:
    """Weights keep their input's scale. Vectors are positive, since one may be a variance."""
    count = math.prod(shape)
    bound = math.sqrt(3 / math.prod(shape[1:]))
    low, high = (-bound, bound) if len(shape) > 1 else (0.25, 1.0)
    values = torch.empty(min(count, _DISTINCT_VALUES), dtype=torch.float32).uniform_(low, high, generator=generator)
    return values.repeat(ceil_div(count, _DISTINCT_VALUES))[:count].view(shape)
