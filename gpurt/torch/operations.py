"""A custom op, with a shortcut round PyTorch's dispatcher for plain eager calls.

An op has three parts: its fake, which allocates its results; its kernel, which fills them through ``out=``; and its
derivative. The fake must not stumble on bad shapes, so that gpurt's own check reports them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., Any])

_PLAIN = (Tensor, torch.nn.Parameter)


class Operation:
    """The dispatcher's Python layers cost more than the rest of a call, and matter only when something is watching."""

    def __init__(self, name: str, kernel: Callable[..., Any], schema: str | None) -> None:
        self._name, self._kernel = name, kernel
        self._op = torch.library.custom_op(f"gpurt::{name}", kernel, mutates_args=(), schema=schema)
        self._registered = getattr(torch.ops.gpurt, name).default
        self._with_gradient: Callable[..., Any] = self._registered

    def fake(self, function: F) -> F:
        self._op.register_fake(function)
        return function

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._kernel(*inputs)
            save(ctx, inputs, output)
            return output

        self._op.register_autograd(backward, setup_context=save)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._with_gradient = type(f"gpurt_{self._name}", (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, *inputs: Any) -> Any:
        if forward_ad._current_level >= 0:  # a custom op would drop the tangents in silence
            raise NotImplementedError(f"{self._name}: gpurt has no forward-mode derivatives")
        if torch.compiler.is_compiling() or _is_watched():
            return self._registered(*inputs)
        needs_gradient = False
        for each in inputs:
            if isinstance(each, Tensor):
                if type(each) not in _PLAIN or each.is_meta or each.is_conj() or each.is_neg():
                    return self._registered(*inputs)
                needs_gradient |= each.requires_grad
        if needs_gradient and torch.is_grad_enabled():
            return self._with_gradient(*inputs)
        return self._kernel(*inputs)


def operation(name: str, schema: str | None = None) -> Callable[[Callable[..., Any]], Operation]:
    """Without a schema, the kernel's annotations give it."""
    return lambda kernel: Operation(name, kernel, schema)


def _is_watched() -> bool:
    """By a dispatch mode, a function transform, a tracer or the profiler."""
    native = torch._C
    return bool(
        native._len_torch_dispatch_stack()
        or native._are_functorch_transforms_active()
        or native._get_tracing_state()
        or native._autograd._profiler_enabled()
    )
