"""A custom op, with a shortcut round PyTorch's dispatcher for plain eager calls.

An op has three parts: its kernel, which computes its results; its fake, which only allocates them, in the same layout;
and its derivative. The fake must not stumble on bad shapes, so that gpurt's own check reports them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpurt.torch import calls
from gpurt.torch.calls import INTERNALS

F = TypeVar("F", bound=Callable[..., Any])

_NOT_TENSORS = frozenset({type(None), bool, int, float, str, list, torch.dtype})  # isinstance is slow to say so.
_is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


class Operation:
    """The dispatcher's Python layers cost more than the rest of a call, and matter only when something is watching."""

    def __init__(self, name: str, schema: str, kernel: Callable[..., Any]) -> None:
        self._name, self._kernel = name, functools.partial(calls.run, kernel)
        self._op = torch.library.custom_op(f"gpurt::{name}", self._kernel, mutates_args=(), schema=schema)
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
        self._with_gradient = eager_function(self._name, forward, backward)

    def __call__(self, *inputs: Any) -> Any:
        tensors = [each for each in inputs if type(each) not in _NOT_TENSORS and isinstance(each, Tensor)]
        if INTERNALS.may_have_tangents(tensors):  # A custom op would drop them in silence.
            raise NotImplementedError(f"{self._name}: gpurt has no forward-mode derivatives")
        if (needed := _needs(tensors)) == "dispatcher" or any(map(INTERNALS.is_batched, tensors)):
            return self._registered(*inputs)
        return self._with_gradient(*inputs) if needed else self._kernel(*inputs)


def eager_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The ``apply`` of an autograd Function with these two passes."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"gpurt_{name}", (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]


def operation(name: str, schema: str) -> Callable[[Callable[..., Any]], Operation]:
    return functools.partial(Operation, name, schema)


def is_direct(tensors: tuple[Any, ...], *optional: Any) -> bool:
    """Whether gpurt can take these arguments as they are: they are tensors that need no dispatch, cast or gradient."""
    for each in optional:
        if each is not None:
            tensors += (each,)
    if _needs(tensors) or INTERNALS.may_have_tangents(tensors):
        return False
    return not INTERNALS.has_autocast() or all(calls.autocast_type(each) is each.dtype for each in tensors)


def needs_only_autograd(*operands: Any) -> bool:
    """Whether these tensors, of which any may be None, need gradients and nothing else of PyTorch's dispatcher."""
    tensors = [each for each in operands if each is not None]
    return _needs(tensors) == "autograd" and not INTERNALS.may_have_tangents(tensors)


def _needs(tensors: Sequence[Any]) -> Literal["dispatcher", "autograd"] | None:
    """The part of PyTorch that a call must go through."""
    if is_compiling() or _is_tracing() or INTERNALS.has_dispatch_mode() or INTERNALS.has_transform():
        return "dispatcher"
    tracked = False
    for each in tensors:
        if type(each) not in calls.PLAIN or each.is_meta or each.is_conj() or each.is_neg():
            return "dispatcher"
        tracked = tracked or each.requires_grad
    return "dispatcher" if INTERNALS.has_profiler() else "autograd" if tracked and torch.is_grad_enabled() else None
