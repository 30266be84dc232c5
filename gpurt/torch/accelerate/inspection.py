"""Decides whether a module and all that it calls take tensors in any memory order, and keep none for later.

Nothing is run to find that out. It is decided at every call, since hooks and children come and go.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gpurt.torch.accelerate import blocks, bytecode, convolutions, switching
from gpurt.torch.calls import INTERNALS

_LAYERS = """
    AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool3d AvgPool2d AvgPool3d MaxPool2d MaxPool3d Upsample
    BatchNorm2d BatchNorm3d GroupNorm InstanceNorm2d InstanceNorm3d ConvTranspose2d ConvTranspose3d
    ConstantPad3d ReflectionPad3d ReplicationPad3d ZeroPad2d ZeroPad3d Dropout Dropout2d Dropout3d Identity
    ELU GELU Hardswish LeakyReLU LogSoftmax Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softplus Tanh
"""
_LEAVES = {getattr(nn, name) for name in _LAYERS.split()}
_STATE = (list, Tensor)
_MISSING = object()

# For each known block, what it was made of when it was last judged, and whether it was proven.
_judged: weakref.WeakKeyDictionary[nn.Module, tuple[Any, bool]] = weakref.WeakKeyDictionary()


def reached_from(module: nn.Module) -> list[nn.Module] | None:
    """The module and those that it may call, or None if it cannot open a region. Its own hooks run outside that."""
    found = _reached([module])
    return found if found and _are_unwatched(found[1:]) and INTERNALS.convolve not in vars(module) else None


def reached_through(layers: Iterable[nn.Module]) -> list[nn.Module] | None:
    """The same for modules that would run inside a region."""
    found = _reached(list(layers))
    return found if found and _are_unwatched(found) else None


def is_inner(module: nn.Module) -> bool:
    return reached_through([module]) is not None


def may_take_any_order(stock: type[nn.Module]) -> bool:
    """Whether its own code does, whatever its children are."""
    return is_chain(stock) or bytecode.read(stock.forward, is_method=True) is not None


def is_chain(stock: type[nn.Module]) -> bool:
    return stock.forward is nn.Sequential.forward


def _are_unwatched(modules: list[nn.Module]) -> bool:
    """A hook may look at a result, or keep it. So may a replaced method, which a fused block would not even call."""
    if INTERNALS.has_global_hooks() or INTERNALS.have_hooks(modules):
        return False
    if any(kind.__call__ is not nn.Module.__call__ for kind in set(map(type, modules))):
        return False
    hook = INTERNALS.convolve
    patched = [each for each in modules if "forward" in (members := each.__dict__) or hook in members]
    return all(switching.has_own_forward(each) and hook not in vars(each) for each in patched)


def _reached(waiting: list[Any]) -> list[nn.Module] | None:
    """``waiting`` grows as it is read. A child may refer back to its parent."""
    found, seen = [], set()
    for module in waiting:
        if module not in seen:
            seen.add(module)
            found.append(module)
            if (visit := _visitor(module.__class__)) and not visit(module, waiting, found):
                return None
    return found


@functools.lru_cache(maxsize=1024)
def _visitor(kind: type) -> Callable[[Any, list[Any], list[Any]], bool] | None:
    """A visitor says whether a module's own code is safe, and adds its children to ``waiting`` or to ``found``."""
    stock = switching.stock_of(kind)
    if not issubclass(stock, nn.Module):
        return lambda *_: False
    if stock in _LEAVES or convolutions.is_plain_class(stock):
        return None
    if stock in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
        return _visit_children
    return _visit_block if blocks.find(stock) else _visit_code


def _visit_children(module: nn.Module, waiting: list[Any], found: list[Any]) -> bool:
    waiting += INTERNALS.children(module).values()
    return True


def _visit_block(block: nn.Module, waiting: list[Any], found: list[Any]) -> bool:
    """Its proof covers its whole tree."""
    if not isinstance(block, switching.Switched):
        return False
    tree: list[Any] = [block]
    for each in tree:
        if children := INTERNALS.children(each):
            tree += filter(nn.Module.__instancecheck__, children.values())
    # A checkpoint runs its part again outside the region, where that part must do the same as the first time.
    if torch.is_grad_enabled() and any(each.__dict__.get("gradient_checkpointing") for each in tree):
        return False
    kinds = list(map(type, tree))
    makeup = list(map(id, tree)), kinds, {switching.stock_of(kind).forward for kind in set(kinds)}
    known, is_proven = _judged.get(block, (None, False))
    if known != makeup:
        _judged[block] = makeup, (is_proven := not blocks.refusal(block))
    found += tree[1:]
    return is_proven


def _visit_code(module: Any, waiting: list[Any], found: list[Any]) -> bool:
    stock, children = switching.stock_class(module), INTERNALS.children(module)
    members, is_indexed = _class_members(stock)
    if is_indexed:  # It reaches children without naming them.
        waiting += children.values()
    is_holder = stock.forward is nn.Sequential.forward or (is_indexed and stock.forward is nn.Module.forward)
    # Other code may use these names on it, and they would pass for a tensor's.
    names = [*members, *bytecode.ATTRIBUTES.intersection(module.__dict__), *bytecode.ATTRIBUTES.intersection(children)]
    values: list[Any] = [] if is_holder else [types.MethodType(stock.forward, module)]
    values += [_attribute(module, stock, name) for name in names]
    seen, state, stores = set(), [], False
    for value in values:  # It grows too.
        if isinstance(value, nn.Module):
            waiting.append(value)
            continue
        if isinstance(value, bytecode.DATA) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _STATE):
            state.append(value)
            values += value if type(value) is list else ()
        elif type(value) in (tuple, torch.Size):
            values += value
        elif (code := _code(value, module, seen)) is None:
            return False
        else:
            values += [*code.functions, *(_attribute(module, stock, name) for name in code.own)]
            stores = stores or code.stores
    return all(_keeps_nothing(each, module, stores) for each in state)


def _code(value: Any, module: nn.Module, seen: set[int]) -> bytecode.Names | None:
    if type(value) is not types.MethodType:
        return bytecode.Names((), (), False) if bytecode.is_listed(value) else bytecode.read(value, False)
    if value.__self__ is not module:
        return None
    if id(value.__func__) in seen:  # It calls itself.
        return bytecode.Names((), (), False)
    seen.add(id(value.__func__))
    return bytecode.read(value.__func__, True)


def _keeps_nothing(state: Tensor | list[Any], module: nn.Module, stores: bool) -> bool:
    """An empty list is there to be filled. A trial restores what is written to a buffer, and to nothing else."""
    if isinstance(state, list):
        return type(state) is list and bool(state) and not stores
    if type(state) is Tensor:
        return not stores or any(state is each for each in module.buffers(recurse=False))
    return type(state) is nn.Parameter


@functools.lru_cache(maxsize=1024)
def _class_members(stock: type) -> tuple[tuple[str, ...], bool]:
    """The class's own members whose names are in ``bytecode.ATTRIBUTES``, and whether it is indexed."""
    own = [each for each in stock.__mro__ if not each.__module__.startswith("torch.nn.")]
    members = tuple(name for each in own for name in bytecode.ATTRIBUTES.intersection(vars(each)))
    return members, hasattr(stock, "__getitem__") or hasattr(stock, "__iter__")


def _attribute(module: Any, stock: Any, name: str) -> Any:
    """A property is not run: its getter stands for it."""
    if (child := INTERNALS.children(module).get(name)) is not None:
        return child
    member = _member(module.__class__, name)
    if isinstance(member, property):
        return types.MethodType(member.fget, module) if member.fget else _MISSING
    if name == "forward":
        return types.MethodType(stock.forward, module)
    return getattr(module, name, None)


@functools.lru_cache(maxsize=4096)
def _member(kind: type, name: str) -> Any:
    return inspect.getattr_static(kind, name, None)
