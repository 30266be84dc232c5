"""How the custom ops take their arguments, and call gpurt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gpurt import dtypes
from gpurt.dtypes import DTypeLike
from gpurt.runtime import buffers, frameworks

T = TypeVar("T")

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def run(op: Callable[..., object], where: torch.device, *operands: Any, out: T, **options: Any) -> T:
    """Call one of gpurt's ops on PyTorch's current stream, with scratch from PyTorch's allocator."""
    device = frameworks.TORCH.device(where)
    stream = None if device._is_host else frameworks.TORCH.current_stream(device)
    token = buffers.ALLOCATOR.set(frameworks.TORCH.allocate)
    try:
        op(*operands, out=out, stream=stream, **options)
    finally:
        buffers.ALLOCATOR.reset(token)
    return out


def tensor(value: object, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{what} is a {type(value).__name__}; pass a torch.Tensor")
    return value


def autocast_type(value: Tensor) -> torch.dtype:
    kind = value.device.type
    casts = value.dtype in FLOATS and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else value.dtype


def autocast(value: object, what: str) -> Tensor:
    given = tensor(value, what)
    dtype = autocast_type(given)
    return given if dtype == given.dtype else given.to(dtype)


def is_transformed() -> bool:
    """By torch.func, or by forward-mode differentiation."""
    return bool(torch._C._are_functorch_transforms_active()) or forward_ad._current_level >= 0


def as_dtype(dtype: DTypeLike) -> torch.dtype | None:
    """Its own types pass straight through, so that torch.compile has nothing to trace."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    found: torch.dtype = getattr(torch, dtype if dtype in dtypes.BY_NAME else dtypes.resolve(dtype).name)
    return found


def refuse_gradient(value: Tensor | None, what: str) -> None:
    if value is not None and value.requires_grad:
        raise ValueError(f"{what} requires a gradient, which gpurt does not compute; detach it")
