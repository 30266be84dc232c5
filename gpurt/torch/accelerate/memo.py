"""What earlier calls found out about a module, for each kind of call."""

import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gpurt.bounded import Bounded
from gpurt.torch.accelerate.orders import Order
from gpurt.torch.calls import INTERNALS

Key: TypeAlias = tuple[Any, ...]

IDLE: Bounded[Key, bool] = Bounded(4096)  # the calls in which gpurt gains nothing
TUNED: Bounded[Key, bool] = Bounded(4096)  # the calls whose layers have been timed
ORDERS: Bounded[Key, list[Order]] = Bounded(4096)  # those of PyTorch's results

busy_calls = 0  # It counts the calls that were not idle, so that a container can tell whether it held any.
_descriptions: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_latest_idle: weakref.WeakKeyDictionary[nn.Module, Key] = weakref.WeakKeyDictionary()


def key(module: nn.Module, part: Any, arguments: Iterable[Any]) -> Key:
    """Modules that print alike share their keys: a slice of a ``Sequential`` or a replica is new at every call."""
    if (description := _descriptions.get(module)) is None:
        description = _descriptions[module] = repr(module)
    return description, part, module.training, settings(), *map(kind, arguments)


def settings() -> Key:
    """What decides a layer's speed, beside its operands."""
    autocast = INTERNALS.has_autocast() and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch.is_grad_enabled(), autocast, torch.are_deterministic_algorithms_enabled()


def kind(x: Any) -> Any:
    """Tensors whose sizes are within a factor of about 1.4 are of one kind."""
    if not isinstance(x, Tensor):
        return x if type(x) in (bool, str) else type(x)
    precision = INTERNALS.precision("cuda", "conv") if (dtype := x.dtype) is torch.float32 else None
    return (x.numel() ** 2).bit_length(), x.ndim, x.is_contiguous(), x.requires_grad, x.device, dtype, precision


def is_idle(key: Key) -> bool:
    global busy_calls
    if key in IDLE:
        return True
    busy_calls += 1
    return False


def _exact_key(module: nn.Module, x: Tensor) -> Key:
    modes = torch.is_grad_enabled(), INTERNALS.has_autocast(), torch.are_deterministic_algorithms_enabled()
    return x.shape, x.dtype, x.requires_grad, module.training, modes


def note_idle(module: nn.Module, x: Tensor) -> None:
    _latest_idle[module] = _exact_key(module, x)


def repeats_idle_call(module: nn.Module, x: Any) -> bool:
    """A quicker test than a key, for models that are so small that the host's time is all of theirs."""
    return (latest := _latest_idle.get(module)) is not None and type(x) is Tensor and latest == _exact_key(module, x)


def forget(modules: Iterable[nn.Module]) -> None:
    """Drop what is known of these modules, which may have changed since they were described."""
    for module in modules:
        _descriptions.pop(module, None)
        _latest_idle.pop(module, None)
