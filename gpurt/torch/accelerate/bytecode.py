"""Reads the names that a function mentions, to find whether any of them could depend on a tensor's memory order.

The order can matter only to a method or a function that the code names, such as ``view``, ``data_ptr`` or a custom
kernel. So code that names only what is listed here is safe on every branch. Whatever is not known counts as unsafe.
"""

import builtins
import dis
import enum
import functools
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

# Of tensors, lists, dicts, math, torch and its functional module. None gives a view in one order and a copy in another.
ATTRIBUTES = frozenset(
    """
    F Tensor device dim dtype functional isinstance jit ndim nn numel shape size ceil floor prod
    bfloat16 float float16 float32 half to type_as clone detach ones_like zeros zeros_like
    abs add clamp clip div exp log maximum minimum mul pow rsqrt sqrt square sub where
    amax amin log_softmax mean softmax std sum var cat chunk concat concatenate narrow split squeeze stack unsqueeze
    dropout dropout2d dropout3d elu gelu leaky_relu leaky_relu_ mish relu relu_ selu sigmoid silu softplus tanh
    adaptive_avg_pool2d adaptive_avg_pool3d avg_pool2d avg_pool3d interpolate max_pool2d max_pool3d pad
    append extend insert items keys pop reverse values
    """.split()  # noqa: SIM905
)
DATA = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)

_BUILTINS = "abs all any bool enumerate float hasattr int isinstance len list max min range reversed str sum tuple zip"
_GLOBALS = (
    *(torch, nn, functional, math, *(getattr(builtins, name) for name in _BUILTINS.split())),
    *(vars(holder)[name] for holder in (torch, functional) for name in ATTRIBUTES if name in vars(holder)),
)
_ESCAPES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_BUILD_CLASS"}
_STORES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "append", "extend", "insert", "pop", "reverse", "+="}
_MISSING = object()


class Names(NamedTuple):
    own: tuple[str, ...]  # the attributes of self
    functions: tuple[types.FunctionType, ...]  # the Python functions among its globals and its closure
    stores: bool  # whether it may change a list or a dict


def is_listed(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_listed, value))
    is_error = isinstance(value, type) and issubclass(value, Exception)
    return is_error or isinstance(value, DATA) or any(value is each for each in _GLOBALS)


def read(function: Any, is_method: bool) -> Names | None:
    """The names that a function uses, or None if one may be unsafe or it may keep a tensor outside its module."""
    return _read(function, is_method) if type(function) is types.FunctionType else None


@functools.lru_cache(maxsize=1024)
def _read(function: types.FunctionType, is_method: bool) -> Names | None:
    code, own, stores = function.__code__, [], False
    if is_method and not code.co_argcount:
        return None
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values += map(_contents, function.__closure__ or ())
    for instruction, follows_self in _instructions(code, code.co_varnames[0] if is_method else None):
        name, operation = instruction.argval, instruction.opname
        if operation in _ESCAPES or (operation == "STORE_DEREF" and name in code.co_freevars):
            return None
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if follows_self:
                own.append(name)
            elif name not in ATTRIBUTES:
                return None
            stores = stores or name in _STORES
        elif operation == "LOAD_GLOBAL":
            values.append(function.__globals__.get(name, getattr(builtins, name, _MISSING)))
        stores = stores or operation in _STORES or (operation == "BINARY_OP" and instruction.argrepr in _STORES)
    functions = tuple(each for each in values if not is_listed(each))
    is_safe = all(type(each) is types.FunctionType for each in functions)
    return Names(tuple(dict.fromkeys(own)), functions, stores) if is_safe else None


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _instructions(code: types.CodeType, self: str | None) -> Iterator[tuple[dis.Instruction, bool]]:
    """Yield each instruction, even of comprehensions and lambdas, with whether it acts on ``self``."""
    follows_self = False
    for each in dis.get_instructions(code):
        if each.opname == "EXTENDED_ARG":
            continue
        yield each, follows_self and not each.is_jump_target
        variable = each.argval[-1] if isinstance(each.argval, tuple) and each.argval else each.argval
        follows_self = ("LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF") and variable == self
        if isinstance(each.argval, types.CodeType):
            yield from _instructions(each.argval, self if self in each.argval.co_freevars else None)
