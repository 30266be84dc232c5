"""Finds the tensors in a call's arguments and results, and sees through the subclasses that only carry metadata."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpurt.torch import calls
from gpurt.torch.accelerate.regions import Forward


def is_plain(x: Tensor) -> bool:
    return type(x) in calls.PLAIN and x.layout is torch.strided and not x.is_nested


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of the lists, tuples and dicts in ``value``, with ``function`` applied to their tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(function, item) for item in value])
    if type(value) is dict:
        return {name: mapped(function, item) for name, item in value.items()}
    return iter(mapped(function, list(value))) if isinstance(value, Iterator) else value


def gathered(value: Any) -> tuple[Any, list[Tensor]]:
    """A copy of ``value``, which may hold an iterator, and its tensors in the order in which ``mapped`` meets them."""
    found: list[Tensor] = []

    def gather(x: Tensor) -> Tensor:
        found.append(x)
        return x

    return mapped(gather, value), found


def only_wraps(kind: Any) -> bool:
    """Whether this subclass of Tensor computes as Tensor does, and only passes its type and metadata on to results."""
    owner = next(each for each in kind.__mro__ if "__torch_function__" in vars(each))
    is_monai = owner.__name__ == "MetaTensor" and owner.__module__.startswith("monai.")
    computes_alike = kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and kind not in calls.PLAIN
    return computes_alike and (owner is Tensor or is_monai)


def call_unwrapped(function: Forward, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call it on plain tensors, and have the subclass wrap the results as those of one operation."""

    def plain(each: Any) -> Any:
        return each.as_subclass(Tensor) if type(each) is kind else each

    result, found = gathered(function(*map(plain, args), **{name: plain(each) for name, each in kwargs.items()}))
    wrapped = iter(kind.__torch_function__(lambda *_, **__: found, (kind,), args, kwargs))
    return mapped(lambda _: next(wrapped), result)
