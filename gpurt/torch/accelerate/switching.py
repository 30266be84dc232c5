"""Switches a module to gpurt and back, by giving it a class that is derived from its own."""

import copy
import functools
import importlib
import inspect
import types
from typing import Any

from torch import nn
from torch.nn.utils import parametrize


class Switched:
    stock_class: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the class by its name."""
        if parametrize.is_parametrized(self):  # type: ignore[arg-type]
            return super().__reduce_ex__(protocol)  # type: ignore[return-value]
        return blank, (self.stock_class,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript compiles a twin that shares its parameters and has its own class again."""
        twin: Any = object.__new__(self.stock_class)
        vars(twin).update(
            {name: copy.copy(each) if isinstance(each, dict) else each for name, each in vars(self).items()}
        )
        return twin


def stock_class(module: nn.Module) -> Any:
    """Its class before it was switched or parametrized."""
    kind = type(module)
    if issubclass(kind, Switched):
        return kind.stock_class
    return kind.__bases__[0] if kind.__module__ == parametrize.__name__ else kind


def blank(stock: Any) -> nn.Module:
    """A switched module with no state yet. Pickles name this function and its module."""
    return object.__new__(switched_class(stock))


@functools.cache
def switched_class(stock: Any) -> type[nn.Module]:
    # The modules that provide the methods import this one.
    methods = importlib.import_module("gpurt.torch.accelerate.containers").methods(stock)
    for name, method in methods.items():
        functools.update_wrapper(method, getattr(stock, name), updated=())
    about = {"stock_class": stock, "__module__": stock.__module__, "__doc__": stock.__doc__}
    return type(stock)(stock.__name__, (Switched, stock), about | methods)


def switch(module: nn.Module) -> None:
    _set_class(module, switched_class(stock_class(module)))


def switch_back(module: nn.Module) -> None:
    _set_class(module, stock_class(module))


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    kept = _kept_forwards(module)
    if parametrize.is_parametrized(module):  # Its class is its own, and must stay the outermost.
        type(module).__bases__ = (kind,)
    else:
        module.__class__ = kind
    vars(module).update(dict.fromkeys(kept, types.MethodType(kind.forward, module)))


def _kept_forwards(module: nn.Module) -> list[str]:
    """The attributes that hold its class's forward. Offloading hooks replace ``forward``, and call such a one."""
    own = types.MethodType(type(module).forward, module)
    return [name for name, each in vars(module).items() if type(each) is types.MethodType and each == own]


def has_own_forward(module: nn.Module) -> bool:
    """Whether a call goes straight to its class's forward."""
    return "forward" not in vars(module) or "forward" in _kept_forwards(module)


def would_run(module: nn.Module) -> bool:
    """Whether a call would reach the switched class's methods, in spite of any wrapper round its forward."""
    if "forward" not in vars(module) or _kept_forwards(module):
        return True
    wrapped = inspect.unwrap(module.forward, stop=inspect.ismethod)
    return getattr(wrapped, "__self__", None) is module and "forward" not in vars(switched_class(stock_class(module)))
