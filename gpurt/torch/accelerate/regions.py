"""A region is a call in which all the code is known to take any memory order, so that activations stay channels-last.

The outermost such module opens it, and gives its results the strides that they would have had from PyTorch.
"""

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from gpurt.bounded import Bounded
from gpurt.dispatch.ahead import compiling_ahead
from gpurt.torch import calls
from gpurt.torch.accelerate import orders
from gpurt.torch.calls import INTERNALS

Forward: TypeAlias = Callable[..., Any]

_KEPT_SIGNATURES = 256


class Mode(enum.Enum):
    FAST = "each layer runs the faster of gpurt's kernels and PyTorch's"
    COMPILING = "gpurt's kernels are only compiled, and results are undefined"
    PROVING = "blocks are replaced, but run PyTorch's kernels"
    STOCK = "every module runs as it did"


class Region:
    __slots__ = ("is_exact", "is_last", "mode", "uses_gpurt")

    def __init__(self, mode: Mode, is_last: bool = False, is_exact: bool = False) -> None:
        self.mode = mode
        self.is_last = is_last  # whether PyTorch's own latest result would have been channels-last
        self.is_exact = is_exact  # whether it is one layer, which can write that order at once
        self.uses_gpurt = False

    def call(self, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = CURRENT.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            CURRENT.reset(token)


STOCK = Region(Mode.STOCK)
CURRENT: ContextVar[Region | None] = ContextVar("gpurt_region", default=None)

# For each module and kind of call, whether any of its layers runs gpurt.
_gains: weakref.WeakKeyDictionary[nn.Module, Bounded[tuple[Any, ...], bool]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _within(region: Region) -> Iterator[None]:
    token = CURRENT.set(region)
    try:
        yield
    finally:
        CURRENT.reset(token)


def stock() -> contextlib.AbstractContextManager[None]:
    return _within(STOCK)


def proving() -> contextlib.AbstractContextManager[None]:
    return _within(Region(Mode.PROVING))


def is_recording() -> bool:
    """Whether a trace or an export is under way. What it records must run without gpurt."""
    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())  # type: ignore[attr-defined,no-untyped-call]


def can_time() -> bool:
    return not (INTERNALS.has_dispatch_mode() or torch.cuda.is_current_stream_capturing())


def settings() -> tuple[Any, ...]:
    """What decides a layer's speed, beside its operands."""
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch.is_grad_enabled(), autocast, torch.are_deterministic_algorithms_enabled()


def similarity(x: Tensor) -> tuple[Any, ...]:
    """Tensors whose sizes are within a factor of about 1.4 share their timings."""
    return (x.numel() ** 2).bit_length(), x.dtype, x.is_cuda


def current() -> Region:
    region = CURRENT.get()
    assert region, "only a switched module's fast path calls this"
    return region


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in _tensors_in(item)]


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) is dict:
        return {name: _mapped(function, item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _signature(tensors: list[Tensor], part: int = 0) -> tuple[Any, ...]:
    return part, settings(), *map(similarity, tensors)


def _is_idle(module: nn.Module, signature: tuple[Any, ...]) -> bool:
    return (known := _gains.get(module)) is not None and known.get(signature) is False


def _note(module: nn.Module, signature: tuple[Any, ...], uses_gpurt: bool) -> None:
    _gains.setdefault(module, Bounded(_KEPT_SIGNATURES))[signature] = uses_gpurt


def is_plain(x: Tensor) -> bool:
    return type(x) in calls.PLAIN and x.layout is torch.strided and not x.is_nested


def run_layer(layer: nn.Module, fast: Forward, own: Forward, x: Any, *rest: Any) -> Any:
    """Call ``fast(layer, x, *rest)`` in the current region, or in one of its own. ``own`` is PyTorch's way."""
    if region := CURRENT.get():
        return (own if region is STOCK else fast)(layer, x, *rest)
    if not isinstance(x, Tensor) or (x.is_cuda and _is_idle(layer, _signature([x]))) or is_recording():
        return own(layer, x, *rest)
    if not is_plain(x):
        again = functools.partial(run_layer, layer, fast, own)
        return _unwrapped(again, type(x), (x, *rest), {}) if _only_wraps(type(x)) else own(layer, x, *rest)
    region = Region(Mode.FAST, orders.is_last(x), is_exact=True)
    result = region.call(fast, (layer, x, *rest), {})
    if x.is_cuda and not region.uses_gpurt and can_time():
        _note(layer, _signature([x]), False)
    return result


class Body(NamedTuple):
    """The forward of a module that holds layers, or one ``part`` of it."""

    module: nn.Module
    fast: Forward
    own: Forward
    takes_any_order: Callable[[], bool]
    part: int = 0
    has_caches: bool = False  # If so, only the first of several results is an activation.

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run it in a new region, where that is safe and gains something."""
        if not (tensors := _tensors_in((args, kwargs))) or is_recording() or calls.is_transformed(*tensors):
            return self.own(*args, **kwargs)
        x, signature = tensors[0], _signature(tensors, self.part)
        if _is_idle(self.module, signature):
            return STOCK.call(self.own, args, kwargs)
        kind = next((type(each) for each in tensors if not is_plain(each)), None)
        if (kind and not _only_wraps(kind)) or not self.takes_any_order():
            return self.own(*args, **kwargs)
        if kind:
            return _unwrapped(self.run, kind, args, kwargs)
        if x.is_cuda and signature not in _gains.get(self.module, ()) and can_time():
            _note(self.module, signature, _rehearse(self, args, kwargs, x.device))
            return self.run(*args, **kwargs)
        region = Region(Mode.FAST, orders.is_last(x))
        result = region.call(self.fast, args, kwargs)
        if region.is_last:
            return result
        if self.has_caches and type(result) is tuple:
            return _channels_first(result[0], tensors), *result[1:]
        return _channels_first(result, tensors)


def _channels_first(result: Any, given: list[Tensor]) -> Any:
    """Tensors that were given stay themselves, and so do those that are returned twice."""
    copies = {id(each): each for each in given}

    def restored(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = orders.channels_first(tensor)
        return copies[id(tensor)]

    return _mapped(restored, result)


def _rehearse(body: Body, args: Any, kwargs: Any, device: torch.device) -> bool:
    """Run it once to compile its kernels together, and again to time its layers. Return whether any runs gpurt.

    Neither run leaves a trace: not in the arguments, the buffers, the random generators or an enclosing checkpoint.
    """
    buffers = [(each.data, each.detach().clone()) for each in body.module.buffers() if not each.is_meta]
    try:
        for mode, ahead in ((Mode.COMPILING, compiling_ahead), (Mode.FAST, contextlib.nullcontext)):
            region = Region(mode)
            with torch.random.fork_rng([device]), unseen_by_checkpoints(), ahead():
                region.call(body.fast, tuple(map(_spare, args)), {name: _spare(each) for name, each in kwargs.items()})
            if not region.uses_gpurt:
                return False
    except Exception:  # The real call raises it again, unless it came from the undefined values.
        return True
    finally:
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.copy_(values)
    return True


def unseen_by_checkpoints() -> contextlib.AbstractContextManager[None]:
    """An enclosing checkpoint counts the tensors that are saved, and must not count those of a trial."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _spare(argument: Any) -> Any:
    """A copy that the module may change. It may replace the tensors in a cache, but does not write to them."""
    if isinstance(argument, torch.Generator):
        return argument.clone_state()
    return argument.clone() if isinstance(argument, Tensor) else _mapped(lambda tensor: tensor, argument)


def _only_wraps(kind: Any) -> bool:
    """Whether this subclass of Tensor computes as Tensor does, and only passes its type and metadata on to results."""
    owner = next(each for each in kind.__mro__ if "__torch_function__" in vars(each))
    is_monai = owner.__name__ == "MetaTensor" and owner.__module__.startswith("monai.")
    computes_alike = kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and kind not in calls.PLAIN
    return computes_alike and (owner is Tensor or is_monai)


def _unwrapped(function: Forward, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call it on plain tensors, as one operation of the subclass, which then wraps the results."""

    def operation(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _mapped(lambda each: each.as_subclass(Tensor) if type(each) is kind else each, (args, kwargs))
        return function(*args, **kwargs)

    return kind.__torch_function__(operation, (kind,), args, kwargs)
