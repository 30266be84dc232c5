"""A region is a call in which all the code is known to take any memory order, so that activations stay channels-last.

The outermost such module opens it, and gives its results the order that they would have had from PyTorch.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

from gpurt.torch.accelerate.orders import Order
from gpurt.torch.calls import INTERNALS

Forward: TypeAlias = Callable[..., Any]


class Mode(enum.Enum):
    FAST = "each layer runs the faster of gpurt's kernels and PyTorch's"
    COMPILING = "gpurt's kernels are only compiled, and results are undefined"
    PROVING = "blocks are replaced, but run PyTorch's kernels"
    STOCK = "every module runs as it did"


class Region:
    __slots__ = ("mode", "order", "saved_ms", "settings")

    def __init__(self, mode: Mode, order: Order | None = None) -> None:
        self.mode = mode
        self.order = order  # If the region is one layer, this is the order in which to write its result.
        self.saved_ms = 0.0  # Only a layer that has been compared with PyTorch's adds to it, or takes from it.
        self.settings: tuple[Any, ...] = ()  # Its first layer reads them, for all.

    def call(self, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = CURRENT.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            CURRENT.reset(token)


STOCK = Region(Mode.STOCK)
CURRENT: ContextVar[Region | None] = ContextVar("gpurt_region", default=None)
_IS_IDLE: ContextVar[bool] = ContextVar("gpurt_idle", default=False)


def call_idle(function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a module in which gpurt gains nothing, so that its children need not each find that out."""
    token = _IS_IDLE.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _IS_IDLE.reset(token)


def is_stock() -> bool:
    """A checkpoint runs its part again outside the idle call, so that part must choose for itself both times."""
    if region := CURRENT.get():
        return region is STOCK
    return _IS_IDLE.get() and not INTERNALS.saved_tensor_hooks(True)


def is_in_stock_region() -> bool:
    return CURRENT.get() is STOCK


def current() -> Region:
    region = CURRENT.get()
    assert region, "only a switched module's fast path calls this"
    return region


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
