"""How the custom ops take their arguments, and call gpurt."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpurt import dtypes, private
from gpurt.dispatch.scripts import NewTensors
from gpurt.dtypes import DTypeLike
from gpurt.operands import Spec
from gpurt.operands.outputs import Output
from gpurt.runtime.core.allocation import PROVIDER
from gpurt.runtime.core.current import ENTERED
from gpurt.runtime.core.frameworks import TORCH


class _InTheirOwnOrder(NewTensors):
    def specs(self, output: Output) -> list[Spec]:
        return [part.spec for part in output.parts]


FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PLAIN = (Tensor, torch.nn.Parameter)
CONTIGUOUS: Any = NewTensors()
IN_THEIR_OWN_ORDER: Any = _InTheirOwnOrder()
INTERNALS = private.TorchInternals(torch)


def run(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call it with scratch from PyTorch's allocator, and no gpurt stream entered, so that ops run on PyTorch's."""
    provider, entered = PROVIDER.set(TORCH.allocate), ENTERED.set(()) if ENTERED.get() else None
    try:
        return function(*arguments, **options)
    finally:
        PROVIDER.reset(provider)
        if entered:
            ENTERED.reset(entered)


def tensor(value: object, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{what} is a {type(value).__name__}; pass a torch.Tensor")
    return value


def autocast_type(value: Tensor) -> torch.dtype:
    kind = "cuda" if value.is_cuda else value.device.type  # The device's own attribute takes a microsecond.
    casts = value.dtype in FLOATS and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else value.dtype


def autocast(value: object, what: str) -> Tensor:
    given = tensor(value, what)
    dtype = autocast_type(given)
    return given if dtype == given.dtype else given.to(dtype)


def is_transformed(*tensors: Tensor) -> bool:
    """Whether torch.func or forward-mode differentiation may be acting on them."""
    return INTERNALS.has_transform() or INTERNALS.may_have_tangents(tensors)


def as_dtype(dtype: DTypeLike) -> torch.dtype | None:
    """PyTorch's own types pass straight through, so that torch.compile has nothing to trace."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    found: torch.dtype = getattr(torch, dtype if dtype in dtypes.BY_NAME else dtypes.resolve(dtype).name)
    return found


def refuse_gradient(value: Tensor | None, what: str) -> None:
    if value is not None and value.requires_grad:
        raise ValueError(f"{what} requires a gradient, which gpurt does not compute; detach it")
