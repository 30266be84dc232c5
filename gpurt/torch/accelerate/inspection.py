"""Decides whether a module takes tensors in any memory order, from the names that its forward mentions.

A tensor's order can matter only to a method or a function that the code names, such as ``view``, ``data_ptr`` or a
custom kernel. So a forward that names only what is listed here, and modules that pass in turn, is safe on every branch.
It also keeps no tensor for later. Nothing is run to find that out, and whatever is not known counts as unsafe.
"""

import builtins
import dis
import enum
import functools
import inspect
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpurt.torch.accelerate import blocks, convolutions, switching
from gpurt.torch.calls import INTERNALS

# Of tensors, lists, torch and its functional module. None returns a view in one order and a copy in another.
_ATTRIBUTES = frozenset(
    """
    F Tensor device dim dtype functional isinstance jit ndim nn shape size bfloat16 float16 float32
    add cat chunk clamp clone concat concatenate mean mul softmax log_softmax split stack sub sum zeros_like
    dropout dropout2d dropout3d elu gelu leaky_relu leaky_relu_ mish relu relu_ selu sigmoid silu softplus tanh
    adaptive_avg_pool2d adaptive_avg_pool3d avg_pool2d avg_pool3d interpolate max_pool2d max_pool3d pad
    append extend insert pop reverse
    """.split()  # noqa: SIM905
)
_STORING = {"append", "extend", "insert", "pop", "reverse"}
_BUILTINS = "abs all any bool enumerate float hasattr int isinstance len list max min range reversed sum tuple zip"
_GLOBALS = (
    *(torch, nn, functional, math, Tensor, *(getattr(builtins, name) for name in _BUILTINS.split())),
    *(vars(holder)[name] for holder in (torch, functional) for name in _ATTRIBUTES if name in vars(holder)),
)
_LAYERS = """
    AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool3d AvgPool2d AvgPool3d MaxPool2d MaxPool3d Upsample
    BatchNorm2d BatchNorm3d GroupNorm InstanceNorm2d InstanceNorm3d ConvTranspose2d ConvTranspose3d
    ConstantPad3d ReflectionPad3d ReplicationPad3d ZeroPad2d ZeroPad3d Dropout Dropout2d Dropout3d Identity
    ELU GELU Hardswish LeakyReLU LogSoftmax Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softplus Tanh
"""
_LEAVES = {getattr(nn, name) for name in _LAYERS.split()}
_DATA = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
_ESCAPES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "IMPORT_NAME", "YIELD_VALUE", "LOAD_BUILD_CLASS"}
_MOST_NESTED_CALLS = 8


class _Names(NamedTuple):
    own: tuple[str, ...]  # the attributes of self
    functions: tuple[types.FunctionType, ...]  # the Python functions among its globals
    stores: bool  # whether it may put something in a list or a dict


def takes_any_order(module: nn.Module) -> bool:
    """For the module that opens a region. Its own hooks run outside of that."""
    return not INTERNALS.has_global_hooks() and _computes_in_any_order(module)


def is_inner(module: nn.Module) -> bool:
    """Whether it can run inside a region."""
    return _is_unwatched(module) and _computes_in_any_order(module)


def may_take_any_order(stock: type[nn.Module]) -> bool:
    """Whether its own code does, whatever its children are."""
    return is_chain(stock) or _read(stock.forward, is_method=True) is not None


def is_chain(stock: type[nn.Module]) -> bool:
    return stock.forward is nn.Sequential.forward


def _is_unwatched(module: nn.Module) -> bool:
    """A hook may look at a result, or keep it."""
    is_called_plainly = type(module).__call__ is nn.Module.__call__ and switching.has_own_forward(module)
    return is_called_plainly and not INTERNALS.has_hooks(module)


def _computes_in_any_order(module: Any) -> bool:
    stock = switching.stock_class(module)
    if stock in _LEAVES or convolutions.is_plain_convolution(module):
        return True
    if is_chain(stock):
        return all(map(is_inner, module))
    if blocks.find(stock):
        return issubclass(type(module), switching.Switched) and _is_plain_tree(module) and not blocks.refusal(module)
    is_indexed = hasattr(stock, "__getitem__") or hasattr(stock, "__iter__")  # It reaches children with no name.
    if is_indexed and not all(map(is_inner, module.children())):
        return False
    return _is_safe(stock.forward, module, _MOST_NESTED_CALLS)


def _is_plain_tree(block: nn.Module) -> bool:
    """A checkpoint runs its part again outside the region, where that part must do the same as the first time."""
    if vars(block).get("gradient_checkpointing") and torch.is_grad_enabled():
        return False
    return all(_is_unwatched(child) and _is_plain_tree(child) for child in block.children())


def _is_safe(function: Any, module: nn.Module | None, depth: int) -> bool:
    """``module`` is its ``self``, if it is a method."""
    if not depth or (names := _read(function, is_method=module is not None)) is None:
        return False
    if not all(_is_safe(each, None, depth - 1) for each in names.functions):
        return False
    return all(_is_safe_value(getattr(module, name, None), module, names.stores, depth) for name in names.own)


def _is_safe_value(value: Any, module: Any, stores: bool, depth: int) -> bool:
    if isinstance(value, nn.Module):
        if isinstance(value, nn.ModuleList | nn.ModuleDict) and type(value).forward is nn.Module.forward:
            return all(_is_safe_value(each, module, stores, depth) for each in value.children())
        return is_inner(value)
    if isinstance(value, _DATA):
        return True
    if isinstance(value, Tensor):
        return type(value) is nn.Parameter or (type(value) is Tensor and not stores)
    if type(value) in (tuple, torch.Size) or (type(value) is list and not stores):
        return all(_is_safe_value(each, module, stores, depth) for each in value)
    if inspect.ismethod(value):
        return _is_safe(value.__func__, module, depth - 1) and value.__self__ is module
    return _is_listed(value) or _is_safe(value, None, depth - 1)


def _is_listed(value: Any) -> bool:
    is_error = isinstance(value, type) and issubclass(value, Exception)
    return is_error or isinstance(value, _DATA) or any(value is each for each in _GLOBALS)


def _read(function: Any, is_method: bool) -> _Names | None:
    """None if it names something that is not known to be safe."""
    return _read_function(function, is_method) if type(function) is types.FunctionType else None


@functools.lru_cache(maxsize=1024)
def _read_function(function: types.FunctionType, is_method: bool) -> _Names | None:
    code, own, functions, stores = function.__code__, [], [], False
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    if code.co_freevars or (is_method and not code.co_argcount) or not all(map(_is_listed, defaults)):
        return None
    for instruction, follows_self in _instructions(code, code.co_varnames[0] if is_method else None):
        name, operation = instruction.argval, instruction.opname
        if operation in _ESCAPES:
            return None
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if follows_self:
                own.append(name)
            elif name not in _ATTRIBUTES:
                return None
        elif operation == "LOAD_GLOBAL":
            if _is_listed(value := function.__globals__.get(name, getattr(builtins, name, None))):
                continue
            if type(value) is not types.FunctionType:
                return None
            functions.append(value)
        stores = stores or operation in ("STORE_SUBSCR", "STORE_SLICE") or (type(name) is str and name in _STORING)
    return _Names(tuple(dict.fromkeys(own)), tuple(functions), stores)


def _instructions(code: types.CodeType, self: str | None) -> Iterator[tuple[dis.Instruction, bool]]:
    """Those of its comprehensions and lambdas too, each with whether it acts on ``self``."""
    follows_self = False
    for each in dis.get_instructions(code):
        if each.opname == "EXTENDED_ARG":
            continue
        yield each, follows_self and not each.is_jump_target
        variable = each.argval[-1] if isinstance(each.argval, tuple) and each.argval else each.argval
        follows_self = ("LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF") and variable == self
        if isinstance(each.argval, types.CodeType):
            yield from _instructions(each.argval, self if self in each.argval.co_freevars else None)
