"""Overrides a method of a module's class, so that PyTorch's compilers and tracers still see the original."""

import functools
import linecache
import types
from typing import Any

import torch

from gpurt.torch.accelerate import memo, regions
from gpurt.torch.accelerate.regions import Forward
from gpurt.torch.accelerate.switching import Switched
from gpurt.torch.calls import INTERNALS


def override(
    stock: Any, name: str, eager: Forward, compiled: Forward | None = None, *, may_idle: bool = True
) -> dict[str, Forward]:
    """The method ``name`` of a switched class. ``compiled`` is for ``torch.compile`` and ``torch.export`` to trace.

    The original runs under ``torch.jit.trace``, in a stock region and after ``undo``. It also runs between the graphs
    of a compiled model, where dynamo would otherwise compile each of gpurt's functions alone. Unless it
    ``may_idle``, it is not skipped when the module round it gains nothing.
    """
    # The method gets the original's globals, so it must find everything in its closure.
    is_compiling, frame_hook = torch.compiler.is_compiling, INTERNALS.frame_hook
    is_tracing: Forward = torch.jit.is_tracing  # type: ignore[attr-defined]
    is_stock, switched = regions.is_stock if may_idle else regions.is_in_stock_region, Switched
    call_idle, repeats_idle_call = regions.call_idle, memo.repeats_idle_call

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            if compiled is not None:
                return compiled(self, *args, **kwargs)
        elif frame_hook() is None and not is_stock():
            if args and repeats_idle_call(self, args[0]):
                return call_idle(getattr(stock, name), (self, *args), kwargs)
            if isinstance(self, switched) and not is_tracing():
                return eager(self, *args, **kwargs)
        return getattr(stock, name)(self, *args, **kwargs)

    return {name: _disguised(method, getattr(stock, name))}


def _disguised(method: Any, original: Any) -> Forward:
    """Dynamo treats a function by its file's path, and TorchScript compiles the original's source in its globals."""
    path = f"{original.__code__.co_filename} (overridden by gpurt)"
    linecache.lazycache(path, globals())  # Tracebacks then quote this file.
    code = method.__code__.replace(co_filename=path)
    INTERNALS.skip_frames(code)
    disguised = types.FunctionType(code, original.__globals__, closure=method.__closure__)
    return functools.update_wrapper(disguised, original, updated=())
