"""Switches a module to gpurt and back, by giving it a class that is derived from its own."""

import functools
import importlib
import inspect
import types
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from gpurt import private


class Switched:
    """The base of every switched class. Each has its ``stock_class``, the one that it stands for."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the class by its name."""
        if parametrize.is_parametrized(self):  # type: ignore[arg-type]
            return super().__reduce_ex__(protocol)  # type: ignore[return-value]
        return blank, (stock_of(type(self)),), self.__getstate__()


def stock_class(module: nn.Module) -> Any:
    """The module's class before it was switched or parametrized."""
    return stock_of(type(module))


def stock_of(kind: Any) -> Any:
    if issubclass(kind, Switched):
        return kind.stock_class
    return kind.__bases__[0] if _is_parametrized(kind) else kind


def _is_parametrized(kind: type) -> bool:
    return kind.__module__ == parametrize.__name__ and kind is not parametrize.ParametrizationList


def blank(stock: Any) -> nn.Module:
    """A switched module with no state yet. Pickles name this function and its module."""
    return object.__new__(switched_class(stock))


@functools.cache
def switched_class(stock: Any) -> type[nn.Module]:
    # The modules that provide the methods import this one.
    methods = importlib.import_module("gpurt.torch.accelerate.containers").methods(stock)
    about = {"stock_class": stock, "__module__": stock.__module__, "__doc__": stock.__doc__}
    return type(stock)(stock.__name__, (Switched, stock), about | methods)


def switch(module: nn.Module) -> None:
    _set_class(module, switched_class(stock_class(module)))


def switch_back(module: nn.Module) -> None:
    """A class that another library derived from the switched one, as FSDP does, stays."""
    kind = type(module).__bases__[0] if _is_parametrized(type(module)) else type(module)
    if Switched in kind.__bases__:
        _set_class(module, stock_class(module))


def _set_class(module: nn.Module, kind: Any) -> None:
    kept, forward = _kept_forwards(module), types.MethodType(kind.forward, module)
    if _is_parametrized(outer := type(module)):  # That class must stay the outermost, and its copies share it.
        kind = types.new_class(outer.__name__, (kind,), exec_body=lambda members: members.update(vars(outer)))
    module.__class__ = kind
    for holder, name in kept:
        holder[name] = forward


def _kept_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The attributes that hold its class's forward. Offloading hooks replace ``forward``, and call such a one."""
    own, holders = types.MethodType(type(module).forward, module), (module, *private.diffusers_hook_links(module))
    attributes = ((vars(holder), name, each) for holder in holders for name, each in vars(holder).items())
    return [(holder, name) for holder, name, each in attributes if type(each) is types.MethodType and each == own]


def has_own_forward(module: nn.Module) -> bool:
    """Whether a call goes straight to its class's forward."""
    return module.forward == types.MethodType(type(module).forward, module)


def would_run(module: nn.Module) -> bool:
    """Whether a call would reach the switched class's methods, in spite of any wrapper round its forward."""
    if has_own_forward(module) or _kept_forwards(module):
        return True
    wrapped = inspect.unwrap(module.forward, stop=inspect.ismethod)
    return getattr(wrapped, "__self__", None) is module and "forward" not in vars(switched_class(stock_class(module)))
